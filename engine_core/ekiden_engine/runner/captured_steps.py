"""The forward passes that a backend has captured, as CUDA graphs or CPU programs, and which of them a step takes."""

import bisect
from collections.abc import Callable

from torch import Tensor

from ekiden_engine.backends.batch import StepSize
from ekiden_engine.backends.kv_cache import KvCache
from ekiden_engine.backends.ops import Ops
from ekiden_engine.group.leading_model import LeadingModel
from ekiden_engine.models.model import Model
from ekiden_engine.runner.inputs import BatchInputs
from ekiden_engine.scheduling.plan import Row
from ekiden_transport.protocol.messages import EngineInfo


class CapturedSteps:
    """One captured forward pass for each size of step. Each runs on whatever `inputs` was filled with last."""

    def __init__(self, model: Model, ops: Ops, kv: KvCache, inputs: BatchInputs, info: EngineInfo) -> None:
        self._model = model
        self._leader = model if isinstance(model, LeadingModel) else None
        self._ops = ops
        self._kv = kv
        self._inputs = inputs
        self._max_tokens = info.max_num_batched_tokens
        self._max_rows = min(info.max_rows, self._max_tokens)
        self._decode_sizes: list[int] = []
        self._mixed_sizes: list[StepSize] = []
        self._replays: dict[StepSize, Callable[[], Tensor]] = {}

    @property
    def sizes(self) -> list[StepSize]:
        """The sizes that steps are padded to."""
        return [*map(StepSize.of_decodes, self._decode_sizes), *self._mixed_sizes]

    def capture_all(self) -> None:
        """Capture every size that the backend pads to, or forget them all if it has since given up graphs."""
        self._decode_sizes = self._ops.decode_sizes(self._max_rows)
        self._mixed_sizes = self._ops.mixed_sizes(self._max_rows, self._max_tokens)
        self._replays.clear()
        if self._leader is not None:
            self._leader.drop_graphs()
        # Largest first, so that the others fit in its memory.
        for size in sorted(self.sizes, key=lambda each: (each.num_tokens, each.num_decodes), reverse=True):
            self._inputs.fill([], size)
            self._replays[size] = self._capture(size)

    def size_for(self, rows: list[Row], num_decodes: int) -> StepSize | None:
        """The size to replay these rows at, or None if they must be launched eagerly."""
        if num_decodes == len(rows):
            if self._decode_sizes:
                num_decodes = self._decode_sizes[bisect.bisect_left(self._decode_sizes, num_decodes)]
            elif self._leader is not None:  # A CPU's program cannot hold the ranks' exchanges.
                return None
            return StepSize.of_decodes(num_decodes)
        num_tokens = num_decodes + sum(row.end - row.start for row in rows[num_decodes:])
        return next((size for size in self._mixed_sizes if size.holds(num_decodes, len(rows), num_tokens)), None)

    def replay(self, size: StepSize) -> Tensor:
        """The hidden states of all the tokens of the step that `inputs` holds."""
        if size not in self._replays:
            self._replays[size] = self._capture(size)
        return self._replays[size]()

    def launch(self, size: StepSize) -> Tensor:
        """What `replay` should give, from eager launches."""
        return self._model.forward(self._inputs.buffer.batch(size), self._kv)

    def _capture(self, size: StepSize) -> Callable[[], Tensor]:
        if self._leader is not None:
            return self._leader.capture(self._inputs.buffer, size, self._kv)
        batch = self._inputs.buffer.batch(size)
        return self._ops.capture(lambda: self._model.forward(batch, self._kv))
