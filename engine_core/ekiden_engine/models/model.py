"""What the runner needs of any model."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from ekiden_engine.backends.ops import Batch, Heads

Progress = Callable[[range], Iterable[int]]


class Insert(NamedTuple):
    """Embeddings that take the place of some tokens'. `rows` has one entry for each token, and -1 for the others."""

    embeddings: Tensor
    rows: Tensor


class Model(Protocol):
    heads: Heads
    num_layers: int  # Those whose KV is kept.

    def forward(
        self, batch: Batch, kv: Tensor, after_layer: Callable[[], None] = ..., inserts: Sequence[Insert] = ()
    ) -> Tensor:
        """Write the batch's keys and values to `kv`, and return its final hidden states."""

    def logits(self, hidden: Tensor) -> Tensor: ...
