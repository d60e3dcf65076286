"""What the runner needs of any model."""

from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.kv_cache import KvCache
from ekiden_engine.cache.specs import CacheSpec

Progress = Callable[[range], Iterable[int]]  # Wraps the range of layers as they load, to show a progress bar.


class Model(Protocol):
    """A loaded model, or one rank's share of it."""

    cache_specs: list[CacheSpec]  # One for each layer that has a cache of its own.

    def forward(self, batch: Batch, cache: KvCache, after_layer: Callable[[], None] = ...) -> Tensor:
        """Write what the layers keep of the batch to `cache`, and return its final hidden states."""

    def logits(self, hidden: Tensor) -> Tensor:
        """The float32 logits of some final hidden states."""
