"""Computes a step plan: one forward pass for all rows, then logits for the positions that need them."""

import bisect
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ekiden_engine.backends.ops import KvCache, Ops
from ekiden_engine.checkpoint.pooling import Pooling
from ekiden_engine.group.leader import Group
from ekiden_engine.models.model import Model
from ekiden_engine.runner.images import ImageInputs
from ekiden_engine.runner.inputs import BatchInputs
from ekiden_engine.runner.pooler import Pooler
from ekiden_engine.runner.readout import Readout
from ekiden_engine.runner.sampler import Sampler
from ekiden_engine.scheduling.plan import Row, RowResult, StepPlan
from ekiden_transport.errors import InvalidRequestError, RequestFailedError
from ekiden_transport.protocol.messages import EngineInfo

logger = logging.getLogger(__name__)

Pause = Callable[[], None]


@dataclass
class Step:
    rows: list[Row]
    row_starts: list[int] = field(default_factory=list)  # In `hidden`, with the last row's end.
    hidden: Tensor | None = None  # None if the forward pass raised.
    outcome: Readout | Pooler | list[RowResult] = field(default_factory=list)


class Runner:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        kv: KvCache,
        info: EngineInfo,
        pooling: Pooling | None = None,
        images: ImageInputs | None = None,
        group: Group | None = None,
    ) -> None:
        self._block_copiers = [kv.copy_blocks, group.copy_blocks] if group else [kv.copy_blocks]
        self._captures = pooling is None and group is None  # Exchanges between ranks are not replayed.
        self._pooling = pooling
        self._images = images
        self.pool = kv.pool
        self.runs_ahead = ops.runs_ahead
        self._kv = kv.tensor
        self._model = model
        self._ops = ops
        self.inputs = BatchInputs(info, ops)
        self._sampler = Sampler(ops)
        self._max_rows = min(info.max_rows, info.max_num_batched_tokens)
        self.decode_sizes: list[int] = []
        self._captured_decodes: dict[int, Callable[[], Tensor]] = {}

    def capture_decodes(self) -> None:
        """Capture every size that the backend pads to, or forget them all if it has since given up graphs."""
        self.decode_sizes = self._ops.decode_sizes(self._max_rows) if self._captures else []
        self._captured_decodes.clear()
        for size in reversed(self.decode_sizes):  # Largest first, so that the others fit in its memory.
            self.inputs.fill([], size)
            self._capture(size)

    def replay_and_launch(self, rows: list[Row], size: int) -> list[Tensor]:
        """A decode step's hidden states, from its graph and then from eager launches."""
        self.inputs.fill(rows, size - len(rows))
        return [self._captured_decodes[size](), self._model.forward(self.inputs.batch(size, size, size), self._kv)]

    def forward(self, plan: StepPlan, pause: Pause) -> Step:
        for copy_blocks in self._block_copiers if plan.block_copies else ():
            copy_blocks(plan.block_copies)
        try:
            return self._forward(plan.rows, pause)
        except Exception as error:
            logger.warning("A step raised %r, so its rows are run one by one", error)
            return Step(plan.rows)

    def sample(self, step: Step) -> None:
        """Computing a row again writes the same KV again, so a step that raises is retried row by row."""
        with contextlib.suppress(Exception):
            if step.hidden is not None:
                step.outcome = self._read_out(step)
                return
        self._ops.check_device()
        results = step.outcome = [
            RowResult() if row.sequence.is_finished else self._run_alone(row) for row in step.rows
        ]
        pairs = zip(step.rows, results, strict=True)
        self.inputs.next_token_ids = {row.sequence: max([0, *result.token_ids]) for row, result in pairs}

    def collect(self, step: Step, pause: Pause) -> list[RowResult]:
        return step.outcome if isinstance(step.outcome, list) else step.outcome.results(pause)

    def _run_alone(self, row: Row) -> RowResult:
        try:
            return self._read_out(self._forward([row], lambda: None)).results(lambda: None)[0]
        except InvalidRequestError as error:
            return RowResult(error=error)
        except Exception as error:
            logger.exception("Request %r failed", row.sequence.request.request_id)
            return RowResult(error=RequestFailedError(f"the engine failed on this request: {error!r}"))

    def _forward(self, rows: list[Row], pause: Pause) -> Step:
        num_decodes = ([row.end - row.start == 1 for row in rows] + [False]).index(False)
        if sum([len(row.block_ids) for row in rows[:num_decodes]]) > self._ops.max_decode_blocks:
            num_decodes = 0  # A step this long loses nothing by running as a prefill does.
        inserts = self._images.inserts(rows, pause) if self._images else []
        if self._pooling or inserts:
            num_decodes = 0
        if num_decodes < len(rows) or not self._captures:
            row_starts = self.inputs.fill(rows)
            ends_only = row_starts[-1] > len(rows) and not (self._pooling or any(row.scored for row in rows))
            batch = self.inputs.batch(len(rows), row_starts[-1], num_decodes, ends_only)
            hidden = self._model.forward(batch, self._kv, pause, inserts)
            return Step(rows, list(range(len(rows) + 1)) if ends_only else row_starts, hidden)
        size = self.decode_sizes[bisect.bisect_left(self.decode_sizes, len(rows))] if self.decode_sizes else len(rows)
        row_starts = self.inputs.fill(rows, size - len(rows))
        return Step(rows, row_starts, (self._captured_decodes.get(size) or self._capture(size))())

    def _capture(self, size: int) -> Callable[[], Tensor]:
        batch = self.inputs.batch(size, size, size)
        replay = self._captured_decodes[size] = self._ops.capture(lambda: self._model.forward(batch, self._kv))
        return replay

    def _read_out(self, step: Step) -> Readout | Pooler:
        hidden, step.hidden = step.hidden, None
        assert hidden is not None
        if self._pooling is not None:
            return Pooler(self._pooling, self._ops, hidden, step.rows, step.row_starts)
        return Readout(self._model, self._ops, self.inputs, self._sampler, hidden, step.rows, step.row_starts)
