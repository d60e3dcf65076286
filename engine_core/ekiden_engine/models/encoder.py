"""Transformers in which each token sees its whole row: BERT's family here, and the vision tower on the same layers.

Attention reads the KV cache as ever. Nothing is kept, so all layers write to the same one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ekiden_engine.activations import Activation
from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.kv_cache import KvCache, LayerKv
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.parts import Heads, Linear, Norm, Rotation
from ekiden_engine.cache.specs import CacheSpec
from ekiden_engine.checkpoint.config import ModelConfig
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.models.model import Progress
from ekiden_engine.models.preparing import as_served
from ekiden_engine.weight import join

_BERT_PARTS = (
    *("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"),
    *("attention.output.LayerNorm", "intermediate.dense", "output.dense"),
)


@dataclass(frozen=True)
class EncoderLayer:
    """The weights of one layer: attention, and then an MLP."""

    qkv: Linear
    output: Linear
    middle_norm: Norm
    up: Linear
    down: Linear
    next_norm: Norm  # Whether a model calls it this layer's last or the next one's first.


@dataclass(frozen=True)
class EncoderLoader:
    """Reads encoder layers from a checkpoint, and packs them for the backend."""

    checkpoint: Checkpoint
    ops: Ops
    hidden_size: int
    intermediate_size: int
    activation: Activation
    eps: float
    norms_replace_residual: bool
    int8: bool = False

    def layer(self, prefix: str, parts: Sequence[str], next_norm: str) -> EncoderLayer:
        """Load one layer. `parts` name its query, key, value, output, middle norm, up and down, after `prefix`."""
        *qkv, output, middle_norm, up, down = (f"{prefix}.{part}" for part in parts)
        hidden, wide = self.hidden_size, self.intermediate_size
        return EncoderLayer(
            self._linear(qkv, hidden, hidden),
            self._linear([output], hidden, hidden),
            self.norm(middle_norm),
            self._linear([up], wide, hidden, self.activation),
            self._linear([down], hidden, wide),
            self.norm(next_norm),
        )

    def norm(self, name: str) -> Norm:
        """Load a layer norm, under either of the pairs of names that checkpoints use."""
        names = ("gamma", "beta") if self.checkpoint.has(f"{name}.gamma") else ("weight", "bias")
        weight, bias = (self.ops.upload(self.checkpoint.vector(f"{name}.{each}", self.hidden_size)) for each in names)
        return Norm(weight, self.eps, bias, self.norms_replace_residual)

    def _linear(self, names: list[str], num_outputs: int, num_inputs: int, activation: Activation = "none") -> Linear:
        weight = join([self.checkpoint.matrix(f"{name}.weight", num_outputs, num_inputs) for name in names])
        bias = torch.cat([self.checkpoint.vector(f"{name}.bias", num_outputs) for name in names])
        return self.ops.prepare_linear(as_served(weight, self.ops, self.int8), bias, activation)


class EncoderStack:
    """The layers of an encoder, between its embeddings and its output."""

    def __init__(self, ops: Ops, heads: Heads, max_len: int, first_norm: Norm, layers: list[EncoderLayer]) -> None:
        self._ops = ops
        self._heads = heads
        self._first_norm = first_norm
        self._layers = layers
        self._no_rotation = Rotation(ops.upload(torch.empty(max_len, 0)), gap=0)

    def run(
        self, residual: Tensor, update: Tensor | None, batch: Batch, cache: KvCache, after_layer: Callable[[], None]
    ) -> Tensor:
        """The final hidden states of the embeddings `residual + update`."""
        ops, heads = self._ops, self._heads
        (kv,) = cache.layers
        assert isinstance(kv, LayerKv)
        x = ops.add_norm(residual, update, self._first_norm)
        for layer in self._layers:
            x = ops.rotate_and_cache(ops.linear(x, layer.qkv), kv, batch, heads, self._no_rotation)
            x = ops.attention(x, kv, batch, heads, None, causal=False)
            x = ops.add_norm(residual, ops.linear(x, layer.output), layer.middle_norm)
            x = ops.add_norm(residual, ops.linear(ops.linear(x, layer.up), layer.down), layer.next_norm)
            after_layer()
        return x


class Bert:
    """A `Model` of BERT's family, which gives embeddings."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops, int8: bool, progress: Progress = iter
    ) -> None:
        heads = Heads(config.attention.num_query_heads, config.attention.num_kv_heads, config.attention.head_dim)
        self.cache_specs: list[CacheSpec] = [heads.kv_spec()]
        self._ops = ops
        hidden = config.hidden_size
        body = checkpoint.find_prefix("embeddings.word_embeddings.weight", "", "bert.", "roberta.")

        def table(name: str, length: int) -> Tensor:
            return checkpoint.read(f"{body}embeddings.{name}_embeddings.weight", length, hidden)

        words = checkpoint.matrix(f"{body}embeddings.word_embeddings.weight", config.vocab_size, hidden)
        self._words = ops.prepare_linear(as_served(words, ops, int8))
        self._padding_id = config.first_position - 1 if config.family.skips_padding_position else None
        positions = table("position", config.first_position + config.max_positions)
        self._positions = ops.upload(positions.float() + table("token_type", config.num_token_types)[0].float())
        sizes = hidden, config.layers[0].mlp_width, config.activation, config.norm_eps
        loader = EncoderLoader(checkpoint, ops, *sizes, norms_replace_residual=True, int8=int8)
        prefixes = (f"{body}encoder.layer.{index}" for index in progress(range(len(config.layers))))
        layers = [loader.layer(prefix, _BERT_PARTS, f"{prefix}.output.LayerNorm") for prefix in prefixes]
        self._stack = EncoderStack(ops, heads, config.max_positions, loader.norm(f"{body}embeddings.LayerNorm"), layers)

    def forward(self, batch: Batch, cache: KvCache, after_layer: Callable[[], None] = lambda: None) -> Tensor:
        """The final hidden states of a batch of whole prompts. `cache` is only scratch space."""
        residual = self._ops.embed(self._words, batch)
        rows = batch.positions if self._padding_id is None else _positions_without_padding(batch, self._padding_id)
        self._ops.mix_rows(residual, self._positions, rows, replaces=False)
        return self._stack.run(residual, None, batch, cache, after_layer)

    def logits(self, hidden: Tensor) -> Tensor:
        raise TypeError("an encoder does not generate")


def _positions_without_padding(batch: Batch, padding_id: int) -> Tensor:
    """RoBERTa's positions. They count from after `padding_id`, and a padding token has that one and is not counted."""
    is_counted = batch.token_ids != padding_id
    counts = is_counted.cumsum(0)
    starts = batch.row_starts[batch.token_rows]  # Each row is a whole prompt.
    in_earlier_rows = (counts - is_counted.long())[starts]
    return ((counts - in_earlier_rows) * is_counted + padding_id).int()
