"""The mixers, which carry information between positions. Each rank has a share of the heads."""

from dataclasses import dataclass

from torch import Tensor

from ekiden_engine.backends.kv_cache import LayerKv, LayerState
from ekiden_engine.backends.parts import Heads, Linear, Norm, Recurrence, Rotation
from ekiden_engine.models.step import Step


@dataclass(frozen=True)
class AcrossHeads:
    """Projects to queries, keys and values, and normalises the queries and the keys over the heads of all ranks."""

    projections: tuple[Linear, Linear, Linear]
    norms: tuple[Norm, Norm]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, ranks = step.ops, step.ranks
        parts = [step.linear(x, each) for each in self.projections]
        for index, norm in enumerate(self.norms):
            whole = ops.add_norm(ops.concat(ranks.gather(parts[index])), None, norm)
            parts[index] = whole[:, ranks.share(whole.shape[1])]
        return ops.concat(parts)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention."""

    qkv: Linear | AcrossHeads
    heads: Heads
    rotation: Rotation
    cache_index: int
    has_own_kv: bool  # If not, `qkv` gives only queries, and an earlier layer has filled the cache.
    window: int | None
    sinks: Tensor | None
    gate: Linear | None
    output: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, batch, kv = step.ops, step.batch, step.caches[self.cache_index]
        assert isinstance(kv, LayerKv)
        qkv = step.linear(x, self.qkv) if isinstance(self.qkv, Linear) else self.qkv(x, step)
        queries = ops.rotate_and_cache(qkv, kv if self.has_own_kv else None, batch, self.heads, self.rotation)
        y = ops.attention(queries, kv, batch, self.heads, self.window, sinks=self.sinks)
        if self.gate is not None:
            y = ops.product(y, step.linear(x, self.gate))
        return step.ranks.sum(step.linear(y, self.output))


@dataclass(frozen=True)
class LatentAttention:
    """Attention over one cached vector for each position: a latent, and a rotated key that all heads share.

    It always has the absorbed form, in which the queries are brought to the latents, and the results back from them.
    Expanding the latents would be cheaper in a prefill, but would give other bits than a decode does.
    """

    compress_queries: tuple[Linear, Norm] | None
    queries: Linear
    to_latents: Linear  # By head.
    latent: Linear
    latent_norm: Norm
    shared_key: Linear
    heads: Heads
    rotation: Rotation
    cache_index: int
    from_latents: Linear  # By head.
    output: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, batch, kv = step.ops, step.batch, step.caches[self.cache_index]
        assert isinstance(kv, LayerKv)
        compressed = x
        if self.compress_queries is not None:
            down, norm = self.compress_queries
            compressed = ops.add_norm(step.linear(x, down), None, norm)
        queries = step.linear_by_head(step.linear(compressed, self.queries), self.to_latents)
        latent = ops.add_norm(step.linear(x, self.latent), None, self.latent_norm)
        queries_and_key = ops.concat([queries, latent, step.linear(x, self.shared_key)])
        queries = ops.rotate_and_cache(queries_and_key, kv, batch, self.heads, self.rotation)
        y = step.linear_by_head(ops.attention(queries, kv, batch, self.heads, None), self.from_latents)
        return step.ranks.sum(step.linear(y, self.output))


@dataclass(frozen=True)
class Recurrent:
    """A recurrence, whose output is normalised and gated. Mamba-2 gates it first."""

    inputs: Linear
    recurrence: Recurrence
    cache_index: int
    gate: Linear
    norm: Norm
    gates_first: bool
    output: Linear

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, state = step.ops, step.caches[self.cache_index]
        assert isinstance(state, LayerState)
        y = ops.recur(step.linear(x, self.inputs), state, step.batch, self.recurrence)
        gate = step.linear(x, self.gate)
        if self.gates_first:
            y = ops.add_norm(ops.product(y, gate), None, self.norm)
        else:
            y = ops.product(ops.add_norm(y, None, self.norm), gate)
        return step.ranks.sum(step.linear(y, self.output))
