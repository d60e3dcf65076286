"""The engine's verbs, and its one loop: plan, forward, commit the step before, sample. It knows no sockets."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ekiden_engine.grammar import Grammars
from ekiden_engine.handoff.context import Context
from ekiden_engine.handoff.handoffs import Handoffs
from ekiden_engine.intake import Intake
from ekiden_engine.recorder import Recorder
from ekiden_engine.scheduling.commit import Committer
from ekiden_engine.scheduling.plan import Pause, StepPlan, StepRunner, no_pause
from ekiden_engine.scheduling.requests import RequestTable
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_engine.speculation.speculator import Speculator
from ekiden_engine.tiers.tier import Tier
from ekiden_engine.tiers.tiers import Tiers
from ekiden_engine.updates.updater import LiveModel, Updater
from ekiden_transport.errors import InvalidRequestError, OtherWeightsError
from ekiden_transport.kv.events import KvEvent
from ekiden_transport.kv.link import KvLink
from ekiden_transport.kv.peers import Peers
from ekiden_transport.protocol.messages import (
    Abort,
    EngineInfo,
    EngineMetrics,
    Failure,
    Migrate,
    Opening,
    Outputs,
    ReleaseKv,
    RequestMessage,
    StartGenerate,
)

_THREAD_TICK_S = 0.001


class _StepInFlight(NamedTuple):
    """A step that has been started, and not yet committed."""

    plan: StepPlan
    step: Any  # The runner's own.
    start_s: float
    sampling_s: float


class Engine:
    """Runs requests on one model. Every request that it accepts ends exactly once, through `on_outputs`.

    `on_pause` is called during long steps, and may call anything but `step`. Handoffs, aborts and metrics then do
    not wait for a prefill chunk to end. What it raises comes out of `step`, and the engine cannot be used again.

    Outputs that name `started` requests come alone, just before their step is computed. `on_outputs` should pass them
    on at once, and must not call the engine.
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
        model: LiveModel | None = None,
        tiers: Sequence[Tier] = (),
    ) -> None:
        self.info = info
        self.on_outputs: Callable[[Outputs], None] = lambda outputs: None
        self.on_pause: Pause = no_pause
        self.recorder = recorder = Recorder(traces)
        self._scheduler = Scheduler(info, runner.layout, runner.pool.num_blocks)
        self._requests = RequestTable(self._scheduler, self._report, recorder.request_queued, recorder.request_ended)
        self._context = Context(info, self._scheduler, self._requests, peers, links, runner.pool, clock, recorder.trace)
        self.handoffs = Handoffs(self._context)
        self.tiers = Tiers(info, tiers, self._scheduler, self._requests, runner.pool, clock, recorder)
        self.updates = Updater(info, model, self._requests, self._adopt_weights)
        self._intake = Intake(info, self._requests, self.handoffs, grammars, self.updates.has_adapter)
        self._committer = Committer(self._scheduler, self._requests)
        self._runner = runner
        self._speculator = speculator
        self._migrating: list[str] = []
        self._in_flight: _StepInFlight | None = None
        self._collecting_since_s: float | None = None

    @property
    def tick_interval_s(self) -> float:
        """How long it may be left alone after `step` has found nothing to do."""
        awaits_thread = self._intake.num_waiting or any(each.grammar for each in self._scheduler.running)
        if awaits_thread or self.updates.is_busy or self.tiers.is_busy:
            return _THREAD_TICK_S
        return self.handoffs.tick_interval_s

    @property
    def clients(self) -> Collection[str]:
        """The clients, as they were named to `handle`, that have a request open."""
        return self._requests.clients

    def handle(self, message: RequestMessage, client: str = "") -> None:
        """Carry out a client's message. Whatever is wrong with it is reported through `on_outputs`, and not raised."""
        match message:
            case StartGenerate(request_id, begin):
                self._start_generate(request_id, begin)
            case Abort(request_id, choice):
                self.abort(request_id, choice)
            case Migrate(request_id):
                self.migrate(request_id)
            case ReleaseKv(ticket):
                with contextlib.suppress(InvalidRequestError):
                    self.handoffs.release_kv(ticket)
            case _:
                self._intake.add_or_refuse(message, client)

    def add(self, message: Opening) -> None:
        """Open a request. Raises `InvalidRequestError`, or `EngineUnavailableError` if the queue is full."""
        self._intake.add(message, client="")

    def abort(self, request_id: str, choice: int | None = None) -> None:
        """End one choice, or else the whole request and any leases that it has left behind.

        A request that is waiting for its grammar or for a handoff is aborted whole, whatever `choice` is.
        """
        self._requests.abort(request_id, choice)

    def abort_client(self, client: str) -> None:
        """Abort the open requests of a client that has gone, and let go of its adapters."""
        self._requests.abort_client(client)
        self.updates.forget_client(client)

    def abort_all(self) -> None:
        self._requests.abort_all()

    def migrate(self, request_id: str) -> None:
        """At the next step, end the request with tickets to its KV."""
        self._migrating.append(request_id)

    def step(self) -> bool:
        """Run one step. Return False if there is nothing to do until a message or a deadline comes."""
        self.updates.advance()
        if self.updates.is_refilling:
            return False
        self._intake.start_ready()
        self.tiers.advance()
        had_step = self._in_flight is not None
        if had_step and not self._can_run_ahead():
            self._commit()
        while self._migrating:
            self._end_as_moved(self._migrating.pop())
        self._clear_the_way_despite_overtakers()

        plan = self._scheduler.plan()
        self._requests.report_started(plan)
        if self._speculator is not None:
            self._speculator.extend(plan, self._scheduler)
        if not plan.rows:
            self._commit()
            return had_step or self._use_idle_time()

        self._scheduler.add_snapshots(plan)
        start_s = time.monotonic()
        step = self._runner.forward(plan, self.on_pause)
        self._commit()  # The step before, if it is still in flight. This one's sampling needs its tokens.
        self._in_flight = _StepInFlight(plan, step, start_s, sampling_s=time.monotonic())
        self._runner.sample(step)
        if not self._runner.runs_ahead:
            self._commit()
        return True

    def is_empty(self) -> bool:
        """Whether it has no open request, no lease and no step in flight."""
        return self._requests.is_empty() and self._in_flight is None

    def is_open(self, request_id: str) -> bool:
        """Whether the request has an output still to come."""
        return request_id in self._requests

    def reset(self, keeps_tiers: bool = False) -> None:
        """Abort everything, and clear the prefix cache, the tiers and the counters."""
        self.abort_all()
        self._scheduler.reset()
        if not keeps_tiers:
            self.tiers.clear()
        self.tiers.reset_counters()
        self.handoffs.reset_counters()
        self.recorder.reset()

    def reset_prefix_cache(self, force: bool) -> bool:
        """Empty the prefix cache and the tiers if the engine is idle or `force` is set, and return whether it did.

        Running requests keep their own blocks.
        """
        if not (force or self._requests.is_empty()):
            return False
        self._scheduler.pool.clear_cache()
        self.tiers.clear()
        return True

    def watch_cache(self) -> list[KvEvent]:
        """From now on, changes to the prefix cache are appended to this list. The caller empties it."""
        events: list[KvEvent] = []
        self._scheduler.pool.events = events
        return events

    def metrics(self) -> EngineMetrics:
        others = self.handoffs.metrics() | self.tiers.metrics() | self.recorder.metrics()
        metrics = replace(self._scheduler.metrics(), **others)
        wait_s = 0.0 if self._collecting_since_s is None else time.monotonic() - self._collecting_since_s
        return replace(metrics, waiting=metrics.waiting + self._intake.num_waiting, device_wait_seconds=wait_s)

    def _adopt_weights(self, info: EngineInfo) -> None:
        """Drop all that the old weights have made or are making, and from now on speak for the new ones."""
        self._commit()
        error = OtherWeightsError("the engine's weights have been replaced; send the request again")
        for opened in self._requests:
            self._requests.fail(opened, error)
        self._requests.abort_all()  # The leases that outlive their requests.
        self._scheduler.pool.clear_cache()
        self.tiers.adopt_fingerprint(info.fingerprint)
        self.info = self._intake.info = self._context.info = info
        self._report(Outputs(info=info))

    def _start_generate(self, request_id: str, begin: int) -> None:
        try:
            self.handoffs.start_generate(request_id, begin)
        except InvalidRequestError as error:
            if opened := self._requests.get(request_id):
                self._requests.fail(opened, error)
            else:  # The client expects tokens, so it is answered although there is nothing to end.
                self._requests.cancel_leases(request_id)
                self._report(Outputs(failures=[Failure.from_error(request_id, error)]))

    def _end_as_moved(self, request_id: str) -> None:
        """End a migrating request, with a ticket to the KV of each choice that has any."""
        opened = self._requests.get(request_id)
        if opened is None:
            return
        tickets = {} if opened.waits else self.handoffs.hold_for_migration(opened)
        moved = Failure(request_id, "moved", "the request has left", tickets=tickets)
        self._requests.end(opened, Outputs(failures=[moved]))

    def _can_run_ahead(self) -> bool:
        """Whether the next step can be planned without the tokens of the one in flight."""
        will_draft = self._speculator is not None and not self._speculator.is_resting
        return not self._migrating and not will_draft and self._scheduler.can_plan_ahead()

    def _use_idle_time(self) -> bool:
        """Nothing can run. Clear what stands in the way, or get ready for KV, and return whether either was done."""
        return self._clear_the_way() or self.handoffs.prepare_memory()

    def _clear_the_way_despite_overtakers(self) -> None:
        """Clear the way as an idle engine would, if only sequences that have overtaken the queue keep this one busy."""
        is_stuck = self._scheduler.admission.only_overtakers_can_run
        if is_stuck():
            self._commit()  # The step in flight may hold the blocks that are lacking.
            while is_stuck() and self._clear_the_way():
                pass

    def _clear_the_way(self) -> bool:
        """Give up the pins or one handoff, if they keep the queue from moving. Return whether any was given up."""
        if self.tiers.is_reading:  # That ends soon, and may be all that the queue is waiting for.
            return False
        return self._scheduler.unpin_if_stuck() or self.handoffs.break_deadlock()

    def _commit(self) -> None:
        """Wait for the step in flight, if there is one, and apply its results."""
        if self._in_flight is None:
            return
        plan, step, start_s, sampling_s = self._in_flight
        self._in_flight = None
        self._collecting_since_s = time.monotonic()
        results = self._runner.collect(step, self.on_pause)
        self._collecting_since_s = None
        seconds = self.recorder.step_ended(plan, start_s, sampling_s)
        self._committer.commit(plan, results)
        if self._speculator is not None:
            self._speculator.observe(plan, seconds)

    def _report(self, outputs: Outputs) -> None:
        if self.info.takes_updates and outputs.tokens:
            weights = self.info.weights
            outputs = replace(outputs, tokens=[replace(each, weights=weights) for each in outputs.tokens])
        self.on_outputs(outputs)
