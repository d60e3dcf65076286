"""The decoder-only transformer of Llama, Mistral, Qwen2 and Qwen3, written against `Ops`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ekiden_engine.backends.ops import Batch, Heads, Linear, Norm, Ops
from ekiden_engine.models.config import ModelConfig
from ekiden_engine.models.rope import rope_table
from ekiden_engine.models.weights import Checkpoint

Progress = Callable[[range], Iterable[int]]


@dataclass(frozen=True)
class _Layer:
    attention_norm: Norm
    qkv: Linear
    qk_norms: tuple[Norm, Norm] | None
    window: int | None
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops, max_len: int, progress: Progress = iter
    ) -> None:
        self.heads = Heads(config.num_query_heads, config.num_kv_heads, config.head_dim)
        self.num_layers = len(config.windows)
        self._ops = ops
        self._rope = ops.upload(rope_table(config.rope, config.head_dim, max_len))
        loader = _Loader(config, checkpoint, ops)
        self._embedding = loader.linear("model.embed_tokens", config.vocab_size, config.hidden_size)
        self._layers = [loader.layer(index) for index in progress(range(self.num_layers))]
        self._norm = loader.norm("model.norm", config.hidden_size)
        self._head = self._embedding
        shape = config.vocab_size, config.hidden_size
        # As in transformers, a stored head that differs wins over a config that ties it.
        if not config.tied_embeddings or checkpoint.has_own("lm_head.weight", "model.embed_tokens.weight", *shape):
            self._head = loader.linear("lm_head", *shape)

    def forward(self, batch: Batch, kv: Tensor, after_layer: Callable[[], None] = lambda: None) -> Tensor:
        """Write the batch's keys and values to `kv`, and return its final hidden states."""
        ops = self._ops
        residual, update = ops.embed(self._embedding, batch), None
        for layer, layer_kv in zip(self._layers, kv, strict=True):
            x = ops.add_rms_norm(residual, update, layer.attention_norm)
            x = ops.rotate_and_cache(ops.linear(x, layer.qkv), layer_kv, batch, self.heads, self._rope, layer.qk_norms)
            x = ops.attention(x, layer_kv, batch, self.heads, layer.window)
            x = ops.add_rms_norm(residual, ops.linear(x, layer.output), layer.mlp_norm)
            update = ops.linear(ops.linear(x, layer.gate_up), layer.down)
            after_layer()
        return ops.add_rms_norm(residual, update, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.logits(hidden, self._head)


@dataclass(frozen=True)
class _Loader:
    config: ModelConfig
    checkpoint: Checkpoint
    ops: Ops

    def layer(self, index: int) -> _Layer:
        config, prefix = self.config, f"model.layers.{index}"
        hidden, query_width = config.hidden_size, config.num_query_heads * config.head_dim
        qk_norms = None
        if config.qk_norm:
            query_norm, key_norm = (self.norm(f"{prefix}.self_attn.{each}_norm", config.head_dim) for each in "qk")
            qk_norms = query_norm, key_norm
        return _Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm", hidden),
            qkv=self._qkv(f"{prefix}.self_attn"),
            qk_norms=qk_norms,
            window=config.windows[index],
            output=self.linear(f"{prefix}.self_attn.o_proj", hidden, query_width, config.output_bias),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=self._gate_up(f"{prefix}.mlp"),
            down=self.linear(f"{prefix}.mlp.down_proj", hidden, config.intermediate_size, config.mlp_bias),
        )

    def linear(self, name: str, num_outputs: int, num_inputs: int, has_bias: bool = False) -> Linear:
        bias = self._vector(f"{name}.bias", num_outputs) if has_bias else None
        return self.ops.prepare_linear(self.checkpoint.read(f"{name}.weight", num_outputs, num_inputs), bias)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self.ops.upload(self._vector(f"{name}.weight", width)), self.config.norm_eps)

    def _qkv(self, prefix: str) -> Linear:
        config = self.config
        heads = {"q": config.num_query_heads, "k": config.num_kv_heads, "v": config.num_kv_heads}
        widths = {f"{prefix}.{each}_proj": count * config.head_dim for each, count in heads.items()}
        weights = [self.checkpoint.read(f"{name}.weight", width, config.hidden_size) for name, width in widths.items()]
        biases = [self._vector(f"{name}.bias", width) for name, width in widths.items() if config.qkv_bias]
        return self.ops.prepare_linear(torch.cat(weights), torch.cat(biases) if biases else None)

    def _gate_up(self, prefix: str) -> Linear:
        width, names = self.config.intermediate_size, (f"{prefix}.gate_proj", f"{prefix}.up_proj")
        gate, up = (self.checkpoint.read(f"{name}.weight", width, self.config.hidden_size) for name in names)
        if not self.config.mlp_bias:
            return self.ops.prepare_gated_linear(gate, up)
        gate_bias, up_bias = (self._vector(f"{name}.bias", width) for name in names)
        return self.ops.prepare_gated_linear(gate, up, (gate_bias, up_bias))

    def _vector(self, name: str, width: int) -> Tensor:
        return self.checkpoint.read(name, width).to(torch.float32, copy=True)
