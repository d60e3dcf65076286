"""The engine's one loop: plan, forward, commit the step before, sample. It knows no sockets."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from msgspec.structs import replace

from ekiden_engine.handoff.context import Context
from ekiden_engine.handoff.desk import HandoffDesk
from ekiden_engine.scheduling.plan import RowResult, StepPlan
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.kv.link import KvLink
from ekiden_transport.kv.pool import KvPool
from ekiden_transport.messages import (
    EngineInfo,
    EngineMetrics,
    Opening,
    Outputs,
    PrepRecv,
    RemoteSend,
    TokenOutput,
    opened_request,
)
from ekiden_transport.peers import Peers
from ekiden_transport.validation import accept_request


class StepRunner(Protocol):
    pool: KvPool
    runs_ahead: bool  # Whether a step's forward pass starts before the step before it is committed.

    def forward(self, plan: StepPlan, pause: Callable[[], None]) -> Any:
        """Start the step, and return it. A long one calls `pause` now and then, after the plan's block copies."""

    def sample(self, step: Any) -> None:
        """Start drawing its tokens. Every earlier step has been committed by now."""

    def collect(self, step: Any, pause: Callable[[], None]) -> list[RowResult]:
        """Wait for its results."""


class Engine:
    """Every request that `add` accepts ends exactly once, through `on_outputs`.

    `on_pause` is called during long steps, and may call anything but `step`. Handoffs, aborts and metrics then do
    not wait for a prefill chunk to end.
    """

    def __init__(
        self,
        info: EngineInfo,
        runner: StepRunner,
        peers: Peers,
        links: list[KvLink],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.info = info
        self.on_outputs: Callable[[Outputs], None] = lambda outputs: None
        self.on_pause: Callable[[], None] = lambda: None
        self._scheduler = Scheduler(info)
        self._runner = runner
        self._uncommitted: tuple[StepPlan, Any] | None = None
        self.handoffs = HandoffDesk(Context(info, self._scheduler, peers, links, runner.pool, clock, self._report))

    def add(self, message: Opening) -> None:
        """Raises `InvalidRequestError`, or `EngineUnavailableError` if the queue is full."""
        request = accept_request(opened_request(message), self.info)
        if self.is_open(request.request_id):
            raise InvalidRequestError("request_id belongs to a request that is still open", "request_id")
        if isinstance(message, PrepRecv):
            self.handoffs.prep_recv(request, message.end)
        elif isinstance(message, RemoteSend):
            self.handoffs.remote_send(request, message.begin, message.end, message.ticket)
        else:
            self.handoffs.submit(request)

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """A request in mid-handoff is aborted whole, whatever `choice` is."""
        is_pending = self.handoffs.is_pending(request_id)
        if is_pending or choice is None:
            self.handoffs.abort(request_id)
        outputs = self._scheduler.abort(request_id, None if is_pending else choice)
        if is_pending and not outputs:  # It had been computed, and was waiting for its receiver.
            outputs = [TokenOutput(request_id, 0, [], finish_reason="abort")]
        if outputs:
            self._report(Outputs(outputs))

    def abort_all(self) -> None:
        for request_id in [*self._scheduler.requests, *self.handoffs.request_ids()]:
            self.abort(request_id)

    def step(self) -> bool:
        """Return False if there is nothing to do until a message or a deadline comes."""
        had_step = self._uncommitted is not None
        if had_step and not self._scheduler.can_plan_ahead():
            self._commit()
        plan = self._scheduler.plan()
        step = self._runner.forward(plan, self.on_pause) if plan.rows else None
        self._commit()
        if step is None:
            return had_step or self.handoffs.break_deadlock() or self.handoffs.prepare_memory()
        self._runner.sample(step)
        self._uncommitted = plan, step
        if not self._runner.runs_ahead:
            self._commit()
        return True

    def is_empty(self) -> bool:
        return not (self._scheduler.requests or self._uncommitted or self.handoffs.request_ids())

    def is_open(self, request_id: str) -> bool:
        return request_id in self._scheduler.requests or self.handoffs.is_pending(request_id)

    def reset(self) -> None:
        """Abort everything, and clear the prefix cache and the counters."""
        self.abort_all()
        self._scheduler.reset()
        self.handoffs.reset_counters()

    def metrics(self) -> EngineMetrics:
        return replace(self._scheduler.metrics(), **self.handoffs.metrics())

    def _commit(self) -> None:
        if self._uncommitted is not None:
            (plan, step), self._uncommitted = self._uncommitted, None
            outputs = self._scheduler.commit(plan, self._runner.collect(step, self.on_pause))
            for failure in outputs.failures:
                self.handoffs.abort(failure.request_id)
            self._report(outputs)

    def _report(self, outputs: Outputs) -> None:
        self.on_outputs(outputs)
