"""The kernels that read weights: the matmul with its bias and gate, and the embedding lookup.

An output adds its products in tiles of DEPTH inputs, in order, in one accumulator. There is no split over the inputs,
and a tile is never under 64 rows, so decode and prefill use one family of matrix instructions. Its width varies with
the tile, and the self-test confirms that this changes no bit.

Quantized codes are expanded a tile at a time, and rounded once to the activations' type. The sums are then those of a
dense matrix of these values. A scale for a whole row multiplies its float32 sum instead, so it adds no rounding.
"""

import triton
import triton.language as tl

from ekiden_engine.activations import CLAMPED_SILU_SLOPE
from ekiden_engine.backends.cuda import tiles
from ekiden_engine.backends.cuda.common import dot, find_run, narrow
from ekiden_engine.backends.cuda.expansion import expand

DEPTH = tl.constexpr(tiles.DEPTH)
_CLAMPED_SILU_SLOPE = tl.constexpr(CLAMPED_SILU_SLOPE)
_GROUP_ROWS = tl.constexpr(8)  # Programs that run together share this many tiles of rows, which stay in L2.


@triton.jit
def _activate(x: tl.tensor, activation: tl.constexpr, limit: tl.tensor) -> tl.tensor:
    if activation == "silu":
        x = x * tl.sigmoid(x)
    elif activation == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == "sigmoid":
        x = tl.sigmoid(x)
    elif activation == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif activation == "soft_cap":
        x = limit * (2 * tl.sigmoid(x * (2 / limit)) - 1)
    else:
        tl.static_assert(activation == "none")
    return x


@triton.jit
def _gated(pairs: tl.tensor, activation: tl.constexpr, limit: tl.tensor) -> tl.tensor:
    gate, up = tl.split(pairs)
    if activation == "clamped_silu":
        gate, up = tl.minimum(gate, limit), tl.maximum(tl.minimum(up, limit), -limit)
        results = gate * tl.sigmoid(gate * _CLAMPED_SILU_SLOPE) * (up + 1)
    else:
        results = _activate(gate, activation, limit) * up
    return results


@triton.jit(do_not_specialize=["num_rows", "low_bits"])
def matmul(
    x: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    expert_starts: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    num_columns: tl.tensor,
    limit: tl.tensor,
    low_bits: tl.tensor,
    num_experts: tl.constexpr,
    by_head: tl.constexpr,
    rows_per_tile: tl.constexpr,
    columns_per_tile: tl.constexpr,
    gated: tl.constexpr,
    activation: tl.constexpr,
    form: tl.constexpr,
) -> None:
    """Multiply one tile of rows by one tile of columns, and apply the scales, bias and activation.

    The weights are a `PackedLinear`'s. In a gated layer, the columns alternate between a gate and its up-projection.

    With `expert_starts`, the rows are sorted by expert, and each expert has `num_columns` columns of its own.
    With `by_head`, each expert is a head, and has its own part of every row of `x` and `y`.
    """
    num_heads: tl.constexpr = num_experts if by_head else 1
    if expert_starts is not None:
        experts = tl.zeros((), tl.int32), tl.full((), num_experts, tl.int32)
        expert, first_row, height = find_run(expert_starts, experts[0], experts[1], rows_per_tile)
        if height <= 0:
            return
        num_rows, column_tile, first_stored = first_row + height, tl.program_id(1), expert * num_columns
    elif by_head:
        first_row, column_tile, head = tl.program_id(0) * rows_per_tile, tl.program_id(1), tl.program_id(2)
        x, y, first_stored = x + head * num_inputs, y + head * num_outputs, head * num_columns
    else:
        per_group = _GROUP_ROWS * (num_columns // columns_per_tile)
        first = tl.program_id(0) // per_group * _GROUP_ROWS
        height = tl.minimum(tl.cdiv(num_rows, rows_per_tile) - first, _GROUP_ROWS)
        within = tl.program_id(0) % per_group
        first_row, column_tile, first_stored = (first + within % height) * rows_per_tile, within // height, 0
    rows = first_row + tl.arange(0, rows_per_tile)
    columns = column_tile * columns_per_tile + tl.arange(0, columns_per_tile)
    depth = tl.arange(0, DEPTH)
    is_row = rows[:, None] < num_rows

    xs = x + rows[:, None].to(tl.int64) * (num_heads * num_inputs) + depth[None, :]
    stored, num_stored = first_stored + columns, num_experts * num_columns
    width: tl.constexpr = DEPTH if form is None else form.bytes_per_tile
    if form is None:
        ws = weights + stored[None, :] * width + depth[:, None]
    else:
        ws = weights + stored[:, None] * width + tl.arange(0, width)[None, :]
    sums = tl.zeros((rows_per_tile, columns_per_tile), tl.float32)
    for start in range(0, num_inputs, DEPTH):
        values, factors = tl.load(xs, mask=is_row & (depth[None, :] < num_inputs - start), other=0.0), tl.load(ws)
        if form is not None:
            factors = tl.trans(expand(factors, groups, stored, start, num_inputs, num_stored, form).to(values.dtype))
        sums = dot(values, factors, sums)
        xs += DEPTH
        ws += num_stored * width

    if scales is not None:
        sums *= tl.load(scales + stored)[None, :]
    if bias is not None:
        sums += tl.load(bias + stored)[None, :]
    if gated:
        results = _gated(tl.reshape(sums, (rows_per_tile, columns_per_tile // 2, 2)), activation, limit)
        outputs = column_tile * (columns_per_tile // 2) + tl.arange(0, columns_per_tile // 2)
    else:
        results, outputs = _activate(sums, activation, limit), columns
    ys = y + rows[:, None].to(tl.int64) * (num_heads * num_outputs) + outputs[None, :]
    tl.store(ys, narrow(results, y.dtype.element_ty, low_bits), mask=is_row & (outputs[None, :] < num_outputs))


@triton.jit
def activate(
    x: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    block: tl.constexpr,
    gated: tl.constexpr,
    activation: tl.constexpr,
) -> None:
    """Apply a layer's activation or gate, after cuBLAS has done its matmul. Gate and up columns alternate."""
    row, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    each: tl.constexpr = 2 if gated else 1
    inputs = tl.program_id(1) * each * block + tl.arange(0, each * block)
    sums = tl.load(x + row * each * width + inputs, mask=inputs < each * width, other=0.0).to(tl.float32)
    values = _gated(tl.reshape(sums, (block, 2)), activation, limit) if gated else _activate(sums, activation, limit)
    tl.store(y + row * width + outputs, values.to(y.dtype.element_ty), mask=outputs < width)


@triton.jit
def embed(
    token_ids: tl.tensor,
    drawn: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    tile_stride: tl.tensor,
    block: tl.constexpr,
    form: tl.constexpr,
) -> None:
    """Copy each token's embedding out of the weights, and scale it. `token_ids` and `drawn` are those of `Batch`.

    Quantized values are not rounded to 16 bits here.
    """
    token = tl.program_id(0).to(tl.int64)
    given = tl.load(token_ids + token)
    token_id = tl.maximum(given, tl.maximum(tl.load(drawn - 1 - given, mask=given < 0, other=0), 0)).to(tl.int64)
    starts = tl.program_id(1) * block + tl.arange(0, block // DEPTH)[:, None] * DEPTH
    index = starts + tl.arange(0, DEPTH)[None, :]
    starts = tl.where(starts < width, starts, 0)  # Tiles past the end read the first one, and store nothing.
    firsts = weights + token_id * row_stride + (starts // DEPTH).to(tl.int64) * tile_stride
    if form is None:
        values = tl.load(firsts + index % DEPTH, mask=index < width).to(tl.float32)
    else:
        codes = tl.load(firsts + tl.arange(0, form.bytes_per_tile)[None, :])
        columns = tl.broadcast_to(token_id, (block // DEPTH,))
        values = expand(codes, groups, columns, starts, width, tile_stride // row_stride, form)
    if scales is not None:
        scale *= tl.load(scales + token_id)
    tl.store(y + token * width + index, values * scale, mask=index < width)
