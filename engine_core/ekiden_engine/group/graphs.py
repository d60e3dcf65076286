"""A forward pass as one graph on each rank, with the ranks' exchanges inside it.

Rank 0 sends each step's inputs down the pipes, and every rank uploads them to a buffer of its own. Only the tokens of
the step before, which no host may have seen yet, go from GPU to GPU.
"""

from collections.abc import Callable

from torch import Tensor

from ekiden_engine.backends.batch import Batch, StepSize
from ekiden_engine.backends.batch_buffer import BatchBuffer, Capacity
from ekiden_engine.backends.cuda.fallbacks import CaptureError
from ekiden_engine.backends.kv_cache import KvCache
from ekiden_engine.backends.ops import Ops
from ekiden_engine.group.collectives import Collectives
from ekiden_engine.group.messages import Capture, Replay
from ekiden_engine.models.model import Model
from ekiden_transport.errors import first_line


def capture_forward(model: Model, ops: Ops, ranks: Collectives, batch: Batch, cache: KvCache) -> Callable[[], Tensor]:
    """Capture one rank's part. All ranks must do so together, and then replay their graphs together."""

    def forward() -> Tensor:
        ranks.broadcast(batch.drawn)
        return model.forward(batch, cache)

    return ops.capture(forward)


class FollowerGraphs:
    """The graphs of a rank other than the first."""

    def __init__(self, model: Model, ops: Ops, ranks: Collectives) -> None:
        self._model = model
        self._ops = ops
        self._ranks = ranks
        self._buffer: BatchBuffer | None = None
        self._replays: dict[tuple[int, int, int], Callable[[], Tensor]] = {}

    def capture(self, command: Capture, cache: KvCache) -> str | None:
        """Return why the graph could not be captured, if so.

        Any other error is raised, and ends the group, since the other ranks would wait for this one's exchanges.
        """
        if self._buffer is None:
            self._buffer = BatchBuffer(Capacity(*command.capacity), self._ops)
        self._buffer.load(command.contents)
        batch = self._buffer.batch(StepSize(*command.size))
        try:
            self._replays[command.size] = capture_forward(self._model, self._ops, self._ranks, batch, cache)
        except CaptureError as error:
            self._failure = error  # Freeing a broken capture's tensors could abort CUDA before rank 0 has the answer.
            return first_line(error)
        return None

    def replay(self, command: Replay) -> None:
        assert self._buffer is not None
        self._buffer.load(command.contents)
        self._replays[command.size]()

    def drop(self) -> None:
        self._ops.check_device()  # A graph may still be running.
        self._replays.clear()
