"""One request's way through the fleet. It keeps a journal of its tokens, so that it can go on from any engine.

A leg is one run of the router, in a task of its own. When a leg is cut short, each choice that is still open gets a
new one, with its prompt and its output so far.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from ekiden_frontend.fleet.crash_blame import CrashBlame, PoisonedRequestError
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.prefixes import cache_scope
from ekiden_frontend.fleet.roster import NoEngineError, Roster
from ekiden_frontend.fleet.timeline import Stage, Timeline
from ekiden_transport.client.streams import OutputQueue
from ekiden_transport.errors import EngineLostError, EngineUnavailableError, RequestFailedError, RequestMovedError
from ekiden_transport.protocol.messages import Submit, TokenOutput

Route = Callable[[Submit], AsyncIterator[TokenOutput]]

_MAX_PREEMPTIONS = 8
_RETRY_S = 0.05
# Generation pauses while its reader is this far behind: in tokens and logprobs, or in steps if that is more.
_MAX_UNREAD, _MAX_UNREAD_STEPS = 8192, 32


class PreemptedError(EngineUnavailableError):
    """An MLC endpoint has dropped the request for lack of memory. Ekiden's engines recompute instead."""


@dataclass(eq=False)
class _Leg:
    request: Submit
    choices: range  # The stream's own numbers for them.
    suspicion: CrashBlame
    stranded_s: float | None = None  # Since when no engine has taken it.
    member: Member | None = None  # From its first output on.
    first_token_s: float | None = None
    num_tokens: int = 0
    task: asyncio.Task[None] = field(init=False)


class RoutedStream(OutputQueue):
    """`names` are the ids by which a client may abort it. `request.request_id` must be unique."""

    def __init__(
        self,
        roster: Roster,
        request: Submit,
        route: Route,
        names: Collection[str],
        on_close: Callable[["RoutedStream"], None],
    ) -> None:
        super().__init__(request)
        self.names = names
        self.timeline = Timeline(names)
        self.member: Member | None = None  # The engine of its latest output.
        self.kv_ticket: str | None = None
        self.only_generates = True  # Otherwise its route does something else, and cannot be run in isolation.
        self.on_end: Callable[[], None] = lambda: None  # Called when no more outputs will be added.
        self._roster = roster
        self._route = route
        self._on_close = on_close
        sampling = request.sampling
        self._journal = {choice: list(request.output_token_ids) for choice in range(sampling.n)}  # Unfinished ones.
        self._legs: list[_Leg] = []
        self._leg_ids = (f"{request.request_id}.{serial}" for serial in itertools.count(1))
        self._num_preemptions = 0
        self._max_unread = max(_MAX_UNREAD // (1 + (sampling.logprobs or 0)), _MAX_UNREAD_STEPS * sampling.n)
        self._has_caught_up = asyncio.Event()
        self._has_caught_up.set()
        self._start(_Leg(request, range(sampling.n), CrashBlame()))

    @property
    def has_ended(self) -> bool:
        return not self._legs

    def drop_choice(self, choice: int) -> None:
        super().drop_choice(choice)
        if self._journal.pop(choice, None) is None:
            return
        for leg in [leg for leg in self._legs if choice in leg.choices]:
            if self._journal.keys().isdisjoint(leg.choices):
                self._end(leg)
            elif leg.member and (stream := leg.member.generating.get(leg.request.request_id)):
                stream.drop_choice(choice - leg.choices.start)

    def abort(self) -> None:
        """The reader gets what has arrived, and then the reason `abort` for each open choice."""
        self._stop()
        self._roster.release_kv(self.kv_ticket)
        self.kv_ticket = None
        for choice in sorted(self._open_choices):
            self._append(TokenOutput(self.request.request_id, choice, [], finish_reason="abort"))

    def fail(self, error: Exception) -> None:
        self._stop()
        self._append(error)

    def close(self) -> None:
        self._stop()
        super().close()
        self._on_close(self)

    def _note_caught_up(self) -> None:
        self._has_caught_up.set()

    def _start(self, leg: _Leg) -> None:
        self._legs.append(leg)
        self._roster.open_ids[leg.request.request_id] = self.timeline
        leg.task = asyncio.create_task(self._run(leg))

    async def _run(self, leg: _Leg) -> None:
        try:
            await self._follow(leg)
            if not self._journal.keys().isdisjoint(leg.choices):
                raise RequestFailedError("the router stopped before the request had finished")
        except asyncio.CancelledError:
            if leg in self._legs:  # It came from something that the router awaited.
                self.fail(RequestFailedError("the router was cancelled"))
        except Exception as error:
            if leg in self._legs:
                self._recover(leg, error)
        finally:
            self._end(leg)

    async def _follow(self, leg: _Leg) -> None:
        if leg.stranded_s is not None:
            await asyncio.sleep(_RETRY_S)
        await self._has_caught_up.wait()
        async with contextlib.AsyncExitStack() as isolation:
            if leg.suspicion.is_suspect:
                outputs = (await isolation.enter_async_context(self._roster.isolated_engine())).generate(leg.request)
            else:
                await self._roster.wait_for_engine()
                outputs = self._route(leg.request)
            async for output in outputs:
                if leg not in self._legs:  # A router has swallowed its cancellation, as `wait_for` can.
                    return
                self._note(leg, output)
                if leg.suspicion.is_suspect:
                    leg.suspicion = leg.suspicion.after_tokens(leg.num_tokens)
                    if not leg.suspicion.is_suspect:
                        await isolation.aclose()
                if self._num_unread > self._max_unread:
                    self._has_caught_up.clear()
                    raise RequestMovedError

    def _note(self, leg: _Leg, output: TokenOutput) -> None:
        if not isinstance(output, TokenOutput):
            raise TypeError(f"translate_request must yield the outputs of an engine, not {output!r}")
        if leg.first_token_s is None:
            self.member = leg.member = self._find_member(leg) or self.member
            leg.first_token_s = time.monotonic() if output.token_ids else None
            if output.token_ids:
                self._record("decode", leg, leg.member)
        if leg.choices.start:
            output = replace(output, choice=leg.choices.start + output.choice)
        if (tokens := self._journal.get(output.choice)) is None:
            return
        tokens += output.token_ids
        leg.num_tokens += len(output.token_ids)
        self.kv_ticket = self.kv_ticket or output.kv_ticket
        if output.finish_reason is not None:
            del self._journal[output.choice]
            if output.choice == 0 and leg.member is not None:  # For the next turn of a chat.
                leg.member.prefixes.add(self.request.prompt_token_ids + tokens[:-1], cache_scope(self.request))
        self._append(output)

    def _recover(self, leg: _Leg, error: Exception) -> None:
        now_s, member, is_resumed = time.monotonic(), self._find_member(leg), leg.request is not self.request
        stranded_s, leg.stranded_s = None if leg.num_tokens else leg.stranded_s, None
        if member and isinstance(error, EngineLostError | RequestMovedError):
            self._record("lost" if isinstance(error, EngineLostError) else "moved", leg, member)
        match error:
            case RequestMovedError():
                if member and error.tickets:
                    member.incidents.migrations += 1
                return self._resume(leg, error.tickets)
            case EngineLostError() if error.num_affected:
                generated_for_s = leg.first_token_s and now_s - leg.first_token_s
                leg.suspicion = leg.suspicion.after_loss(error.num_affected == 1, generated_for_s)
                if leg.suspicion.is_guilty:
                    return self.fail(PoisonedRequestError("this request keeps stopping the engines that run it"))
                if leg.suspicion.is_suspect and not self.only_generates:
                    return self.fail(error)
                if member:
                    member.incidents.failovers += 1
            case PreemptedError() if self._num_preemptions < _MAX_PREEMPTIONS:
                self._num_preemptions += 1
            case PreemptedError() | NoEngineError():
                return self.fail(error)
            # An engine that had already gone, or a full queue, must not end a request that was accepted.
            case EngineUnavailableError() if is_resumed or isinstance(error, EngineLostError):
                leg.stranded_s = stranded_s or now_s
                if now_s > leg.stranded_s + self._roster.patience_s:
                    return self.fail(error)
            case _:
                return self.fail(error)
        return self._resume(leg, {})

    def _resume(self, leg: _Leg, tickets: dict[int, str]) -> None:
        """A leg that has had no token starts again whole."""
        unused = {leg.choices.start + choice: ticket for choice, ticket in tickets.items()}
        successors = {leg.choices: replace(leg.request, kv_ticket=None) if unused else leg.request}
        if leg.num_tokens:
            successors = {range(each, each + 1): self._remainder(each) for each in leg.choices if each in self._journal}
        for choices, request in successors.items():
            request = replace(request, request_id=next(self._leg_ids))
            if not request.export_kv and choices.start in unused:
                request = replace(request, kv_ticket=unused.pop(choices.start))
            self._start(_Leg(request, choices, leg.suspicion, leg.stranded_s))
        for ticket in unused.values():
            self._roster.release_kv(ticket)

    def _remainder(self, choice: int) -> Submit:
        request, tokens = self.request, self._journal[choice]
        return replace(
            request,
            sampling=replace(request.sampling, n=1, prompt_logprobs=None),
            first_choice=request.first_choice + choice,
            output_token_ids=tokens.copy(),
            export_kv=False,
            kv_ticket=None,
        )

    def _record(self, stage: Stage, leg: _Leg, member: Member | None) -> None:
        num_tokens = len(leg.request.output_token_ids) + leg.num_tokens // len(leg.choices)
        self.timeline.note(stage, member.id if member else None, num_tokens)

    def _find_member(self, leg: _Leg) -> Member | None:
        return next((each for each in self._roster.members if leg.request.request_id in each.generating), None)

    def _stop(self) -> None:
        for leg in self._legs.copy():
            self._end(leg)

    def _end(self, leg: _Leg) -> None:
        if leg not in self._legs:
            return
        self._legs.remove(leg)
        self._roster.open_ids.pop(leg.request.request_id, None)
        if leg.task is not asyncio.current_task():
            leg.task.cancel()
        for member in self._roster.members:
            member.release(leg.request.request_id)
        is_passed_on = any(each.request.kv_ticket == leg.request.kv_ticket for each in self._legs)
        if not (leg.num_tokens or is_passed_on):  # No engine may ever have heard of the ticket.
            self._roster.release_kv(leg.request.kv_ticket)
        if not self._legs:
            self._record("end", leg, leg.member)
            self.on_end()
