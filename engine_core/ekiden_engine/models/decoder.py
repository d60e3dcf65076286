"""The decoder-only transformer of every generating family, written against `Ops`."""

from collections.abc import Callable

from torch import Tensor

from ekiden_engine.backends.ops import Batch, Experts
from ekiden_engine.models.decoder_loader import DecoderLoader, Layer
from ekiden_engine.models.model import Progress
from ekiden_engine.models.rope import rope_table


class Decoder:
    """A `Model` that generates. What differs between families is data in its layers."""

    def __init__(self, loader: DecoderLoader, max_len: int, progress: Progress = iter) -> None:
        config, ops = loader.config, loader.ops
        self.heads = loader.heads
        self.num_layers = len(config.windows)
        self._ops = ops
        self._sum_over_ranks = loader.ranks.sum
        tables = {
            rope: ops.upload(rope_table(rope, config.head_dim, max_len)) for rope in {config.rope, config.window_rope}
        }
        self._rope, self._window_rope = tables[config.rope], tables[config.window_rope]
        self._embedding_scale = config.hidden_size**0.5 if config.family.scales_embeddings else 1
        self._embedding = loader.embedding()
        self._layers = [loader.layer(index) for index in progress(range(self.num_layers))]
        self._norm = loader.final_norm()
        self._head = loader.head() or self._embedding

    def forward(self, batch: Batch, kv: Tensor, after_layer: Callable[[], None] = lambda: None) -> Tensor:
        """Write the batch's keys and values to `kv`, and return its final hidden states."""
        ops = self._ops
        residual = ops.embed(self._embedding, batch, self._embedding_scale)
        for insert in batch.inserts:
            ops.mix_rows(residual, insert.embeddings, insert.rows, replaces=True)
        update = None  # Each norm first adds the last block's output to the residual.
        for layer, layer_kv in zip(self._layers, kv, strict=True):
            update = self._attend(ops.add_norm(residual, update, layer.attention_norm), layer, layer_kv, batch)
            if batch.ends_only and layer is self._layers[-1]:  # The other tokens have written all of their KV.
                ends = batch.row_starts[1:] - 1
                residual, update = ops.take_rows(residual, ends), ops.take_rows(update, ends)
            update = self._feed_forward(ops.add_norm(residual, update, layer.mlp_norm), layer)
            after_layer()
        return ops.add_norm(residual, update, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.logits(hidden, self._head)

    def _attend(self, x: Tensor, layer: Layer, kv: Tensor, batch: Batch) -> Tensor:
        ops = self._ops
        rope = self._window_rope if layer.window else self._rope
        x = ops.rotate_and_cache(ops.linear(x, layer.qkv), kv, batch, self.heads, rope, layer.qk_norms)
        x = self._sum_over_ranks(ops.linear(ops.attention(x, kv, batch, self.heads, layer.window), layer.output))
        return ops.add_norm(x, None, layer.output_norms[0]) if layer.output_norms else x

    def _feed_forward(self, x: Tensor, layer: Layer) -> Tensor:
        ops, mlp = self._ops, layer.mlp
        x = ops.mix_experts(x, mlp) if isinstance(mlp, Experts) else ops.linear(ops.linear(x, mlp.gate_up), mlp.down)
        x = self._sum_over_ranks(x)
        return ops.add_norm(x, None, layer.output_norms[1]) if layer.output_norms else x
