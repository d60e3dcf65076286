"""What the blocks of a decoder share during one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.kv_cache import LayerCache
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.parts import Norm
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


class Block(NamedTuple):
    """A mixer or an MLP, between its norms: residual += output_norm(body(norm(residual)))."""

    norm: Norm
    body: Callable[[Tensor, Step], Tensor]
    output_norm: Norm | None = None
    writes_cache: bool = False
