"""The one table of an engine's open requests, and the one way out of it.

A request is opened, may wait for things, is scheduled as one sequence for each choice, and ends:

    open --> wait for its grammar --> schedule --> wait for a handoff --> run --> end

It can be aborted, fail, expire or migrate at any of those points. However it ends, `RequestTable._close` cancels
its waits, frees its sequences and takes it out of the table, once.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ekiden_engine.grammar import CompiledGrammar
from ekiden_engine.scheduling.held_request import HeldRequest
from ekiden_engine.scheduling.plan import StepPlan
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import Failure, Outputs, TokenOutput


class Cancellable(Protocol):
    """Work that is done for a request outside the scheduler: compiling its grammar, or one end of a handoff."""

    def cancel(self) -> None:
        """Stop, and let go of everything. The table reports the request's end."""


@dataclass(eq=False)
class OpenRequest:
    """A request, and how far it has come."""

    request: HeldRequest
    client: str = ""
    # What its next output depends on, beside the scheduler. Each takes itself off the list when it is over.
    waits: list[Cancellable] = field(default_factory=list)
    grammar: CompiledGrammar | None = None
    sequences: dict[int, Sequence] = field(default_factory=dict)  # By choice: those that the scheduler has.
    finished_choices: set[int] = field(default_factory=set)  # Those whose finish reason the client has been given.
    has_started: bool = False  # Whether it has had a row in a step.
    has_ended: bool = False

    @property
    def id(self) -> str:
        return self.request.request_id


class RequestTable:
    """Owns each open request from its arrival to its last output."""

    def __init__(
        self,
        scheduler: Scheduler,
        report: Callable[[Outputs], None],
        on_scheduled: Callable[[str], None],
        on_unscheduled: Callable[[str], None],
    ) -> None:
        """The last two are given a request's id: when the scheduler gets its sequences, and when it has none left."""
        self.report = report
        self._scheduler = scheduler
        self._on_scheduled = on_scheduled
        self._on_unscheduled = on_unscheduled
        self._open: dict[str, OpenRequest] = {}
        self._leases: dict[str, list[Cancellable]] = {}  # By the id of a request, which may have ended.

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[OpenRequest]:
        """The requests that are open now. The caller may end them as it goes."""
        return iter(list(self._open.values()))

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    def get(self, request_id: str) -> OpenRequest | None:
        return self._open.get(request_id)

    def owner_of(self, sequence: Sequence) -> OpenRequest:
        """The request of a sequence that has not finished."""
        return self._open[sequence.request.request_id]

    def is_empty(self) -> bool:
        """Whether no request is open, and none has left a lease behind."""
        return not (self._open or self._leases)

    @property
    def clients(self) -> Collection[str]:
        """Those that have a request open."""
        return {opened.client for opened in self._open.values()}

    def open(self, request: HeldRequest, client: str) -> OpenRequest:
        """Enter a request, whose id must not be in use."""
        opened = self._open[request.request_id] = OpenRequest(request, client)
        return opened

    def schedule(self, opened: OpenRequest) -> Sequence:
        """Hand the request to the scheduler, and return the choice that will compute its prompt."""
        sequences = self._scheduler.add(opened.request)
        opened.sequences = dict(enumerate(sequences))
        if opened.grammar is not None:
            for sequence in sequences:
                sequence.grammar = opened.grammar.follow()
        self._on_scheduled(opened.id)
        return sequences[0]

    def report_started(self, plan: StepPlan) -> None:
        """Report the requests that have their first row in this plan, if there are any."""
        started = []
        for sequence in plan.newcomers:
            opened = self.owner_of(sequence)
            if not opened.has_started:
                opened.has_started = True
                started.append(opened.id)
        if started:
            self.report(Outputs(started=started))

    def keep_lease(self, request_id: str, lease: Cancellable) -> None:
        """Note a lease that the request does not wait for. It outlives the request, until that id is aborted."""
        self._leases.setdefault(request_id, []).append(lease)

    def forget_lease(self, request_id: str, lease: Cancellable) -> None:
        """Undo `keep_lease`, for a lease that has ended."""
        self._leases[request_id].remove(lease)
        if not self._leases[request_id]:
            del self._leases[request_id]

    def finish(self, sequence: Sequence) -> None:
        """End one choice, whose last output the caller reports. A request ends with its last, unless it still waits."""
        opened = self.owner_of(sequence)
        self._unschedule(opened, sequence)
        if not sequence.is_silent:
            opened.finished_choices.add(sequence.choice)
        if not (opened.sequences or opened.waits):
            self._close(opened)

    def end(self, opened: OpenRequest, last_outputs: Outputs) -> None:
        """End a request, wherever it has come to, and report these outputs. Nothing happens if it has ended."""
        if not opened.has_ended:
            self._close(opened)
            self.report(last_outputs)

    def fail(self, opened: OpenRequest, error: Exception) -> None:
        """End a request with an error. Nobody will come for KV that it has exported, so that is released."""
        if not opened.has_ended:
            self.cancel_leases(opened.id)
            self.end(opened, Outputs(failures=[Failure.from_error(opened.id, error)]))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """End one choice, or else the whole request and any leases that are kept under its id.

        A request that is waiting for something is aborted whole, whatever `choice` is.
        """
        opened = self._open.get(request_id)
        if choice is None or (opened is not None and opened.waits):
            self.cancel_leases(request_id)
            if opened is not None:
                choices = [each for each in range(opened.request.sampling.n) if each not in opened.finished_choices]
                self.end(opened, _aborted(request_id, choices))
        elif opened is not None and choice in opened.sequences:
            self.finish(opened.sequences[choice])
            self.report(_aborted(request_id, [choice]))

    def abort_client(self, client: str) -> None:
        """Abort the requests that one client has open."""
        for request_id in [opened.id for opened in self._open.values() if opened.client == client]:
            self.abort(request_id)

    def abort_all(self) -> None:
        for request_id in [*self._open, *self._leases]:
            self.abort(request_id)

    def cancel_leases(self, request_id: str) -> None:
        """Release the KV that is kept under this id."""
        for lease in self._leases.get(request_id, []).copy():
            lease.cancel()

    def _close(self, opened: OpenRequest) -> None:
        opened.has_ended = True
        for wait in opened.waits.copy():
            wait.cancel()
        # Forks go first, so that none takes over from its leader only to be ended.
        for sequence in reversed(list(opened.sequences.values())):
            self._unschedule(opened, sequence)
        del self._open[opened.id]

    def _unschedule(self, opened: OpenRequest, sequence: Sequence) -> None:
        first_choice = next(iter(opened.sequences.values()))
        self._scheduler.remove(sequence, leader=first_choice)
        del opened.sequences[sequence.choice]
        if not opened.sequences:
            self._on_unscheduled(opened.id)


def _aborted(request_id: str, choices: list[int]) -> Outputs:
    return Outputs([TokenOutput(request_id, choice, [], finish_reason="abort") for choice in choices])
