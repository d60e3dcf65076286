"""The engine's one loop: plan, run, commit. It knows no sockets."""

from collections.abc import Callable
from typing import Protocol

from ekiden_engine.scheduling.plan import RowResult, StepPlan
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_transport.messages import EngineInfo, EngineMetrics, Outputs, Submit, TokenOutput
from ekiden_transport.validation import accept_request


class StepRunner(Protocol):
    def run(self, plan: StepPlan) -> list[RowResult]: ...


class Engine:
    """Every request that `add` accepts ends exactly once, through `on_outputs`."""

    def __init__(self, info: EngineInfo, runner: StepRunner) -> None:
        self.info = info
        self.on_outputs: Callable[[Outputs], None] = lambda outputs: None
        self._scheduler = Scheduler(info)
        self._runner = runner

    def add(self, request: Submit) -> None:
        """Raises `InvalidRequestError`, or `EngineUnavailableError` if the queue is full."""
        self._scheduler.add(accept_request(request, self.info))

    def abort(self, request_id: str, choice: int | None = None) -> None:
        self._report_aborts(self._scheduler.abort(request_id, choice))

    def abort_all(self) -> None:
        request_ids = list(self._scheduler.requests)
        self._report_aborts([output for request_id in request_ids for output in self._scheduler.abort(request_id)])

    def step(self) -> None:
        plan = self._scheduler.plan()
        if plan.rows:
            self.on_outputs(self._scheduler.commit(plan, self._runner.run(plan)))

    def is_empty(self) -> bool:
        return not self._scheduler.requests

    def is_open(self, request_id: str) -> bool:
        return request_id in self._scheduler.requests

    def reset(self) -> None:
        """Abort everything, and clear the prefix cache and the counters."""
        self.abort_all()
        self._scheduler.reset()

    def metrics(self) -> EngineMetrics:
        return self._scheduler.metrics()

    def _report_aborts(self, outputs: list[TokenOutput]) -> None:
        if outputs:
            self.on_outputs(Outputs(outputs))
