"""The kernels that read weights: the matmul with its bias and gate, and the embedding lookup.

An output adds its products in order, in one accumulator. There is no split over the inputs, and one side of a tile is
never under 64, so decode and prefill use one family of matrix instructions. Their width varies with the tile, and so
does which operand the weights are. The self-test and tuning confirm that this changes no bit.

Quantized codes are expanded a tile at a time, and rounded once to the activations' type. The sums are then those of a
dense matrix of these values. A scale for a whole row multiplies its float32 sum instead, so it adds no rounding.
"""

import triton
import triton.language as tl

from ekiden_engine.activations import CLAMPED_SILU_SLOPE
from ekiden_engine.backends.cuda import tiles
from ekiden_engine.backends.cuda.adapters import add_delta
from ekiden_engine.backends.cuda.common import dot, narrow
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


@triton.jit
def _find_expert_rows(
    expert_starts: tl.tensor, row_tile: tl.tensor, num_experts: tl.constexpr, rows_per_tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This tile's expert, its first row, and the end of the expert's rows. Past the last tile, all are 0."""
    experts = tl.arange(0, triton.next_power_of_2(num_experts))
    starts = tl.load(expert_starts + experts, experts < num_experts, 0)
    ends = tl.load(expert_starts + experts + 1, experts < num_experts, 0)
    num_tiles = tl.cdiv(ends - starts, rows_per_tile)
    within = row_tile - (tl.cumsum(num_tiles, 0) - num_tiles)
    is_own = (within >= 0) & (within < num_tiles)
    first_row = tl.sum(tl.where(is_own, starts + within * rows_per_tile, 0))
    return tl.sum(tl.where(is_own, experts, 0)), first_row, tl.sum(tl.where(is_own, ends, 0))


@triton.jit(do_not_specialize=["num_rows", "low_bits"])
def matmul(
    x: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    expert_starts: tl.tensor,
    sources: tl.tensor,
    shrunk: tl.tensor,
    adapter_b: tl.tensor,
    slots: tl.tensor,
    rank: tl.tensor,
    slot_stride: tl.tensor,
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
    inputs_per_tile: tl.constexpr,
    is_swapped: tl.constexpr,
    gated: tl.constexpr,
    activation: tl.constexpr,
    form: tl.constexpr,
) -> None:
    """Multiply one tile of rows by one tile of columns, and apply the scales, bias, adapters and activation.

    The weights are a `PackedLinear`'s. In a gated layer, the columns alternate between a gate and its up-projection.

    With `expert_starts`, the rows of `y` are sorted by expert, and each expert has `num_columns` columns of its own.
    Row r of `y` is then made from row `sources[r]` of `x`.
    With `by_head`, each expert is a head, and has its own part of every row of `x` and `y`.
    `shrunk`, `adapter_b` and `slots` are a `Delta`'s, or None.
    """
    num_heads: tl.constexpr = num_experts if by_head else 1
    width: tl.constexpr = DEPTH if form is None else form.bytes_per_tile
    num_stored = num_experts * num_columns
    num_column_tiles = tl.cdiv(num_outputs * (2 if gated else 1), columns_per_tile)
    if expert_starts is not None:
        row_tile, column_tile = tl.program_id(0) // num_column_tiles, tl.program_id(0) % num_column_tiles
        expert, first_row, num_rows = _find_expert_rows(expert_starts, row_tile, num_experts, rows_per_tile)
        if num_rows == 0:
            return
        first_stored = expert * num_columns + column_tile * columns_per_tile
    else:
        per_group = _GROUP_ROWS * num_column_tiles
        first = tl.program_id(0) // per_group * _GROUP_ROWS
        height = tl.minimum(tl.cdiv(num_rows, rows_per_tile) - first, _GROUP_ROWS)
        within, head = tl.program_id(0) % per_group, tl.program_id(1) if by_head else 0
        first_row, column_tile = (first + within % height) * rows_per_tile, within // height
        x, y = x + head * num_inputs, y + head * num_outputs
        first_stored = head * num_columns + column_tile * columns_per_tile
    rows = first_row + tl.arange(0, rows_per_tile)
    columns = column_tile * columns_per_tile + tl.arange(0, columns_per_tile)
    stored = first_stored + tl.arange(0, columns_per_tile)
    is_row = rows[:, None] < num_rows

    source_rows = rows if sources is None else tl.load(sources + rows, rows < num_rows, 0)
    at_once: tl.constexpr = inputs_per_tile if form is None else DEPTH
    depth = tl.arange(0, at_once)[None, :]
    xs = x + source_rows[:, None].to(tl.int64) * (num_heads * num_inputs) + depth
    if form is None:
        ws = weights + stored[:, None] * width + (depth // DEPTH * (num_stored * width) + depth % DEPTH)
    else:
        ws = weights + stored[:, None] * width + tl.arange(0, width)[None, :]
    sums = tl.zeros((columns_per_tile, rows_per_tile) if is_swapped else (rows_per_tile, columns_per_tile), tl.float32)
    for first_input in range(0, num_inputs, inputs_per_tile):
        for part in tl.static_range(inputs_per_tile // at_once):
            start = first_input + part * at_once
            values, factors = tl.load(xs, mask=is_row & (depth < num_inputs - start), other=0.0), tl.load(ws)
            if form is not None:
                factors = expand(factors, groups, stored, start, num_inputs, num_stored, form).to(values.dtype)
            sums = dot(factors, tl.trans(values), sums) if is_swapped else dot(values, tl.trans(factors), sums)
            xs += at_once
            ws += at_once // DEPTH * num_stored * width

    axis: tl.constexpr = 1 if is_swapped else 0  # That of the rows.
    if scales is not None:
        sums *= tl.expand_dims(tl.load(scales + stored), axis)
    if bias is not None:
        sums += tl.expand_dims(tl.load(bias + stored), axis)
    if slots is not None:
        row_slots, is_column = tl.load(slots + rows, rows < num_rows, -1), columns < num_outputs * (2 if gated else 1)
        shrunk += (rows.to(tl.int64) * num_heads + head) * rank
        adapter_b += (head * num_outputs + columns) * rank
        sums = add_delta(sums, shrunk, adapter_b, row_slots, is_column, rank, slot_stride, is_swapped)
    if is_swapped:
        sums = tl.trans(sums)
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
