"""The `Ops` interface on the CPU kernels: each operation lays out its result and launches one kernel."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.cpu import attention, matmul, rowwise
from ekiden_engine.backends.cpu.compiler import Kernel
from ekiden_engine.backends.cpu.memory import ActivationPool, WeightArena
from ekiden_engine.backends.cpu.sampling import SampleArguments, ScoreArguments, sample, score
from ekiden_engine.backends.cpu.target import BLOCK_SIZE, INSTRUCTION_SET, LANES, PANEL, TILE_ROWS
from ekiden_engine.backends.cpu.team import SCRATCH_FLOATS, Program, Team, encode_launch
from ekiden_engine.backends.cpu.tiles import PLANES
from ekiden_engine.backends.ops import Batch, Heads, KvCache, Linear, Norm, Ops, Sampling, Scores

_ROW_BLOCK_BYTES = 384 << 10  # Rows of x that a thread keeps in its L2 cache while the weights stream past.
_NO_WINDOW = 1 << 40

_kernel: Callable[..., Kernel] = functools.cache(Kernel)


class CpuOps(Ops):
    """Matrices passed to these operations must come from them, or from `activations`."""

    name = f"cpu-{INSTRUCTION_SET}"

    def __init__(self, num_threads: int) -> None:
        self.activations = ActivationPool()
        self._team = Team(num_threads)
        self._weights = WeightArena()
        self._captured_activations = ActivationPool()
        self._recording: list[bytes] | None = None

    def prepare_linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        padded_bias = None if bias is None else _pad_rows(bias.float(), PANEL)
        return Linear(self._pack(_pad_rows(weight, PANEL)), padded_bias, weight.shape[1], weight.shape[0])

    def prepare_gated_linear(self, gate: Tensor, up: Tensor, biases: tuple[Tensor, Tensor] | None = None) -> Linear:
        bias = None if biases is None else _interleave(*biases).float()
        return Linear(self._pack(_interleave(gate, up)), bias, gate.shape[1], gate.shape[0], gated=True)

    def kv_block_bytes(self, heads: Heads, block_size: int) -> int:
        return heads.num_kv * block_size * (heads.dim + _value_stride(heads)) * 2

    def allocate_kv(self, num_layers: int, heads: Heads, num_blocks: int, block_size: int) -> KvCache:
        assert block_size == BLOCK_SIZE
        assert attention.scratch_floats(heads.num_query // heads.num_kv, _value_stride(heads)) <= SCRATCH_FLOATS
        width = heads.dim + _value_stride(heads)
        return KvCache.on_host(torch.float16, num_layers, heads.num_kv, num_blocks, block_size, width)

    def embed(self, table: Linear, batch: Batch) -> Tensor:
        y = self.activations.take(batch.token_ids.shape[0], table.num_inputs)
        arguments = matmul.EmbedArguments(
            batch.token_ids.data_ptr(), batch.drawn.data_ptr(), *_matrix(y), *_panels(table), table.num_inputs
        )
        self._launch(matmul.embed, y.shape[0], arguments, matmul.WEIGHT_TYPES[table.weight.dtype])
        return y

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        num_rows, num_panels = x.shape[0], layer.weight.shape[1]
        y = self.activations.take(num_rows, layer.num_outputs)
        most_tiles = max(4, _ROW_BLOCK_BYTES // (4 * layer.num_inputs * TILE_ROWS))
        num_blocks = -(-num_rows // (most_tiles * TILE_ROWS))
        rows_per_task = -(-num_rows // (num_blocks * TILE_ROWS)) * TILE_ROWS
        arguments = matmul.MatmulArguments(
            *_matrix(x),
            *_matrix(y),
            *_panels(layer),
            _address(layer.bias),
            layer.gated,
            num_rows,
            layer.num_inputs,
            num_panels,
            rows_per_task,
        )
        num_tasks = -(-num_rows // rows_per_task) * num_panels
        self._launch(matmul.matmul, num_tasks, arguments, matmul.WEIGHT_TYPES[layer.weight.dtype])
        return y

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        num_rows, width = residual.shape
        y = self.activations.take(num_rows, width)
        arguments = rowwise.NormArguments(
            *_matrix(residual), *_matrix(update), *_matrix(y), norm.weight.data_ptr(), width, norm.eps
        )
        self._launch(rowwise.add_rms_norm, num_rows, arguments)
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

    def attention(self, queries: Tensor, kv: Tensor, batch: Batch, heads: Heads, window: int | None) -> Tensor:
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
        )
        self._launch(attention.attention, heads.num_kv * num_tokens, arguments)
        return y

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self.activations.take(rows.shape[0], x.shape[1])
        arguments = rowwise.TakeArguments(*_matrix(x), *_matrix(y), rows.data_ptr(), x.shape[1])
        self._launch(rowwise.take_row, y.shape[0], arguments)
        return y

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        token_ids = torch.empty_like(sampling.logit_rows)
        arguments = SampleArguments(
            *_logits(logits),
            sampling.logit_rows.data_ptr(),
            sampling.settings.data_ptr(),
            sampling.top_k.data_ptr(),
            sampling.noise_keys.data_ptr(),
            sampling.edit_starts.data_ptr(),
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
        eager_activations, self.activations = self.activations, self._captured_activations
        launches: list[bytes] = []
        self._recording = launches
        try:
            result = compute()
        finally:
            self.activations, self._recording = eager_activations, None
        program = Program(b"".join(launches))
        # An alias, which leaves the buffer free for other captures to share.
        floats = (ctypes.c_float * (result.shape[0] * result.stride(0))).from_address(result.data_ptr())
        alias = torch.from_numpy(np.ctypeslib.as_array(floats)).as_strided(result.shape, result.stride())

        def replay() -> Tensor:
            self._team.run(program)
            return alias

        return replay

    def _pack(self, weight: Tensor) -> Tensor:
        if missing := -weight.shape[1] % PLANES:
            weight = functional.pad(weight, (0, missing))
        panels = self._weights.take((PLANES, weight.shape[0] // PANEL, weight.shape[1] // PLANES, PANEL), weight.dtype)
        matmul.pack_panels(weight, panels)
        return panels

    def _launch(self, function: Callable[..., None], num_tasks: int, arguments: Any, weight_type: Any = None) -> None:
        launch = encode_launch(_kernel(function, type(arguments), weight_type), num_tasks, arguments)
        if self._recording is None:
            self._team.run(Program(launch))
        else:
            self._recording.append(launch)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride(0))


def _panels(layer: Linear) -> tuple[int, int, int]:
    weight = layer.weight
    return weight.data_ptr(), weight.stride(0) * weight.element_size(), weight.stride(1) * weight.element_size()


def _logits(logits: Tensor) -> tuple[int, int, int]:
    assert logits.shape[1] + LANES <= SCRATCH_FLOATS
    return *_matrix(logits), logits.shape[1]


def _value_stride(heads: Heads) -> int:
    return heads.dim + -heads.dim % PANEL


def _pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    missing = -tensor.shape[0] % multiple
    return functional.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing)) if missing else tensor.contiguous()


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """LANES rows of gate, then the same rows of up, and so on."""
    groups = [torch.unflatten(_pad_rows(each, LANES), 0, (-1, LANES)) for each in (gate, up)]
    return torch.stack(groups, 1).flatten(0, 2)
