"""One request's way through the fleet, run in a task of its own so that it can be ended at any stage."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection

from msgspec.structs import replace

from ekiden_frontend.router.member import Member
from ekiden_transport.errors import EngineUnavailableError, RequestFailedError
from ekiden_transport.messages import Submit, TokenOutput
from ekiden_transport.streams import OutputQueue

Route = Callable[[Submit], AsyncIterator[TokenOutput]]

_MAX_RESTARTS = 8


class PreemptedError(EngineUnavailableError):
    """An MLC endpoint has dropped the request for lack of memory. Ekiden's engines recompute instead."""


class RoutedStream(OutputQueue):
    """`names` are the ids by which a client may abort it."""

    def __init__(
        self,
        members: list[Member],
        request: Submit,
        route: Route,
        names: Collection[str],
        on_close: Callable[["RoutedStream"], None],
    ) -> None:
        super().__init__(request)
        self.names = names
        self.member: Member | None = None  # The engine that generates, from its first output on.
        self.kv_ticket: str | None = None
        self._members = members
        self._on_close = on_close
        self._token_ids: list[int] = []  # Of the first choice.
        self.task = asyncio.create_task(self._pump(route))

    def drop_choice(self, choice: int) -> None:
        if self.member and (stream := self.member.generating.get(self.request.request_id)):
            stream.drop_choice(choice)
        super().drop_choice(choice)

    def abort(self) -> None:
        """The reader gets what has arrived, and then the reason `abort` for each open choice."""
        self._stop()
        self._release_kv(self.kv_ticket)
        self.kv_ticket = None
        for choice in sorted(self._open_choices):
            self._inbox.put_nowait(TokenOutput(self.request.request_id, choice, [], finish_reason="abort"))

    def close(self) -> None:
        self._stop()
        if self.member is None:  # Its engine may never have heard of the request.
            self._release_kv(self.request.kv_ticket)
        super().close()
        self._on_close(self)

    async def _pump(self, route: Route) -> None:
        try:
            for _ in range(1 + _MAX_RESTARTS):
                if await self._follow(route):
                    # Read only if a choice is still open.
                    raise RequestFailedError("the router stopped before the request had finished")
            raise EngineUnavailableError(f"the request was preempted more than {_MAX_RESTARTS} times; retry later")
        except Exception as error:
            self._inbox.put_nowait(error)
        except asyncio.CancelledError:
            if not self.task.cancelling():  # It came from something that the router awaited.
                self._inbox.put_nowait(RequestFailedError("the router was cancelled"))
        finally:
            self._release()

    async def _follow(self, route: Route) -> bool:
        """Return False if the request was preempted, and can go on from the tokens that it has sent."""
        try:
            async for output in route(self._remainder()):
                if self.task.cancelling():  # A router has swallowed its cancellation, as `wait_for` can.
                    break
                self._note(output)
                self._inbox.put_nowait(output)
        except PreemptedError:
            if self.member is not None and self.request.sampling.n > 1:
                raise
            self._release()
            return False
        return True

    def _remainder(self) -> Submit:
        if not (count := len(self._token_ids)):
            return self.request
        sampling = self.request.sampling
        max_tokens = sampling.max_tokens and max(0, sampling.max_tokens - count)
        sampling = replace(sampling, max_tokens=max_tokens, min_tokens=max(0, sampling.min_tokens - count))
        return replace(
            self.request, prompt_token_ids=self.request.prompt_token_ids + self._token_ids, sampling=sampling
        )

    def _note(self, output: TokenOutput) -> None:
        if not isinstance(output, TokenOutput):
            raise TypeError(f"translate_request must yield the outputs of an engine, not {output!r}")
        if self.member is None:
            self.member = next((each for each in self._members if self.request.request_id in each.generating), None)
        if output.choice == 0:
            self._token_ids += output.token_ids
        self.kv_ticket = self.kv_ticket or output.kv_ticket

    def _stop(self) -> None:
        self.task.cancel()
        self._release()

    def _release(self) -> None:
        request = self.request
        if self.member is not None and request.request_id in self.member.generating:  # For the next turn of a chat.
            self.member.prefixes.add(request.prompt_token_ids + self._token_ids[:-1], request.cache_salt)
        for member in self._members:
            member.release(request.request_id)

    def _release_kv(self, ticket: str | None) -> None:
        if ticket is not None:
            release_kv(self._members, ticket)


def release_kv(members: list[Member], ticket: str) -> None:
    """Any engine can pass this on to the one that holds the KV."""
    if member := next((each for each in members if each.state == "ready"), None):
        member.port.release_kv(ticket)
