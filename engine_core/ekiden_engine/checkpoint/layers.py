"""The shape of a layer: a mixer, which carries information between positions, and an MLP."""

from dataclasses import dataclass
from typing import Literal

from ekiden_engine.cache.specs import KvSpec, StateSpec
from ekiden_engine.checkpoint.rope_config import RopeConfig


@dataclass(frozen=True)
class AttentionConfig:
    """Grouped-query attention."""

    num_query_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # Of the scores, on top of the usual 1 / sqrt(head_dim).
    window: int | None
    rope: RopeConfig | None
    values_are_keys: bool = False  # Both come from k_proj.
    kv_layer: int | None = None  # An earlier layer, whose keys and values it reads in place of its own.

    def cache_spec(self, num_ranks: int) -> KvSpec | None:
        if self.kv_layer is not None:
            return None
        return KvSpec(max(1, self.num_kv_heads // num_ranks), self.head_dim, self.window)

    def splits_over(self, num_ranks: int) -> bool:
        """Ranks take equal shares of the query heads. They do so of the KV heads too, or equally many share each."""
        splits_kv = self.num_kv_heads % num_ranks == 0 or num_ranks % self.num_kv_heads == 0
        return self.num_query_heads % num_ranks == 0 and splits_kv

    def num_weights(self, hidden: int) -> int:
        num_kv_heads = self.num_kv_heads if self.kv_layer is None else 0
        return 2 * (self.num_query_heads + num_kv_heads) * self.head_dim * hidden


@dataclass(frozen=True)
class LatentConfig:
    """Latent attention, in which all heads' keys and values come from one short vector for each position."""

    num_heads: int
    query_rank: int | None
    latent_dim: int
    plain_dim: int  # The part of each query and key that is not rotated.
    rotated_dim: int
    value_dim: int
    scale: float  # Of the scores.
    rope: RopeConfig
    is_interleaved: bool  # Whether a rotated pair is two neighbours.

    def cache_spec(self, num_ranks: int) -> KvSpec:
        return KvSpec(1, self.latent_dim + self.rotated_dim, latent_dim=self.latent_dim)

    def splits_over(self, num_ranks: int) -> bool:
        return self.num_heads % num_ranks == 0

    def num_weights(self, hidden: int) -> int:
        query_width = self.num_heads * (self.plain_dim + self.rotated_dim)
        queries = self.query_rank * (hidden + query_width) if self.query_rank else hidden * query_width
        by_head = self.latent_dim * (self.plain_dim + self.value_dim) + self.value_dim * hidden
        return queries + hidden * (self.latent_dim + self.rotated_dim) + self.num_heads * by_head


@dataclass(frozen=True)
class RecurrenceConfig:
    """A gated delta rule, or Mamba-2. Mamba's groups are the key heads, its B the keys and its C the queries."""

    kind: Literal["delta", "mamba"]
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    num_taps: int
    has_tap_bias: bool

    def cache_spec(self, num_ranks: int) -> StateSpec:
        return StateSpec(self.num_heads // num_ranks, self.key_dim, self.value_dim)

    def splits_over(self, num_ranks: int) -> bool:
        return self.num_key_heads % num_ranks == 0

    def num_weights(self, hidden: int) -> int:
        return hidden * (2 * self.num_key_heads * self.key_dim + self.num_heads * (3 * self.value_dim + 2))


@dataclass(frozen=True)
class ExpertsConfig:
    """A mixture of experts. `Routing` says what its settings mean."""

    num_experts: int
    num_chosen: int
    width: int
    renormalizes: bool
    num_groups: int
    num_chosen_groups: int
    scale: float
    shared_width: int  # Of an MLP that every token also goes through, or 0.
    latent_width: int | None  # With this, the experts work on a projection of the hidden state.


MixerConfig = AttentionConfig | LatentConfig | RecurrenceConfig


@dataclass(frozen=True)
class LayerConfig:
    """One layer. Its MLP is a dense one, or experts, or both."""

    mixer: MixerConfig | None
    mlp_width: int  # Of the dense MLP, or 0.
    experts: ExpertsConfig | None

    def num_weights(self, hidden: int, matrices_per_mlp: int) -> int:
        in_mlps = hidden * self.mlp_width
        if experts := self.experts:
            in_mlps += hidden * experts.shared_width
            in_mlps += (experts.latent_width or hidden) * experts.num_experts * experts.width
        return (self.mixer.num_weights(hidden) if self.mixer else 0) + matrices_per_mlp * in_mlps
