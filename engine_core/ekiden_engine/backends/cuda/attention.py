"""Paged grouped-query flash attention, one kernel for prefill, verification and decode.

A query's softmax runs over tiles of absolute positions, and starts afresh at each SEGMENT. The segments are folded from
left to right by `_merge`: inside the kernel, or, for a decode that is split over many programs, in a second pass. A
tile or segment that a query cannot see leaves its sums exactly as they were, so its neighbours change nothing.

Every multiply that feeds an add is written as `tl.fma`. Some assemblers fuse the two even when told not to, and do it
in one variant of a kernel but not in another.

The cache is [KV heads, blocks, BLOCK_SIZE, keys then values].
"""

import triton
import triton.language as tl

from ekiden_engine.backends.cuda.common import BLOCK_SIZE, dot, find_run, narrow

SEGMENT = tl.constexpr(256)
QUERIES = tl.constexpr(64)  # A decode is padded to this, the least that Hopper's matrix instruction takes.
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two of them differ by 0 and not by NaN.


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, part_peak: tl.tensor, part_total: tl.tensor, part: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one segment's softmax into the running one: its largest score, its weights' total and its sums of values."""
    merged = tl.maximum(peak, part_peak)
    old, new = tl.exp2(peak - merged), tl.exp2(part_peak - merged)
    return merged, tl.fma(total, old, part_total * new), tl.fma(sums, old[:, None], part * new[:, None])


@triton.jit
def _load_values(slots: tl.tensor, dims: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    return tl.load(slots[:, None] + dims[None, :], (dims < dim)[None, :], 0.0)


@triton.jit
def _add_values(
    sums: tl.tensor, weights: tl.tensor, slots: tl.tensor, first: tl.tensor, dim: tl.constexpr, in_halves: tl.constexpr
) -> tl.tensor:
    """Add the weighted values of a tile of positions to `sums`, which is [queries, values from `first` on].

    Without asynchronous matrix instructions, Triton would share a product that is wider than it is tall among the warps
    by column, and each softmax would then cross warps. Two square products keep each query within one warp.
    """
    width: tl.constexpr = sums.shape[1]
    weights = weights.to(slots.dtype.element_ty)
    if in_halves:
        dims = first + tl.arange(0, width // 2)
        low, high = tl.split(tl.permute(tl.reshape(sums, (QUERIES, 2, width // 2)), (0, 2, 1)))
        low = dot(weights, _load_values(slots, dims, dim), low)
        high = dot(weights, _load_values(slots, dims + width // 2, dim), high)
        sums = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (QUERIES, width))
    else:
        sums = dot(weights, _load_values(slots, first + tl.arange(0, width), dim), sums)
    return sums


@triton.jit
def _normalized(total: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return sums / tl.maximum(total, 1e-30)[:, None]  # A padding row has seen nothing.


@triton.jit
def _first_part(table_starts: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The index of a row's first segment in a split decode's `parts` and `stats`.

    Rows' segments lie end to end, as their block tables do, with one spare each for the rounding.
    """
    return tl.load(table_starts + row) // (SEGMENT // BLOCK_SIZE) + row


@triton.jit(do_not_specialize=["first_row", "end_row", "window", "low_bits"])
def attention(
    queries: tl.tensor,
    kv: tl.tensor,
    kv_head_stride: tl.int64,
    y: tl.tensor,
    parts: tl.tensor,
    stats: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    table_starts: tl.tensor,
    block_ids: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    low_bits: tl.tensor,
    num_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_values: tl.constexpr,
    causal: tl.constexpr,
    in_halves: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute attention for a run of consecutive tokens of one row, in the query heads that share one KV head.

    The grid is (runs of tokens, KV heads * slices of the values, splits).

    With `parts`, each run is one decode, and each segment's sums go to `parts` and its peak and total to `stats`.
    """
    if parts is not None:
        row = tl.program_id(0)
        token, count = row, tl.full((), 1, tl.int32)
    else:
        row, token, count = find_run(row_starts, first_row, end_row, QUERIES // group)
    if count <= 0:
        return
    if causal:
        position = tl.load(positions + token)
        end = position + count
    else:
        position = tl.load(positions + tl.load(row_starts + row + 1) - 1)
        end = position + 1
    begin = tl.maximum(position - window + 1, 0) // tile * tile
    first_segment, end_segment = begin // SEGMENT + tl.program_id(2), tl.cdiv(end, SEGMENT)
    kv_head = tl.program_id(1) // (block_dim // block_values)
    dims = tl.arange(0, block_dim)
    first_value = tl.program_id(1) % (block_dim // block_values) * block_values
    value_dims = first_value + tl.arange(0, block_values)

    steps = tl.arange(0, QUERIES) // group
    # A 64-bit scalar and 32-bit offsets from it, because registers are short.
    first_head, heads = (
        token.to(tl.int64) * num_heads + kv_head * group,
        steps * num_heads + tl.arange(0, QUERIES) % group,
    )
    is_query = (steps < count) & (first_segment < end_segment)
    is_output = (steps < count)[:, None] & (value_dims < dim)[None, :]
    queries, y = queries + first_head * dim, y + first_head * dim
    q = tl.load(queries + (heads[:, None] * dim + dims[None, :]), is_query[:, None] & (dims < dim)[None, :], 0.0)
    cache, table = kv + kv_head.to(tl.int64) * kv_head_stride, block_ids + tl.load(table_starts + row)

    peak, total = tl.full((QUERIES,), _NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, block_values), tl.float32)
    for segment in range(first_segment, end_segment, tl.num_programs(2)):
        part_peak, part_total = tl.full((QUERIES,), _NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)
        part = tl.zeros((QUERIES, block_values), tl.float32)
        for start in range(tl.maximum(begin, segment * SEGMENT), tl.minimum(end, (segment + 1) * SEGMENT), tile):
            # Past the end, the last position is read again and given no weight. Masks would cost registers.
            at = tl.minimum(start + tl.arange(0, tile), end - 1)
            block = tl.load(table + at // BLOCK_SIZE)
            slots = cache + (block * BLOCK_SIZE + at % BLOCK_SIZE).to(tl.int64) * (2 * dim)
            keys = tl.load(slots[None, :] + dims[:, None], (dims < dim)[:, None], 0.0)
            scores = dot(q, keys, tl.zeros((QUERIES, tile), tl.float32)) * scale
            # As an unsigned number, a negative distance is beyond any window.
            distance = (position - start + (steps if causal else steps * 0))[:, None] - tl.arange(0, tile)[None, :]
            scores = tl.where(distance.to(tl.uint32, bitcast=True) < window.to(tl.uint32), scores, -float("inf"))
            new_peak = tl.maximum(part_peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(part_peak - new_peak)
            part_peak, part_total = new_peak, tl.fma(part_total, decay, tl.sum(weights, 1))
            part = _add_values(part * decay[:, None], weights, slots + dim, first_value, dim, in_halves)
        if parts is not None:
            places = (_first_part(table_starts, row) + segment) * num_heads + kv_head * group + heads
            tl.store(parts + places[:, None] * dim + value_dims[None, :], part, is_output)
            # Each slice of the values writes the same two numbers.
            tl.store(stats + 2 * places, part_peak, is_query)
            tl.store(stats + 2 * places + 1, part_total, is_query)
        else:
            peak, total, sums = _merge(peak, total, sums, part_peak, part_total, part)
    if parts is None:
        results = narrow(_normalized(total, sums), y.dtype.element_ty, low_bits)
        tl.store(y + (heads[:, None] * dim + value_dims[None, :]), results, is_output)


@triton.jit(do_not_specialize=["window", "low_bits"])
def merge_segments(
    parts: tl.tensor,
    stats: tl.tensor,
    y: tl.tensor,
    positions: tl.tensor,
    table_starts: tl.tensor,
    window: tl.tensor,
    low_bits: tl.tensor,
    num_heads: tl.constexpr,
    dim: tl.constexpr,
    block_heads: tl.constexpr,
    block_dim: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Fold the segments of a split decode into its result, as a second pass.

    The grid is (rows, groups of heads, slices of the values).
    """
    position, own = tl.load(positions + tl.program_id(0)), tl.program_id(1) * block_heads + tl.arange(0, block_heads)
    heads, first_part = tl.program_id(0).to(tl.int64) * num_heads + own, _first_part(table_starts, tl.program_id(0))
    dims = tl.program_id(2) * block_dim + tl.arange(0, block_dim)
    is_head = own < num_heads
    inside = is_head[:, None] & (dims < dim)[None, :]
    peak, total = tl.full((block_heads,), _NO_PEAK, tl.float32), tl.zeros((block_heads,), tl.float32)
    sums = tl.zeros((block_heads, block_dim), tl.float32)
    first, end = tl.maximum(position - window + 1, 0) // SEGMENT, tl.cdiv(position + 1, SEGMENT)
    for segment in tl.range(first, end, num_stages=stages):
        places = (first_part + segment) * num_heads + own
        part_peak, part_total = tl.load(stats + 2 * places, is_head, 0.0), tl.load(stats + 2 * places + 1, is_head, 0.0)
        part = tl.load(parts + places[:, None] * dim + dims[None, :], inside, 0.0)
        peak, total, sums = _merge(peak, total, sums, part_peak, part_total, part)
    results = narrow(_normalized(total, sums), y.dtype.element_ty, low_bits)
    tl.store(y + heads[:, None] * dim + dims[None, :], results, inside)
