"""What the blocks of a decoder share during one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.kv_cache import LayerCache
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.parts import Linear, Norm
from ekiden_engine.models.ranks import Ranks

NO_NORM = Norm(None, 0)


@dataclass
class Step:
    """One forward pass on one rank."""

    ops: Ops
    ranks: Ranks
    batch: Batch
    caches: list[LayerCache]
    residual: Tensor
    embeddings: Tensor | None  # The residual as it began, if any layer reads that.

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        """`Ops.linear`, with each token's adapter if the layer takes any."""
        slots = self.batch.adapter_slots
        if slots is None or layer.adapters is None:
            return self.ops.linear(x, layer)
        return self.ops.adapted_linear(x, layer, slots)

    def linear_by_head(self, x: Tensor, layer: Linear) -> Tensor:
        """The same for `Ops.linear_by_head`."""
        slots = self.batch.adapter_slots
        if slots is None or layer.adapters is None:
            return self.ops.linear_by_head(x, layer)
        return self.ops.adapted_linear_by_head(x, layer, slots)


class Block(NamedTuple):
    """A mixer or an MLP, between its norms: residual += output_norm(body(norm(residual)))."""

    norm: Norm
    body: Callable[[Tensor, Step], Tensor]
    output_norm: Norm | None = None
    writes_cache: bool = False
