"""Rank 0's share of a model, which takes the other ranks along in all that it computes."""

import atexit
from collections.abc import Callable

from torch import Tensor

from ekiden_engine.backends.batch import Batch, StepSize
from ekiden_engine.backends.batch_buffer import BatchBuffer
from ekiden_engine.backends.cuda.fallbacks import CaptureError
from ekiden_engine.backends.kv_cache import KvCache
from ekiden_engine.backends.ops import Ops
from ekiden_engine.group.collectives import Collectives
from ekiden_engine.group.graphs import capture_forward
from ekiden_engine.group.leader import Group, fatal_errors
from ekiden_engine.group.messages import Capture, DropGraphs, Forward, Logits, Replay
from ekiden_engine.models.model import Model


class LeadingModel:
    """A `Model` that tells the other ranks of each call, and then makes it with them."""

    def __init__(self, model: Model, group: Group, ranks: Collectives, ops: Ops) -> None:
        self.cache_specs = model.cache_specs
        self._model = model
        self._group = group
        self._ranks = ranks
        self._ops = ops
        self._replays: dict[StepSize, Callable[[], Tensor]] = {}
        atexit.register(self._replays.clear)  # NCCL's teardown waits for as long as a graph with its exchanges lives.

    def forward(self, batch: Batch, cache: KvCache, after_layer: Callable[[], None] = lambda: None) -> Tensor:
        """Send the batch to the other ranks, and run it with them."""
        header, tensors = batch.serialize()
        self._group.send(Forward(header))
        with fatal_errors():
            for tensor in tensors:
                self._ranks.broadcast(tensor)
            # A pause may wait for another rank's GPU, which waits for exchanges that this rank has yet to queue.
            if cache.blocks.is_cuda:
                return self._model.forward(batch, cache)
            return self._model.forward(batch, cache, after_layer)

    def logits(self, hidden: Tensor) -> Tensor:
        """Send the hidden states to the other ranks, and join their shares of the logits to this one's."""
        self._group.send(Logits(tuple(hidden.shape), str(hidden.dtype).removeprefix("torch.")))
        with fatal_errors():
            self._ranks.broadcast(hidden.contiguous())
            return self._model.logits(hidden)

    def capture(self, buffer: BatchBuffer, size: StepSize, cache: KvCache) -> Callable[[], Tensor]:
        """Capture a forward pass on every rank, and return a function that replays it on all of them."""
        self._group.send(Capture(size, buffer.capacity, buffer.contents()))
        self._replays[size] = capture_forward(self._model, self._ops, self._ranks, buffer.batch(size), cache)
        for rank, error in enumerate(self._group.answers(str | None), 1):
            if error is not None:
                raise CaptureError(f"rank {rank}: {error}")

        def replay() -> Tensor:
            self._group.send(Replay(size, buffer.contents()))
            with fatal_errors():
                return self._replays[size]()

        return replay

    def drop_graphs(self) -> None:
        """Have every rank forget its graphs. The others replay one only when told to, so all then go without."""
        self._replays.clear()
        self._group.send(DropGraphs())
