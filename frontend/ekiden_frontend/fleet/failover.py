"""Keeps one request going, whatever happens to its engines.

The stream keeps a journal: the tokens that each unfinished choice has had so far. An attempt is one try at running the
request, in a task of its own. When it is cut short, by a lost engine, a drain or a reader that has fallen behind, its
unfinished choices go on in new attempts, from the prompt and their journals. Since answers do not depend on the engine,
the reader cannot tell.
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
from ekiden_frontend.fleet.members import Members, NoEngineError
from ekiden_frontend.fleet.timeline import Stage, Timeline
from ekiden_transport.client.streams import OutputQueue
from ekiden_transport.errors import EngineLostError, EngineUnavailableError, RequestFailedError, RequestMovedError
from ekiden_transport.protocol.cache_key import CacheKey
from ekiden_transport.protocol.messages import Submit, TokenOutput

_MAX_PREEMPTIONS = 8
_RETRY_S = 0.05
# Generation pauses while its reader is this far behind: in tokens and logprobs, or in steps if that is more.
_MAX_UNREAD = 8192
_MAX_UNREAD_STEPS = 32


class PreemptedError(EngineUnavailableError):
    """An MLC endpoint has dropped the request for lack of memory. Ekiden's engines recompute instead."""


@dataclass(frozen=True)
class Routing:
    """How the attempts of a request are run."""

    run: Callable[[Submit], AsyncIterator[TokenOutput]]
    # Whether a plain `generate` on any engine could stand in for `run` now. Only then can the request be isolated.
    only_generates: Callable[[], bool] = lambda: True


@dataclass(eq=False)
class _Attempt:
    """One try at running some of a request's choices, usually by way of the router."""

    request: Submit
    choices: range  # The stream's own numbers for them.
    blame: CrashBlame
    unplaced_since_s: float | None = None  # Set while no engine has been willing to take it.
    member: Member | None = None  # From its first output on.
    first_token_s: float | None = None
    num_tokens: int = 0
    task: asyncio.Task[None] = field(init=False)


class RoutedStream(OutputQueue):
    """The outputs of one request, from however many attempts it takes.

    `request.request_id` must be unique in the fleet. `names` are the ids by which a client may abort it.
    """

    def __init__(
        self,
        members: Members,
        request: Submit,
        routing: Routing,
        names: Collection[str],
        on_close: Callable[["RoutedStream"], None],
    ) -> None:
        super().__init__(request)
        sampling = request.sampling
        self.names = names
        self.timeline = Timeline(names)
        self.member: Member | None = None  # The engine of its latest output.
        self.kv_ticket: str | None = None
        self.ended: asyncio.Future[None] = self._loop.create_future()  # Done when no more outputs will be added.
        self._members = members
        self._routing = routing
        self._on_close = on_close
        self._journal = {choice: list(request.output_token_ids) for choice in range(sampling.n)}
        self._attempts: list[_Attempt] = []
        self._attempt_ids = (f"{request.request_id}.{serial}" for serial in itertools.count(1))
        self._num_preemptions = 0
        self._max_unread = max(_MAX_UNREAD // (1 + (sampling.logprobs or 0)), _MAX_UNREAD_STEPS * sampling.n)
        self._has_caught_up = asyncio.Event()
        self._has_caught_up.set()
        self._start(_Attempt(request, range(sampling.n), CrashBlame()))

    def drop_choice(self, choice: int) -> None:
        super().drop_choice(choice)
        if self._journal.pop(choice, None) is None:
            return
        for attempt in [each for each in self._attempts if choice in each.choices]:
            if not self._has_unfinished_choices(attempt):
                self._end(attempt)
            elif attempt.member and (stream := attempt.member.generating.get(attempt.request.request_id)):
                stream.drop_choice(choice - attempt.choices.start)

    def abort(self) -> None:
        """End the request. The reader gets what has arrived, and then the reason `abort` for each open choice."""
        self._end_all()
        self._members.release_kv(self.kv_ticket)
        self.kv_ticket = None
        for choice in sorted(self._open_choices):
            self._append(TokenOutput(self.request.request_id, choice, [], finish_reason="abort"))

    def fail(self, error: Exception) -> None:
        """End the request. The reader gets what has arrived, and then the error."""
        self._end_all()
        self._append(error)

    def close(self) -> None:
        self._end_all()
        super().close()
        self._on_close(self)

    def _note_caught_up(self) -> None:
        self._has_caught_up.set()

    def _start(self, attempt: _Attempt) -> None:
        self._attempts.append(attempt)
        self._members.open_attempts[attempt.request.request_id] = self.timeline
        attempt.task = asyncio.create_task(self._run(attempt))

    async def _run(self, attempt: _Attempt) -> None:
        try:
            await self._follow(attempt)
            if self._has_unfinished_choices(attempt):
                raise RequestFailedError("the router stopped before the request had finished")
        except asyncio.CancelledError:
            if attempt in self._attempts:  # It came from something that the router awaited.
                self.fail(RequestFailedError("the router was cancelled"))
        except Exception as error:
            if attempt in self._attempts:
                self._recover(attempt, error)
        finally:
            self._end(attempt)

    async def _follow(self, attempt: _Attempt) -> None:
        """Route the attempt, or run it alone on an engine if it is a suspect, and pass its outputs to the reader."""
        if attempt.unplaced_since_s is not None:
            await asyncio.sleep(_RETRY_S)
        await self._has_caught_up.wait()
        async with contextlib.AsyncExitStack() as isolation:
            if attempt.blame.is_suspect:
                member = await isolation.enter_async_context(self._members.isolated_engine())
                outputs = member.generate(attempt.request)
            else:
                await self._members.wait_until_routable()
                outputs = self._routing.run(attempt.request)
            async for output in outputs:
                if attempt not in self._attempts:  # A router has swallowed its cancellation, as `wait_for` can.
                    return
                self._take_output(attempt, output)
                if attempt.blame.is_suspect:
                    attempt.blame = attempt.blame.after_tokens(attempt.num_tokens)
                    if not attempt.blame.is_suspect:
                        await isolation.aclose()
                if self._num_unread > self._max_unread:
                    self._has_caught_up.clear()
                    raise RequestMovedError

    def _take_output(self, attempt: _Attempt, output: TokenOutput) -> None:
        """Add an output to the journal, and queue it for the reader."""
        if not isinstance(output, TokenOutput):
            raise TypeError(f"translate_request must yield the outputs of an engine, not {output!r}")
        if attempt.first_token_s is None:
            self.member = attempt.member = self._find_member(attempt) or self.member
            if output.token_ids:
                attempt.first_token_s = time.monotonic()
                self._record("decode", attempt, attempt.member)
        if attempt.choices.start:
            output = replace(output, choice=attempt.choices.start + output.choice)
        tokens = self._journal.get(output.choice)
        if tokens is None:  # The choice has been dropped.
            return
        tokens += output.token_ids
        attempt.num_tokens += len(output.token_ids)
        self.kv_ticket = self.kv_ticket or output.kv_ticket
        if output.finish_reason is not None:
            del self._journal[output.choice]
            if output.choice == 0 and attempt.member is not None:  # For the next turn of a chat.
                attempt.member.prefixes.add(self.request.prompt_token_ids + tokens[:-1], CacheKey.of(self.request))
        self._append(output)

    def _recover(self, attempt: _Attempt, error: Exception) -> None:
        """Resume an attempt that was cut short, or else fail the request."""
        member = self._find_member(attempt)
        if member and isinstance(error, EngineLostError | RequestMovedError):
            self._record("lost" if isinstance(error, EngineLostError) else "moved", attempt, member)
        was_accepted = attempt.request is not self.request
        match error:
            case RequestMovedError():
                if member and error.tickets:
                    member.incidents.migrations += 1
                self._resume(attempt, tickets=error.tickets)
            case EngineLostError() if error.num_affected:
                self._fail_over(attempt, member, error)
            case PreemptedError() if self._num_preemptions < _MAX_PREEMPTIONS:
                self._num_preemptions += 1
                self._resume(attempt)
            case PreemptedError() | NoEngineError():
                self.fail(error)
            # An engine that had already gone, or a full queue, must not end a request that was accepted.
            case EngineUnavailableError() if was_accepted or isinstance(error, EngineLostError):
                self._try_another_engine(attempt, error)
            case _:
                self.fail(error)

    def _fail_over(self, attempt: _Attempt, member: Member | None, error: EngineLostError) -> None:
        """Go on after the engine was lost with this request on it, unless the request is to blame."""
        generated_for_s = None if attempt.first_token_s is None else time.monotonic() - attempt.first_token_s
        attempt.blame = attempt.blame.after_loss(error.num_affected == 1, generated_for_s)
        if attempt.blame.is_guilty:
            self.fail(PoisonedRequestError("this request keeps stopping the engines that run it"))
        elif attempt.blame.is_suspect and not self._routing.only_generates():
            self.fail(error)
        else:
            if member:
                member.incidents.failovers += 1
            self._resume(attempt)

    def _try_another_engine(self, attempt: _Attempt, error: EngineUnavailableError) -> None:
        """Go on after an engine would not take the request, unless none has for too long."""
        now_s = time.monotonic()
        since_s = now_s if attempt.num_tokens or attempt.unplaced_since_s is None else attempt.unplaced_since_s
        if now_s > since_s + self._members.engine_wait_timeout_s:
            self.fail(error)
        else:
            self._resume(attempt, unplaced_since_s=since_s)

    def _resume(
        self, attempt: _Attempt, tickets: dict[int, str] | None = None, unplaced_since_s: float | None = None
    ) -> None:
        """Start an attempt's successors: one for each unfinished choice, or one for all if it has had no token.

        `tickets`, by the attempt's own numbers for its choices, lead to the KV that its engine has kept.
        """
        unused = {attempt.choices.start + choice: ticket for choice, ticket in (tickets or {}).items()}
        if attempt.num_tokens:
            unfinished = [choice for choice in attempt.choices if choice in self._journal]
            successors = {range(choice, choice + 1): self._remainder(choice) for choice in unfinished}
        elif unused:  # The ticket that it came with has been spent.
            successors = {attempt.choices: replace(attempt.request, kv_ticket=None)}
        else:
            successors = {attempt.choices: attempt.request}
        for choices, request in successors.items():
            request = replace(request, request_id=next(self._attempt_ids))
            if not request.export_kv and choices.start in unused:
                request = replace(request, kv_ticket=unused.pop(choices.start))
            self._start(_Attempt(request, choices, attempt.blame, unplaced_since_s))
        for ticket in unused.values():
            self._members.release_kv(ticket)

    def _remainder(self, choice: int) -> Submit:
        """The request that goes on with one choice, from the end of its journal."""
        request = self.request
        return replace(
            request,
            sampling=replace(request.sampling, n=1, prompt_logprobs=None),
            first_choice=request.first_choice + choice,
            output_token_ids=self._journal[choice].copy(),
            export_kv=False,
            kv_ticket=None,
        )

    def _has_unfinished_choices(self, attempt: _Attempt) -> bool:
        return not self._journal.keys().isdisjoint(attempt.choices)

    def _record(self, stage: Stage, attempt: _Attempt, member: Member | None) -> None:
        num_tokens = len(attempt.request.output_token_ids) + attempt.num_tokens // len(attempt.choices)
        self.timeline.note(stage, member.id if member else None, num_tokens)

    def _find_member(self, attempt: _Attempt) -> Member | None:
        """The engine on which the router has opened the attempt's request."""
        return next((each for each in self._members if attempt.request.request_id in each.generating), None)

    def _end_all(self) -> None:
        for attempt in self._attempts.copy():
            self._end(attempt)

    def _end(self, attempt: _Attempt) -> None:
        """Stop an attempt, and release it on every engine. A repeat is ignored."""
        if attempt not in self._attempts:
            return
        self._attempts.remove(attempt)
        self._members.open_attempts.pop(attempt.request.request_id, None)
        if attempt.task is not asyncio.current_task():
            attempt.task.cancel()
        for member in self._members:
            member.release(attempt.request.request_id)
        is_passed_on = any(each.request.kv_ticket == attempt.request.kv_ticket for each in self._attempts)
        if not (attempt.num_tokens or is_passed_on):  # No engine may ever have heard of the ticket.
            self._members.release_kv(attempt.request.kv_ticket)
        if not self._attempts:
            self._record("end", attempt, attempt.member)
            self.ended.set_result(None)
