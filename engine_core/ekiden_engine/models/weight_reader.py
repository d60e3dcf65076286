"""What the loaders of a decoder's parts share: reading a weight, taking this rank's share, and preparing it."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ekiden_engine.activations import Activation
from ekiden_engine.adapters.store import AdapterStore
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.parts import Linear, Norm
from ekiden_engine.checkpoint.config import ModelConfig
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.models.preparing import as_served
from ekiden_engine.models.ranks import Ranks
from ekiden_engine.weight import Origin, Weight


class WeightReader:
    """Reads modules by their names in the checkpoint, for one rank and one backend.

    With `adapters`, the layers that it prepares get slots there.
    """

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        ops: Ops,
        int8: bool,
        ranks: Ranks,
        adapters: AdapterStore | None = None,
    ) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.ops = ops
        self.ranks = ranks
        self._int8 = int8
        self._adapters = adapters

    def matrix(self, module: str, num_outputs: int, num_inputs: int | None = None) -> Weight:
        """A module's weight. By default it reads the hidden state."""
        shape = num_outputs, num_inputs or self.config.hidden_size
        weight = self.checkpoint.matrix(f"{module}.weight", *shape)
        if self._adapters is None:
            return weight
        return replace(weight, origin=Origin(module, shape, torch.arange(num_outputs)))

    def served(self, weight: Weight) -> Weight:
        return replace(as_served(weight, self.ops, self._int8), origin=weight.origin)

    def adaptable(self, layer: Linear, origins: Sequence[Origin | None], is_transposed: bool = False) -> Linear:
        """The layer as `AdapterStore.attach` gives it, if adapters are served. It must be called through `Step`."""
        known = [origin for origin in origins if origin is not None]
        if self._adapters is None or len(known) < len(origins):
            return layer
        return self._adapters.attach(layer, known, is_transposed)

    def linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        return self.adaptable(self.ops.prepare_linear(self.served(weight), bias, activation), [weight.origin])

    def table(self, weight: Weight) -> Linear:
        """A matrix with a row for each token. It takes no adapters."""
        return self.ops.prepare_linear(self.served(weight))

    def joined_linear(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Linear:
        layer = self.ops.prepare_joined_linear([self.served(each) for each in parts], bias)
        return self.adaptable(layer, _merge_neighbours([each.origin for each in parts]))

    def row_parallel(
        self, module: str, num_outputs: int, num_inputs: int, share: slice, has_bias: bool
    ) -> tuple[Weight, Tensor | None]:
        """This rank's share of a matrix's inputs. The ranks' results are added up, so only the first has the bias."""
        weight = self.matrix(module, num_outputs, num_inputs).columns(share)
        bias = self.checkpoint.vector(f"{module}.bias", num_outputs) if has_bias and self.ranks.rank == 0 else None
        return self.served(weight), bias

    def row_parallel_linear(self, module: str, num_inputs: int, share: slice, has_bias: bool = False) -> Linear:
        """That share of a projection down to the hidden size, prepared."""
        weight, bias = self.row_parallel(module, self.config.hidden_size, num_inputs, share, has_bias)
        return self.adaptable(self.ops.prepare_linear(weight, bias), [weight.origin])

    def from_heads(self, module: str, num_heads: int, dim: int, has_bias: bool = False) -> Linear:
        """The same for a mixer's output, of which this rank has its own heads."""
        return self.row_parallel_linear(module, num_heads * dim, self.ranks.share(num_heads, dim), has_bias)

    def norm_weight(self, module: str, width: int | None = None) -> Tensor:
        weight = self.checkpoint.vector(f"{module}.weight", width or self.config.hidden_size)
        return weight + self.config.family.norm_offset

    def norm(self, module: str, width: int | None = None) -> Norm:
        return self.norm_of(self.norm_weight(module, width))

    def norm_of(self, weight: Tensor) -> Norm:
        return Norm(self.upload(weight), self.config.norm_eps)

    def upload(self, values: Tensor) -> Tensor:
        """A float32 copy on the backend's device."""
        return self.ops.upload(values.to(torch.float32, copy=True, memory_format=torch.contiguous_format))


def _merge_neighbours(origins: Sequence[Origin | None]) -> list[Origin | None]:
    """Parts of one fused module share its adapter's A, which is then applied once."""
    merged: list[Origin | None] = []
    for origin in origins:
        last = merged[-1] if merged else None
        if last and origin and last.module == origin.module:
            merged[-1] = last._replace(rows=torch.cat([last.rows, origin.rows]))
        else:
            merged.append(origin)
    return merged


def split_rows(weight: Weight, widths: Sequence[int], num_groups: int = 1) -> list[Weight]:
    """Cut a fused matrix into parts of these widths. With groups, each group has its own piece of every part."""
    if num_groups == 1:
        return [weight.rows(slice(*edges)) for edges in itertools.pairwise(itertools.accumulate(widths, initial=0))]
    return [weight.rows(rows) for rows in grouped_rows(widths, num_groups)]


def grouped_rows(widths: Sequence[int], num_groups: int) -> list[Tensor]:
    """The rows that each of those parts has."""
    by_group = torch.arange(sum(widths)).view(num_groups, -1)
    return [part.flatten() for part in torch.split(by_group, [width // num_groups for width in widths], 1)]
