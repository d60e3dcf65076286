"""What the loaders of a decoder's parts share: reading a weight, taking this rank's share, and preparing it."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ekiden_engine.activations import Activation
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.parts import Linear, Norm
from ekiden_engine.checkpoint.config import ModelConfig
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.models.preparing import as_served
from ekiden_engine.models.ranks import Ranks
from ekiden_engine.weight import Weight


class WeightReader:
    """Reads modules by their names in the checkpoint, for one rank and one backend."""

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops, int8: bool, ranks: Ranks) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.ops = ops
        self.ranks = ranks
        self._int8 = int8

    def matrix(self, module: str, num_outputs: int, num_inputs: int | None = None) -> Weight:
        """A module's weight. By default it reads the hidden state."""
        return self.checkpoint.matrix(f"{module}.weight", num_outputs, num_inputs or self.config.hidden_size)

    def served(self, weight: Weight) -> Weight:
        return as_served(weight, self.ops, self._int8)

    def linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        return self.ops.prepare_linear(self.served(weight), bias, activation)

    def joined_linear(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Linear:
        return self.ops.prepare_joined_linear([self.served(each) for each in parts], bias)

    def row_parallel(
        self, module: str, num_outputs: int, num_inputs: int, share: slice, has_bias: bool
    ) -> tuple[Weight, Tensor | None]:
        """This rank's share of a matrix's inputs. The ranks' results are added up, so only the first has the bias."""
        weight = self.matrix(module, num_outputs, num_inputs).columns(share)
        bias = self.checkpoint.vector(f"{module}.bias", num_outputs) if has_bias and self.ranks.rank == 0 else None
        return self.served(weight), bias

    def row_parallel_linear(self, module: str, num_inputs: int, share: slice, has_bias: bool = False) -> Linear:
        """That share of a projection down to the hidden size, prepared."""
        return self.ops.prepare_linear(*self.row_parallel(module, self.config.hidden_size, num_inputs, share, has_bias))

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


def split_rows(weight: Weight, widths: Sequence[int], num_groups: int = 1) -> list[Weight]:
    """Cut a fused matrix into parts of these widths. With groups, each group has its own piece of every part."""
    edges = list(itertools.pairwise(itertools.accumulate(widths, initial=0)))
    if num_groups == 1:
        return [weight.rows(slice(start, end)) for start, end in edges]
    by_group = torch.arange(weight.num_outputs).view(num_groups, -1)
    return [weight.rows(by_group[:, start // num_groups : end // num_groups].flatten()) for start, end in edges]
