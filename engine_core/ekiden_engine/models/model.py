"""What the runner needs of any model."""

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from ekiden_engine.backends.ops import Batch, Heads

Progress = Callable[[range], Iterable[int]]  # Wraps the range of layers as they load, to show a progress bar.


class Model(Protocol):
    """A loaded model, or one rank's share of it."""

    heads: Heads
    num_layers: int  # Those whose KV is kept.

    def forward(self, batch: Batch, kv: Tensor, after_layer: Callable[[], None] = ...) -> Tensor:
        """Write the batch's keys and values to `kv`, and return its final hidden states."""

    def logits(self, hidden: Tensor) -> Tensor:
        """The float32 logits of some final hidden states."""
