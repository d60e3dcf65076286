"""The `Ops` interface on the Triton kernels: each operation allocates its result and queues its launches."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2
from triton.backends.nvidia.compiler import get_ptxas

from ekiden_engine.activations import Activation
from ekiden_engine.backends.cuda import attention, matmul, rowwise
from ekiden_engine.backends.cuda.experts import combine, group, route
from ekiden_engine.backends.cuda.fallbacks import NO_GRAPHS, NO_PIPELINING, NO_SPLIT_ATTENTION, Fallbacks, tiles_left
from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.launcher import Launcher
from ekiden_engine.backends.cuda.packing import PackedLinear, SplitLinear, pack
from ekiden_engine.backends.cuda.pool import CudaPool
from ekiden_engine.backends.cuda.sampling import apply_edits, choose, copy_masked, score
from ekiden_engine.backends.cuda.tiles import LEAST_ROWS, Tile, choose_expert_tile, choose_tile
from ekiden_engine.backends.ops import (
    EDIT_PASSES,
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
from ekiden_transport.errors import StartupError
from ekiden_transport.kv.pool import Completion

# For each `--dtype` that a GPU takes. `choose_device` refuses the other.
FORCED_DTYPES = {"auto": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
_NO_WINDOW = 1 << 30
_COPY_BLOCK = 1024
_MOST_EXPERTS = 1024
_HEADS_PER_PROGRAM, _MERGED_DIMS, _MERGE_STAGES = 8, 32, 8
_VOCAB_BLOCK, _VOCAB_WARPS = 4096, 16
# For what a rehearsal does not use: the CUDA context, the graphs' own activations, and the links' buffers.
_HEADROOM_BYTES = 3 << 29


class CudaOps(Ops):
    """The operations on one GPU.

    Activations have the type `dtype`. Without one, they are float16 if the first weight that is prepared is, and
    otherwise bfloat16. That weight is the embedding table, which every rank loads. Without `reproducible`, plain dense
    matmuls go to cuBLAS, which is not batch-invariant.
    """

    runs_ahead = True
    logit_rows_at_once = 512
    default_batched_tokens = 4096

    def __init__(
        self,
        gpu: Gpu,
        reproducible: bool = True,
        memory_share: float = 0.9,
        fallbacks: Fallbacks = frozenset(),
        dtype: torch.dtype | None = None,
    ) -> None:
        capability = gpu.limits.capability
        # The assembler has a version of its own, and can be swapped through the environment.
        compiler = f"triton{triton.__version__}-ptxas{get_ptxas(capability).version}"
        self.name = f"cuda-sm{capability}-{compiler}{'' if reproducible else '-cublas'}"
        self.gpu = gpu
        self.device = gpu.device
        self.launch = Launcher()
        self.is_reproducible = reproducible
        self.shows_low_bits = False  # For the self-test: see `common.narrow`.
        self._memory_share = memory_share
        self._dtype = dtype or torch.bfloat16
        self._graph_pool = gpu.cuda.graph_pool_handle()
        self._is_dtype_settled = dtype is not None
        self.use_fallbacks(fallbacks)

    def use_fallbacks(self, fallbacks: Fallbacks) -> None:
        self.fallbacks = fallbacks
        self.tiles = tiles_left(fallbacks)
        self.launch.is_pipelined = NO_PIPELINING not in fallbacks

    def prepare_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        return self._prepare(weight.rearrange(lambda tensor: tensor.to(self.device)), bias, False, activation)

    def prepare_gated_linear(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None, activation: Activation = "silu"
    ) -> Linear:
        weight = join([gate, up], lambda pair: torch.stack([each.to(self.device) for each in pair], -2).flatten(-3, -2))
        bias = None if biases is None else torch.stack(biases, 1).flatten()
        return self._prepare(weight, bias, True, activation)

    def prepare_joined_linear(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Linear:
        """Quantized parts of different forms get a matmul each, since one form for all could take thrice the memory."""
        runs = [list(run) for _, run in itertools.groupby(parts, lambda part: part.is_dense or part.form)]
        if len(runs) == 1:
            return super().prepare_joined_linear(parts, bias)
        widths = [sum(part.num_outputs for part in run) for run in runs]
        biases = [None] * len(runs) if bias is None else torch.split(bias, widths)
        layers = tuple(self.prepare_linear(join(run), own) for run, own in zip(runs, biases, strict=True))
        return SplitLinear(self.gpu.empty(0, dtype=self._dtype), None, parts[0].num_inputs, sum(widths), parts=layers)

    def kv_block_bytes(self, heads: Heads, block_size: int) -> int:
        return heads.num_kv * block_size * 2 * heads.dim * self._dtype.itemsize

    def allocate_kv(self, num_layers: int, heads: Heads, num_blocks: int, block_size: int) -> KvCache:
        if heads.num_query // heads.num_kv > attention.QUERIES.value or heads.dim > 256:
            raise StartupError(
                "the GPU kernels take heads of up to 256 dimensions, and up to 64 for each KV head; use --device cpu"
            )
        plane_block_bytes = self.kv_block_bytes(heads, block_size) // heads.num_kv
        pool = CudaPool(self.gpu, num_layers * heads.num_kv, num_blocks, plane_block_bytes)
        return KvCache(pool.memory.view(self._dtype).view(num_layers, heads.num_kv, num_blocks, block_size, -1), pool)

    def embed(self, table: Linear, batch: Batch, scale: float = 1) -> Tensor:
        weight, width = table.weight, table.num_inputs
        y = self.gpu.empty(batch.token_ids.shape[0], width, dtype=torch.float32)
        if isinstance(table, PackedLinear):
            groups, form, strides = table.groups, table.form, (weight.shape[2], weight.shape[1:].numel())
        else:
            groups, form, strides = None, None, (width, matmul.DEPTH.value)
        rows = batch.token_ids, batch.drawn, weight, groups, table.scales, float(scale)
        self.launch(matmul.embed, _row_grid(y), *rows, y, width, *strides, _COPY_BLOCK, form)
        return y

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer, SplitLinear):
            return torch.cat([self.linear(x, part) for part in layer.parts], 1)
        return self.multiply(x, layer, self._dtype)

    def logits(self, x: Tensor, layer: Linear) -> Tensor:
        return self.multiply(x, layer, torch.float32)

    def mix_experts(self, x: Tensor, experts: Experts) -> Tensor:
        num_experts, num_chosen = experts.router.num_outputs, experts.num_chosen
        num_slots = len(x) * num_chosen
        shares = self.gpu.empty(num_slots, dtype=torch.float32)
        y = torch.empty_like(x)
        choices, slots, slot_tokens, starts = (
            self.gpu.empty(length, dtype=torch.int32) for length in (num_slots, num_slots, num_slots, num_experts + 1)
        )
        sizes = num_experts, num_chosen, next_power_of_2(num_experts), experts.renormalizes
        self.launch(route, (len(x),), self.logits(x, experts.router), shares, choices, *sizes, num_warps=1)
        self.launch(group, (num_experts + 1,), choices, slots, slot_tokens, starts, num_slots, num_chosen, _COPY_BLOCK)
        outputs = self._multiply_by_experts(self.take_rows(x, slot_tokens), experts.gate_up, starts)
        outputs = self._multiply_by_experts(outputs, experts.down, starts)
        self.launch(combine, _row_grid(y), outputs, shares, slots, y, y.shape[1], num_chosen, _COPY_BLOCK)
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        y = self.gpu.empty(*residual.shape, dtype=self._dtype)
        width = residual.shape[1]
        block = next_power_of_2(width)
        arguments = residual, update, norm.weight, norm.bias, y, norm.eps, norm.replaces_residual, width, block
        self.launch(rowwise.add_norm, (y.shape[0],), *arguments, num_warps=min(16, max(1, block // 512)))
        return y

    def rotate_and_cache(
        self, qkv: Tensor, kv: Tensor, batch: Batch, heads: Heads, rope: Tensor, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        queries = self.gpu.empty(qkv.shape[0], heads.num_query * heads.dim, dtype=self._dtype)
        self.launch(
            rowwise.rotate_and_cache,
            (qkv.shape[0], cdiv(heads.num_query + 2 * heads.num_kv, 2 * _HEADS_PER_PROGRAM)),
            *(qkv, queries, kv, kv.stride(0), rope),
            *((norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)),
            *(batch.positions, batch.token_rows, batch.table_starts, batch.block_ids),
            *(heads.num_query, heads.num_kv, heads.dim, 2 * _HEADS_PER_PROGRAM, next_power_of_2(heads.dim // 2)),
            largest=torch.finfo(self._dtype).max,
        )
        return queries

    def attention(
        self, queries: Tensor, kv: Tensor, batch: Batch, heads: Heads, window: int | None, causal: bool = True
    ) -> Tensor:
        y = torch.empty_like(queries)
        window = min(window or _NO_WINDOW, _NO_WINDOW)
        num_rows = batch.table_starts.shape[0]
        group = heads.num_query // heads.num_kv
        max_segments = cdiv(batch.max_len, attention.SEGMENT.value)
        block_dim = max(16, next_power_of_2(heads.dim))
        block_values = min(block_dim, 128)  # Two sets of wider sums would not fit the registers.
        num_lanes = heads.num_kv * block_dim // block_values
        num_split = 0 if NO_SPLIT_ATTENTION in self.fallbacks else batch.num_decodes
        in_halves = block_values > attention.QUERIES.value and not self.gpu.limits.has_async_mma
        low_bits = int(self.shows_low_bits)

        def attend(grid: tuple[int, ...], parts: Tensor | None, stats: Tensor | None) -> None:
            self.launch(
                attention.attention,
                grid,
                *(queries, kv, kv.stride(0), y, parts, stats),
                *(batch.positions, batch.row_starts, batch.table_starts, batch.block_ids, num_split, num_rows),
                *(window, heads.dim**-0.5 * math.log2(math.e), low_bits),
                *(heads.num_query, group, heads.dim, block_dim, block_values, causal, in_halves),
                tile=64 if block_dim <= 64 else 32,  # Any more, and a prefill's two sets of sums spill.
                num_stages=5 if block_dim <= 128 else 3,  # A block's id is loaded first, so a tile takes two.
            )

        if num_split:  # The decodes: each is split over programs by segment, and then merged.
            most_parts = min(num_split * max_segments, self.max_decode_blocks * kv.shape[2] // attention.SEGMENT.value)
            parts, stats = (
                self.gpu.empty(most_parts + num_split, heads.num_query, width, dtype=torch.float32)
                for width in (heads.dim, 2)
            )
            # At least four, so that one long sequence among short ones is still shared out.
            splits = min(max_segments, max(4, cdiv(4 * self.gpu.limits.num_sms, num_split * num_lanes)))
            attend((num_split, num_lanes, splits), parts, stats)
            grid = num_split, cdiv(heads.num_query, _HEADS_PER_PROGRAM), cdiv(heads.dim, _MERGED_DIMS)
            stages = _MERGE_STAGES if self.launch.is_pipelined else 1  # A loop with no matmul ignores `num_stages`.
            settings = window, low_bits, heads.num_query, heads.dim, _HEADS_PER_PROGRAM, _MERGED_DIMS, stages
            self.launch(attention.merge_segments, grid, parts, stats, y, batch.positions, batch.table_starts, *settings)
        if num_split < num_rows:  # The other rows, in one pass.
            run_len = attention.QUERIES.value // group
            # Runs are numbered as in `common.find_run`.
            first_run, end_run = num_split // run_len + num_split, y.shape[0] // run_len + num_rows
            attend((end_run - first_run, num_lanes, 1), None, None)
        return y

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        y = self.gpu.empty(rows.shape[0], x.shape[1], dtype=x.dtype)
        self.mix_rows(y, x, rows, replaces=True)
        return y

    def mix_rows(self, residual: Tensor, source: Tensor, rows: Tensor, replaces: bool) -> None:
        self.launch(
            rowwise.mix_rows, _row_grid(residual), source, rows, residual, source.shape[1], _COPY_BLOCK, replaces
        )

    def matrix(self, values: Tensor, is_residual: bool = False) -> Tensor:
        return self.gpu.upload(values.to(torch.float32 if is_residual else self._dtype))

    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        vocab_size = logits.shape[1]
        token_ids = torch.empty_like(sampling.logit_rows)
        edited = self.gpu.empty(token_ids.shape[0], vocab_size, dtype=torch.float32)
        grid = tuple(token_ids.shape)
        arguments = logits, sampling.logit_rows, sampling.mask_rows, sampling.masks, edited, vocab_size, _COPY_BLOCK
        self.launch(copy_masked, _row_grid(edited), *arguments)
        if sampling.edits.shape[0]:
            edits = sampling.edit_ranges, sampling.edit_token_ids, sampling.edits
            for edit_pass in range(EDIT_PASSES):  # A launch for each, since two passes may edit the same token.
                self.launch(apply_edits, grid, edited, *edits, edit_pass, vocab_size, _COPY_BLOCK)
        arguments = (
            edited,
            sampling.settings,
            sampling.top_k,
            sampling.noise_keys,
            token_ids,
            vocab_size,
            _vocab_block(vocab_size),
        )
        self.launch(choose, grid, *arguments, num_warps=_VOCAB_WARPS)
        return token_ids

    def score(self, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, k: int) -> Scores:
        count, vocab_size = token_ids.shape[0], logits.shape[1]
        outputs = (
            logits.new_empty(count),
            token_ids.new_empty(count),
            token_ids.new_empty(count, k),
            logits.new_empty(count, k),
        )
        arguments = logits, logit_rows, token_ids, *outputs, vocab_size, k, _vocab_block(vocab_size)
        self.launch(score, (count,), *arguments, num_warps=_VOCAB_WARPS)
        return Scores(*outputs)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if NO_GRAPHS in self.fallbacks or self.launch.is_dry:
            return compute
        return self.gpu.capture(compute, self._graph_pool)

    def decode_sizes(self, max_rows: int) -> list[int]:
        if NO_GRAPHS in self.fallbacks:
            return []
        return [size for size in (1, 2, 4, 8, 16, 32, 48, *range(64, max_rows, 32)) if size < max_rows] + [max_rows]

    def upload(self, values: Tensor, target: Tensor | None = None) -> Tensor:
        return self.gpu.upload(values, target)

    def download(self, tensors: list[Tensor]) -> tuple[list[Tensor], Completion]:
        return self.gpu.download(tensors)

    def kv_budget_bytes(self, rehearse: Callable[[], object]) -> int:
        return max(0, self.gpu.spare_bytes(self._memory_share, rehearse) - _HEADROOM_BYTES)

    def check_device(self) -> None:
        self.gpu.synchronize()

    def _prepare(self, weight: Weight, bias: Tensor | None, gated: bool, activation: Activation) -> Linear:
        """Pack a weight for the Triton matmul, or leave it as a plain matrix, which `multiply` gives to cuBLAS.

        cuBLAS is not used for quantized weights, for experts, or for an activation that has no gate.
        """
        if not self._is_dtype_settled and weight.codes.dtype == torch.float16:
            self._dtype = torch.float16
        self._is_dtype_settled = True
        suits_cublas = weight.is_dense and weight.codes.dim() == 2 and (gated or activation == "none")
        if self.is_reproducible or not suits_cublas:
            return pack(weight, bias, gated, activation, self._dtype)
        bias = None if bias is None else bias.to(self.device, self._dtype, copy=True)
        num_outputs = weight.num_outputs // 2 if gated else weight.num_outputs
        return Linear(weight.codes.to(self._dtype), bias, weight.num_inputs, num_outputs, gated, activation)

    def tile(self, num_rows: int, layer: PackedLinear) -> Tile:
        """The tile for a matmul of `num_rows` rows with this layer."""
        num_rows += -num_rows % LEAST_ROWS
        return choose_tile(num_rows, layer.num_columns, self.gpu.limits, self.tiles, layer.loads)

    def expert_tile(self, layer: Linear) -> Tile:
        assert isinstance(layer, PackedLinear)
        return choose_expert_tile(self.gpu.limits, self.tiles, layer.loads)

    def most_rows(self, layer: Linear, dtype: torch.dtype, max_tokens: int) -> int:
        """The most rows that one matmul with this layer can have, given the type of its result.

        Logits are computed in parts. They are float32, but so are a router's, so the layer's width tells the two apart.
        """
        is_head = dtype == torch.float32 and layer.num_outputs > _MOST_EXPERTS
        return min(max_tokens, self.logit_rows_at_once) if is_head else max_tokens

    def multiply(self, x: Tensor, layer: Linear, dtype: torch.dtype, tile: Tile | None = None) -> Tensor:
        """`linear`, with a result of type `dtype`. `tile` overrides the choice of tile, for checks and tuning."""
        if not isinstance(layer, PackedLinear):
            y = functional.linear(x, layer.weight, layer.bias)
            if layer.gated:
                pairs = y
                y = self.gpu.empty(x.shape[0], layer.num_outputs, dtype=dtype)
                self.launch(matmul.gate, _row_grid(y), pairs, y, layer.num_outputs, _COPY_BLOCK, layer.activation)
            return y.to(dtype)
        tile = tile or self.tile(x.shape[0], layer)
        grid = (cdiv(x.shape[0], tile.rows) * (layer.num_columns // tile.columns),)
        return self._launch_matmul(grid, x, layer, dtype, tile, None)

    def _multiply_by_experts(self, x: Tensor, layer: Linear, starts: Tensor) -> Tensor:
        assert isinstance(layer, PackedLinear)
        tile = self.expert_tile(layer)
        grid = x.shape[0] // tile.rows + layer.num_experts, layer.num_columns // tile.columns
        return self._launch_matmul(grid, x, layer, self._dtype, tile, starts)

    def _launch_matmul(
        self,
        grid: tuple[int, ...],
        x: Tensor,
        layer: PackedLinear,
        dtype: torch.dtype,
        tile: Tile,
        starts: Tensor | None,
    ) -> Tensor:
        y = self.gpu.empty(x.shape[0], layer.num_outputs, dtype=dtype)
        self.launch(
            matmul.matmul,
            grid,
            *(x, layer.weight, layer.groups, layer.scales, layer.bias, y, starts),
            *(x.shape[0], layer.num_inputs, layer.num_outputs, layer.num_columns),
            int(self.shows_low_bits),
            *(layer.num_experts, tile.rows, tile.columns, layer.gated, layer.activation, layer.form),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        return y


def _row_grid(matrix: Tensor) -> tuple[int, int]:
    """A grid with one program for each `_COPY_BLOCK` columns of each row."""
    return matrix.shape[0], cdiv(matrix.shape[1], _COPY_BLOCK)


def _vocab_block(vocab_size: int) -> int:
    return min(_VOCAB_BLOCK, next_power_of_2(vocab_size))
