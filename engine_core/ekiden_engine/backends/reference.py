"""Every operation in plain float32 torch. Tests hold the other backends to it; it is neither fast nor invariant."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.activations import Activation
from ekiden_engine.backends.ops import (
    NOISE_ROUNDS,
    NOISE_STRIDE,
    Batch,
    Experts,
    Heads,
    KvCache,
    Linear,
    Norm,
    Ops,
    Sampling,
    Scores,
)
from ekiden_engine.weight import Weight, join

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class ReferenceOps(Ops):
    """The operations written as their definitions, with weights and KV in float32."""

    name = "reference"

    def prepare_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        bias = None if bias is None else bias.float()
        return Linear(weight.expand(), bias, weight.num_inputs, weight.num_outputs, activation=activation)

    def prepare_gated_linear(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None, activation: Activation = "silu"
    ) -> Linear:
        weight = join([gate, up], lambda tensors: torch.cat(tensors, -2))
        both = self.prepare_linear(weight, None if biases is None else torch.cat(biases), activation)
        return replace(both, num_outputs=gate.num_outputs, gated=True)

    def kv_block_bytes(self, heads: Heads, block_size: int) -> int:
        return heads.num_kv * block_size * 2 * heads.dim * 4

    def allocate_kv(self, num_layers: int, heads: Heads, num_blocks: int, block_size: int) -> KvCache:
        return KvCache.on_host(torch.float32, num_layers, heads.num_kv, num_blocks, block_size, 2 * heads.dim)

    def embed(self, table: Linear, batch: Batch, scale: float = 1) -> Tensor:
        given = batch.token_ids
        drawn = batch.drawn[(-1 - given).clamp(min=0)].clamp(min=0)
        return table.weight[torch.where(given < 0, drawn, given)] * scale

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        y = functional.linear(x, layer.weight, layer.bias)
        activate = ACTIVATIONS[layer.activation]
        if layer.gated:
            return activate(y[..., : layer.num_outputs]) * y[..., layer.num_outputs :]
        return activate(y)

    def mix_experts(self, x: Tensor, experts: Experts) -> Tensor:
        shares, order = self.linear(x, experts.router).softmax(-1).sort(dim=-1, descending=True, stable=True)
        shares[:, experts.num_chosen :] = 0
        if experts.renormalizes:
            shares = shares / shares.sum(-1, keepdim=True)
        y = torch.zeros_like(x)
        for index, share in enumerate(torch.zeros_like(shares).scatter(1, order, shares).T):
            gate_up, down = (replace(each, weight=each.weight[index]) for each in (experts.gate_up, experts.down))
            y += share[:, None] * self.linear(self.linear(x, gate_up), down)
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual += update
        y = _normalize(residual, norm)
        if norm.replaces_residual:
            residual.copy_(y)
        return y

    def rotate_and_cache(
        self, qkv: Tensor, kv: Tensor, batch: Batch, heads: Heads, rope: Tensor, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        by_head = torch.unflatten(qkv, 1, (-1, heads.dim))
        queries, keys, values = torch.split(by_head, [heads.num_query, heads.num_kv, heads.num_kv], dim=1)
        if norms is not None:
            queries, keys = _normalize(queries, norms[0]), _normalize(keys, norms[1])
        cos, sin = rope[batch.positions, None].chunk(2, dim=-1)
        block_size = kv.shape[2]
        blocks = batch.block_ids[batch.table_starts[batch.token_rows] + batch.positions // block_size]
        kv[:, blocks, batch.positions % block_size] = torch.cat([_rotate(keys, cos, sin), values], -1).transpose(0, 1)
        return _rotate(queries, cos, sin).flatten(1)

    def attention(
        self, queries: Tensor, kv: Tensor, batch: Batch, heads: Heads, window: int | None, causal: bool = True
    ) -> Tensor:
        outputs = []
        block_size = kv.shape[2]
        for table, start, end in zip(batch.table_starts, batch.row_starts, batch.row_starts[1:], strict=False):
            positions = batch.positions[start:end]
            context = torch.arange(int(positions[-1]) + 1, device=kv.device)
            keys, values = kv[:, batch.block_ids[table + context // block_size], context % block_size].chunk(2, dim=-1)
            distance = (positions if causal else positions[-1:])[:, None] - context
            visible = (distance >= 0) & (distance < (window or len(context)))
            by_head = torch.unflatten(queries[start:end], 1, (-1, heads.dim)).transpose(0, 1)
            output = functional.scaled_dot_product_attention(by_head, keys, values, visible, enable_gqa=True)
            outputs.append(output.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def mix_rows(self, residual: Tensor, source: Tensor, rows: Tensor, replaces: bool) -> None:
        residual[rows >= 0] = source[rows[rows >= 0]] + (0 if replaces else residual[rows >= 0])

    def matrix(self, values: Tensor, is_residual: bool = False) -> Tensor:
        return values.to(torch.float32, copy=True)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        rows = enumerate(logits[sampling.logit_rows])
        return torch.tensor([_sample(row, sampling, index) for index, row in rows], dtype=torch.int32)

    def score(self, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, k: int) -> Scores:
        rows, columns = logits[logit_rows], token_ids.long().clamp(min=0)[:, None]
        logprobs = rows.log_softmax(-1)
        top = rows.argsort(dim=-1, descending=True, stable=True)[:, :k]
        ranks = 1 + (rows > rows.gather(1, columns)).sum(-1)
        return Scores(logprobs.gather(1, columns)[:, 0], ranks.int(), top.int(), logprobs.gather(1, top))


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _sample(logits: Tensor, sampling: Sampling, index: int) -> int:
    """Draw the token of choice `index` as `Sampling` describes. This overwrites `logits`, the choice's own row."""
    mask_row = int(sampling.mask_rows[index])
    if mask_row >= 0:
        vocabulary = torch.arange(len(logits))
        logits[(sampling.masks[mask_row, vocabulary // 32] >> vocabulary % 32) & 1 == 0] = -torch.inf
    for start, end in sampling.edit_ranges[index].tolist():
        token_ids = sampling.edit_token_ids[start:end]
        bias, repetition, penalty = sampling.edits[start:end].T
        biased = logits[token_ids] + bias
        logits[token_ids] = torch.where(biased > 0, biased / repetition, biased * repetition) - penalty
    if not logits.max().isfinite():
        return -1
    temperature, min_p, top_p = sampling.settings[index].tolist()
    if temperature == 0:
        return int(logits.argmax())

    weights = ((logits - logits.max()).double() / temperature).exp()
    weights[weights < min_p] = 0
    top_k = int(sampling.top_k[index])
    if 0 < top_k < len(weights):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if top_p < 1:
        descending = weights.sort(descending=True).values
        last_kept = int((descending.cumsum(0) < top_p * weights.sum()).sum())
        weights[weights < descending[last_kept]] = 0

    bits = np.arange(len(weights), dtype=np.uint64) * np.uint64(NOISE_STRIDE)
    bits += np.uint64(int(sampling.noise_keys[index]) % 2**64)
    for shift, multiplier in NOISE_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    uniform = torch.from_numpy(((bits >> np.uint64(12)) + 0.5) / 2**52)
    exponential = -(-uniform).log1p()
    return int((weights.log() - exponential.log()).argmax())
