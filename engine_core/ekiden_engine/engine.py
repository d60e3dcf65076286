"""The engine's one loop: plan, forward, commit the step before, sample. It knows no sockets."""

import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from ekiden_engine.grammar import Grammars
from ekiden_engine.handoff.context import Context
from ekiden_engine.handoff.handoffs import Handoffs
from ekiden_engine.recorder import Recorder
from ekiden_engine.scheduling.plan import RowResult, StepPlan
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_engine.speculation.speculator import Speculator
from ekiden_transport.errors import EkidenError, InvalidRequestError
from ekiden_transport.kv.events import KvEvent
from ekiden_transport.kv.link import KvLink
from ekiden_transport.kv.peers import Peers
from ekiden_transport.kv.pool import KvPool
from ekiden_transport.protocol.messages import (
    EngineInfo,
    EngineMetrics,
    Failure,
    Opening,
    Outputs,
    PrepRecv,
    RemoteSend,
    TokenOutput,
    opened_request,
)
from ekiden_transport.protocol.validation import accept_request, check_queue_room

logger = logging.getLogger(__name__)

_GRAMMAR_TICK_S = 0.001


class StepRunner(Protocol):
    pool: KvPool
    runs_ahead: bool  # Whether a step's forward pass starts before the step before it is committed.

    def forward(self, plan: StepPlan, pause: Callable[[], None]) -> Any:
        """Start the step, and return it. A long one calls `pause` now and then, after the plan's block copies."""

    def sample(self, step: Any) -> None:
        """Start drawing its tokens. Every earlier step has been committed by now."""

    def collect(self, step: Any, pause: Callable[[], None]) -> list[RowResult]:
        """Wait for its results."""


class _Uncommitted(NamedTuple):
    plan: StepPlan
    step: Any
    start_s: float
    sampling_s: float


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
        grammars: Grammars | None = None,
        speculator: Speculator | None = None,
        traces: bool = False,
    ) -> None:
        self.info = info
        self.on_outputs: Callable[[Outputs], None] = lambda outputs: None
        self.on_pause: Callable[[], None] = lambda: None
        self.recorder = Recorder(traces)
        self._scheduler = Scheduler(info, self.recorder.request_arrived, self.recorder.request_ended)
        self._runner = runner
        self._grammars = grammars
        self._speculator = speculator
        self._compiling: dict[str, tuple[Opening, Future[Any]]] = {}
        self._leaving: list[str] = []
        self._uncommitted: _Uncommitted | None = None
        self._waiting_since_s: float | None = None
        self.handoffs = Handoffs(
            Context(info, self._scheduler, peers, links, runner.pool, clock, self._report, self.recorder.trace)
        )

    @property
    def tick_interval_s(self) -> float:
        """How long it may be left alone after `step` has found nothing to do."""
        awaits_thread = self._compiling or any(each.grammar for each in self._scheduler.running)
        return _GRAMMAR_TICK_S if awaits_thread else self.handoffs.tick_interval_s

    def add(self, message: Opening) -> None:
        """Raises `InvalidRequestError`, or `EngineUnavailableError` if the queue is full."""
        request = accept_request(opened_request(message), self.info)
        if self.is_open(request.request_id):
            raise InvalidRequestError("request_id belongs to a request that is still open", "request_id")
        check_queue_room(len(self._scheduler.requests) + len(self._compiling), 1, self.info.max_num_queued_reqs)
        message = replace(message, request=request) if isinstance(message, PrepRecv | RemoteSend) else request
        if request.sampling.grammar is None or isinstance(message, RemoteSend):
            self._open(message)
        elif self._grammars is None:
            raise InvalidRequestError("structured output needs a tokenizer, and this engine has none", "grammar")
        else:
            self._compiling[request.request_id] = message, self._grammars.compile(request.sampling.grammar)

    def add_or_fail(self, message: Opening) -> None:
        """`add`, with any refusal reported through `on_outputs`."""
        try:
            self.add(message)
        except Exception as error:
            self._refuse(message, error)

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """A request that is compiling or in mid-handoff is aborted whole, whatever `choice` is."""
        if request_id in self._compiling:
            request = opened_request(self._compiling.pop(request_id)[0])
            self._release_import(request.kv_ticket)
            ends = [TokenOutput(request_id, each, [], finish_reason="abort") for each in range(request.sampling.n)]
            self._report(Outputs(ends))
            return
        is_pending = self.handoffs.is_pending(request_id)
        if is_pending or choice is None:
            self.handoffs.abort(request_id)
        outputs = self._scheduler.abort(request_id, None if is_pending else choice)
        if is_pending and not outputs:  # It had been computed, and was waiting for its receiver.
            outputs = [TokenOutput(request_id, 0, [], finish_reason="abort")]
        if outputs:
            self._report(Outputs(outputs))

    def migrate(self, request_id: str) -> None:
        """At the next step, end the request with tickets to its KV."""
        self._leaving.append(request_id)

    def abort_all(self) -> None:
        for request_id in [*self._compiling, *self._scheduler.requests, *self.handoffs.request_ids()]:
            self.abort(request_id)

    def step(self) -> bool:
        """Return False if there is nothing to do until a message or a deadline comes."""
        self._open_compiled()
        had_step = self._uncommitted is not None
        will_draft = self._speculator is not None and not self._speculator.is_resting
        if had_step and (self._leaving or will_draft or not self._scheduler.can_plan_ahead()):
            self._commit()
        while self._leaving:
            self._send_away(self._leaving.pop())
        plan = self._scheduler.plan()
        if self._speculator is not None:
            self._speculator.extend(plan, self._scheduler)
        start_s = time.time()
        step = self._runner.forward(plan, self.on_pause) if plan.rows else None
        self._commit()
        if step is None:
            return had_step or self._scheduler.unpin_if_stuck() or self._use_idle_time()
        self._uncommitted = _Uncommitted(plan, step, start_s, time.time())
        self._runner.sample(step)
        if not self._runner.runs_ahead:
            self._commit()
        return True

    def is_empty(self) -> bool:
        return not (self._scheduler.requests or self._compiling or self._uncommitted or self.handoffs.request_ids())

    def is_open(self, request_id: str) -> bool:
        is_queued = request_id in self._scheduler.requests or request_id in self._compiling
        return is_queued or self.handoffs.is_pending(request_id)

    def reset(self) -> None:
        """Abort everything, and clear the prefix cache and the counters."""
        self.abort_all()
        self._scheduler.reset()
        self.handoffs.reset_counters()
        self.recorder.reset()

    def reset_prefix_cache(self, force: bool) -> bool:
        """Running requests keep their own blocks."""
        if may_reset := force or not (self._scheduler.requests or self.handoffs.request_ids()):
            self._scheduler.pool.clear_cache()
        return may_reset

    def watch_cache(self) -> list[KvEvent]:
        """From now on, changes to the prefix cache are appended to this list. The caller empties it."""
        self._scheduler.pool.events = events = list[KvEvent]()
        return events

    def metrics(self) -> EngineMetrics:
        metrics = replace(self._scheduler.metrics(), **self.handoffs.metrics(), **self.recorder.metrics())
        wait_s = 0.0 if self._waiting_since_s is None else time.monotonic() - self._waiting_since_s
        return replace(metrics, waiting=metrics.waiting + len(self._compiling), device_wait_seconds=wait_s)

    def _open(self, message: Opening) -> None:
        if isinstance(message, PrepRecv):
            self.handoffs.prep_recv(message.request, message.end)
        elif isinstance(message, RemoteSend):
            self.handoffs.remote_send(message.request, message.begin, message.end, message.ticket)
        else:
            self.handoffs.submit(message)

    def _open_compiled(self) -> None:
        for request_id in [request_id for request_id, (_, grammar) in self._compiling.items() if grammar.done()]:
            message, grammar = self._compiling.pop(request_id)
            try:
                assert self._grammars is not None
                compiled = grammar.result()
                self._open(message)
            except Exception as error:
                self._refuse(message, error)
            else:
                for sequence in self._scheduler.requests[request_id].values():
                    sequence.grammar = self._grammars.follow(compiled, sequence.request.sampling.grammar or "")

    def _send_away(self, request_id: str) -> None:
        if not self.is_open(request_id):
            return
        tickets = {}
        if compiling := self._compiling.pop(request_id, None):
            self._release_import(opened_request(compiling[0]).kv_ticket)
        elif self.handoffs.is_pending(request_id):
            self.handoffs.abort(request_id)
        else:
            tickets = self.handoffs.hold_for_migration(request_id)
        self._scheduler.abort(request_id)
        self._report(Outputs(failures=[Failure(request_id, "moved", "the request has left", tickets=tickets)]))

    def _refuse(self, message: Opening, error: Exception) -> None:
        request = opened_request(message)
        if not isinstance(error, EkidenError):
            logger.error("Could not add request %r", request.request_id, exc_info=error)
        self._release_import(request.kv_ticket)
        self._report(Outputs(failures=[Failure.from_error(request.request_id, error)]))

    def _release_import(self, ticket: str | None) -> None:
        if ticket is not None:
            with contextlib.suppress(InvalidRequestError):
                self.handoffs.release_kv(ticket)

    def _use_idle_time(self) -> bool:
        return self.handoffs.break_deadlock() or self.handoffs.prepare_memory()

    def _commit(self) -> None:
        if self._uncommitted is not None:
            (plan, step, start_s, sampling_s), self._uncommitted = self._uncommitted, None
            self._waiting_since_s = time.monotonic()
            results = self._runner.collect(step, self.on_pause)
            self._waiting_since_s = None
            seconds = self.recorder.step_ended(plan, start_s, sampling_s)
            outputs = self._scheduler.commit(plan, results)
            if self._speculator is not None:
                self._speculator.observe(plan, seconds)
            for failure in outputs.failures:
                self.handoffs.abort(failure.request_id)
            self._report(outputs)

    def _report(self, outputs: Outputs) -> None:
        self.on_outputs(outputs)
