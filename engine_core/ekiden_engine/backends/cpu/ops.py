"""The `Ops` interface on the CPU kernels: each operation lays out its result and launches one kernel."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.activations import Activation
from ekiden_engine.backends.cpu import activations, attention, matmul, rowwise
from ekiden_engine.backends.cpu.compiler import Kernel
from ekiden_engine.backends.cpu.experts import CombineArguments, RoutingArguments, combine, group, route
from ekiden_engine.backends.cpu.memory import ActivationPool, WeightArena
from ekiden_engine.backends.cpu.sampling import SampleArguments, ScoreArguments, sample, score
from ekiden_engine.backends.cpu.target import INSTRUCTION_SET, LANES, PANEL, TILE_ROWS
from ekiden_engine.backends.cpu.team import SCRATCH_FLOATS, Team, encode_launch
from ekiden_engine.backends.cpu.tiles import PLANES, TWIN_ROWS
from ekiden_engine.backends.ops import (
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
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import Weight, join

_ROW_BLOCK_BYTES = 384 << 10  # Rows of x that a thread keeps in its L2 cache while the weights stream past.
_NO_WINDOW = 1 << 40

_kernel: Callable[..., Kernel] = functools.cache(Kernel)


class CpuOps(Ops):
    """The operations on the CPU, run by a team of `num_threads` threads.

    Matrices passed to these operations must come from them, or from `activations`, since kernels use the padding at the
    end of each row.
    """

    name = f"cpu-{INSTRUCTION_SET}"

    def __init__(self, num_threads: int) -> None:
        self.activations = ActivationPool()
        self._team = Team(num_threads)
        self._weights = WeightArena()
        self._captured_activations = ActivationPool()
        self._recording: list[bytes] | None = None

    def prepare_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        padded_bias = None if bias is None else _pad_rows(bias.float()[:, None], PANEL)
        layer = self._pack(weight.rearrange(lambda tensor: _pad_rows(tensor, PANEL)), padded_bias)
        return replace(layer, num_outputs=weight.num_outputs, activation=activation)

    def prepare_gated_linear(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None, activation: Activation = "silu"
    ) -> Linear:
        bias = None if biases is None else _interleave(biases[0][:, None], biases[1][:, None]).float()
        layer = self._pack(join([gate, up], lambda pair: _interleave(*pair)), bias)
        return replace(layer, num_outputs=gate.num_outputs, gated=True, activation=activation)

    def kv_block_bytes(self, heads: Heads, block_size: int) -> int:
        return heads.num_kv * block_size * (heads.dim + _value_stride(heads)) * 2

    def allocate_kv(self, num_layers: int, heads: Heads, num_blocks: int, block_size: int) -> KvCache:
        assert block_size == BLOCK_SIZE
        assert attention.scratch_floats(heads.num_query // heads.num_kv, _value_stride(heads)) <= SCRATCH_FLOATS
        width = heads.dim + _value_stride(heads)
        return KvCache.on_host(torch.float16, num_layers, heads.num_kv, num_blocks, block_size, width)

    def embed(self, table: Linear, batch: Batch, scale: float = 1) -> Tensor:
        y = self.activations.take(batch.token_ids.shape[0], table.num_inputs)
        token_ids = batch.token_ids.data_ptr(), batch.drawn.data_ptr()
        arguments = matmul.EmbedArguments(
            *token_ids, *_matrix(y), *_panels(table), table.num_inputs, _address(table.scales), scale
        )
        self._launch(matmul.embed, y.shape[0], arguments, matmul.WEIGHT_TYPES[table.weight.dtype])
        return y

    def linear(self, x: Tensor, layer: Linear, expert_starts: Tensor | None = None) -> Tensor:
        """With `expert_starts`, the rows are sorted by expert, and each is multiplied by its own expert's matrix."""
        num_rows = x.shape[0]
        num_panels = layer.weight.shape[1] // layer.num_experts
        y = self.activations.take(num_rows, layer.num_outputs)
        most_tiles = max(4, _ROW_BLOCK_BYTES // (4 * layer.num_inputs * TILE_ROWS))
        num_blocks = ceil_div(num_rows, most_tiles * TILE_ROWS)
        rows_per_task = ceil_div(num_rows, num_blocks * TILE_ROWS) * TILE_ROWS
        arguments = matmul.MatmulArguments(
            *_matrix(x),
            *_matrix(y),
            *_panels(layer),
            _address(layer.scales),
            _address(layer.bias),
            activations.CODES[layer.activation],
            layer.gated,
            num_rows,
            layer.num_inputs,
            num_panels,
            rows_per_task,
            _address(expert_starts),
        )
        num_blocks = ceil_div(num_rows, rows_per_task) if expert_starts is None else layer.num_experts
        kernel, num_tasks = matmul.matmul, num_blocks * num_panels
        if num_rows <= TWIN_ROWS and expert_starts is None:
            kernel, num_tasks = matmul.matmul_few_rows, ceil_div(num_panels, 2)
        self._launch(kernel, num_tasks, arguments, matmul.WEIGHT_TYPES[layer.weight.dtype])
        return y

    def mix_experts(self, x: Tensor, experts: Experts) -> Tensor:
        num_tokens, width = x.shape
        num_experts = experts.router.num_outputs
        num_slots = num_tokens * experts.num_chosen
        logits = self.linear(x, experts.router)
        tables = self.activations.take(5, max(num_slots, num_experts + 1))  # The kernels give each row its type.
        shares, _, slots, slot_tokens, starts = tables
        sizes = num_tokens, num_experts, experts.num_chosen, experts.renormalizes
        routing = RoutingArguments(*_matrix(logits), *sizes, *(row.data_ptr() for row in tables))
        self._launch(route, num_tokens, routing)
        self._launch(group, 1, routing)
        outputs = self.take_rows(x, slot_tokens[:num_slots])
        outputs = self.linear(self.linear(outputs, experts.gate_up, starts), experts.down, starts)
        y = self.activations.take(num_tokens, width)
        chosen = experts.num_chosen, shares.data_ptr(), slots.data_ptr()
        self._launch(combine, num_tokens, CombineArguments(*_matrix(outputs), *_matrix(y), width, *chosen))
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        num_rows, width = residual.shape
        y = self.activations.take(num_rows, width)
        settings = norm.weight.data_ptr(), _address(norm.bias), width, norm.eps, norm.replaces_residual
        arguments = rowwise.NormArguments(*_matrix(residual), *_matrix(update), *_matrix(y), *settings)
        self._launch(rowwise.add_norm, num_rows, arguments)
        return y

    def rotate_and_cache(
        self, qkv: Tensor, kv: Tensor, batch: Batch, heads: Heads, rope: Tensor, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        arguments = rowwise.RotaryArguments(
            *_matrix(qkv),
            *_matrix(kv),
            _value_stride(heads),
            batch.positions.data_ptr(),
            batch.token_rows.data_ptr(),
            batch.table_starts.data_ptr(),
            batch.block_ids.data_ptr(),
            rope.data_ptr(),
            heads.num_query,
            heads.num_kv,
            heads.dim,
            query_norm=norms[0].weight.data_ptr() if norms else 0,
            key_norm=norms[1].weight.data_ptr() if norms else 0,
            eps=norms[0].eps if norms else 0,
        )
        self._launch(rowwise.rotate_and_cache, qkv.shape[0], arguments)
        return qkv[:, : heads.num_query * heads.dim]

    def attention(
        self, queries: Tensor, kv: Tensor, batch: Batch, heads: Heads, window: int | None, causal: bool = True
    ) -> Tensor:
        num_tokens, width = queries.shape
        y = self.activations.take(num_tokens, width)
        arguments = attention.AttentionArguments(
            *_matrix(queries),
            *_matrix(y),
            *_matrix(kv),
            _value_stride(heads),
            batch.positions.data_ptr(),
            batch.token_rows.data_ptr(),
            batch.row_starts.data_ptr(),
            batch.table_starts.data_ptr(),
            batch.block_ids.data_ptr(),
            num_tokens,
            group=heads.num_query // heads.num_kv,
            dim=heads.dim,
            window=window or _NO_WINDOW,
            scale=heads.dim**-0.5,
            causal=causal,
        )
        self._launch(attention.attention, heads.num_kv * num_tokens, arguments)
        return y

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self.activations.take(rows.shape[0], x.shape[1])
        self.mix_rows(y, x, rows, replaces=True)
        return y

    def mix_rows(self, residual: Tensor, source: Tensor, rows: Tensor, replaces: bool) -> None:
        matrices = *_matrix(source), *_matrix(residual)
        arguments = rowwise.TakeArguments(*matrices, rows.data_ptr(), source.shape[1], not replaces)
        self._launch(rowwise.take_row, residual.shape[0], arguments)

    def matrix(self, values: Tensor, is_residual: bool = False) -> Tensor:
        return self.activations.take(*values.shape).copy_(values)

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        token_ids = torch.empty_like(sampling.logit_rows)
        arguments = SampleArguments(
            *_logits(logits),
            sampling.logit_rows.data_ptr(),
            sampling.settings.data_ptr(),
            sampling.top_k.data_ptr(),
            sampling.noise_keys.data_ptr(),
            sampling.edit_ranges.data_ptr(),
            sampling.edit_token_ids.data_ptr(),
            sampling.edits.data_ptr(),
            sampling.mask_rows.data_ptr(),
            *_matrix(sampling.masks),
            token_ids.data_ptr(),
        )
        self._launch(sample, token_ids.shape[0], arguments)
        return token_ids

    def score(self, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, k: int) -> Scores:
        count = token_ids.shape[0]
        scores = Scores(
            torch.empty(count), torch.empty_like(token_ids), token_ids.new_empty(count, k), torch.empty(count, k)
        )
        arguments = ScoreArguments(
            *_logits(logits),
            logit_rows.data_ptr(),
            token_ids.data_ptr(),
            k,
            scores.logprobs.data_ptr(),
            scores.ranks.data_ptr(),
            scores.top_token_ids.data_ptr(),
            scores.top_logprobs.data_ptr(),
        )
        self._launch(score, count, arguments)
        return scores

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the launches of `compute`, so that the team can run them all again without returning to Python."""
        eager_activations = self.activations
        self.activations = self._captured_activations
        launches: list[bytes] = []
        self._recording = launches
        try:
            result = compute()
        finally:
            self.activations = eager_activations
            self._recording = None
        program = b"".join(launches)
        # An alias, which leaves the buffer free for other captures to share.
        floats = (ctypes.c_float * (result.shape[0] * result.stride(0))).from_address(result.data_ptr())
        alias = torch.from_numpy(np.ctypeslib.as_array(floats)).as_strided(result.shape, result.stride())

        def replay() -> Tensor:
            self._team.run(program)
            return alias

        return replay

    def _pack(self, padded: Weight, bias: Tensor | None) -> Linear:
        """Pack a weight into panels. The caller sets `num_outputs`."""
        weight = padded.codes if padded.is_dense or padded.is_int8_by_row else padded.expand()
        num_experts, num_inputs = weight.shape[:-2].numel(), weight.shape[-1]
        weight = weight.flatten(0, -2)
        scales = padded.scales[0].values.to(torch.float32, copy=True).flatten() if padded.is_int8_by_row else None
        if missing := -num_inputs % PLANES:
            weight = functional.pad(weight, (0, missing))
        panels = self._weights.take((PLANES, weight.shape[0] // PANEL, weight.shape[1] // PLANES, PANEL), weight.dtype)
        matmul.pack_panels(weight, panels)
        return Linear(panels, bias, num_inputs, 0, scales=scales, num_experts=num_experts)

    def _launch(self, function: Callable[..., None], num_tasks: int, arguments: Any, weight_type: Any = None) -> None:
        """Run a kernel, compiling it on first use. During a capture, only record the launch."""
        launch = encode_launch(_kernel(function, type(arguments), weight_type), num_tasks, arguments)
        if self._recording is None:
            self._team.run(launch)
        else:
            self._recording.append(launch)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: Tensor | None) -> tuple[int, int]:
    """A matrix as kernel arguments: its address and row stride."""
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


def _panels(layer: Linear) -> tuple[int, int, int]:
    """Packed weights as kernel arguments: their address, the bytes of a plane, and the bytes of a panel in it."""
    weight = layer.weight
    return weight.data_ptr(), weight.stride(0) * weight.element_size(), weight.stride(1) * weight.element_size()


def _logits(logits: Tensor) -> tuple[int, int, int]:
    """Logits as kernel arguments: their address, row stride and vocabulary size."""
    assert logits.shape[1] + LANES <= SCRATCH_FLOATS
    return *_matrix(logits), logits.shape[1]


def _value_stride(heads: Heads) -> int:
    """The width of a value in the cache: the head's dimension, rounded up to whole panels."""
    return heads.dim + -heads.dim % PANEL


def _pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[-2] % multiple
    return functional.pad(tensor, (0, 0, 0, missing)) if missing else tensor.contiguous()


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Merge two matrices into one: LANES rows of gate, then the same rows of up, and so on."""
    groups = [torch.unflatten(_pad_rows(each, LANES), -2, (-1, LANES)) for each in (gate, up)]
    return torch.stack(groups, -3).flatten(-4, -2)
