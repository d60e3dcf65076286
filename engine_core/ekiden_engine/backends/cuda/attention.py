"""Paged grouped-query flash attention, one kernel for prefill, verification and decode.

A query's softmax runs over tiles of absolute positions, and starts afresh at each SEGMENT. The segments are folded from
left to right by `_merge`: inside the kernel, or, for a decode that is split over many programs, in a second pass. A
tile or segment that a query cannot see leaves its sums exactly as they were, so its neighbours change nothing.

Every multiply that feeds an add is written as `tl.fma`. Some assemblers fuse the two even when told not to, and do it
in one variant of a kernel but not in another.

The cache is [KV heads, blocks, BLOCK_SIZE, keys then values], or has only keys if the values are latent in them. Only
positions that some query of the run can see are read, since the others may have no block, or hold NaN.
"""

import math

import triton
import triton.language as tl

from ekiden_engine.backends.cuda import attention_tiles, overlap
from ekiden_engine.backends.cuda.common import BLOCK_SIZE, dot, find_run, narrow

SEGMENT = tl.constexpr(256)
QUERIES = tl.constexpr(attention_tiles.QUERIES)
LOG2_E = tl.constexpr(math.log2(math.e))  # Scores are in base 2.
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that two of them differ by 0 and not by NaN.


@triton.jit
def _start(sinks: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest score and the weights' total of a softmax that has seen nothing but these heads' sinks, if any."""
    peak, total = tl.full(heads.shape, _NO_PEAK, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        peak, total = tl.maximum(tl.load(sinks + heads) * LOG2_E, peak), total + 1
    return peak, total


@triton.jit
def _merge(
    peak: tl.tensor, total: tl.tensor, sums: tl.tensor, part_peak: tl.tensor, part_total: tl.tensor, part: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold one segment's softmax into the running one: its largest score, its weights' total and its sums of values."""
    merged = tl.maximum(peak, part_peak)
    old, new = tl.exp2(peak - merged), tl.exp2(part_peak - merged)
    return merged, tl.fma(total, old, part_total * new), tl.fma(sums, old[:, None], part * new[:, None])


@triton.jit
def _load_queries(
    queries: tl.tensor, heads: tl.tensor, is_query: tl.tensor, dims: tl.tensor, dim: tl.constexpr
) -> tl.tensor:
    return tl.load(queries + (heads[:, None] * dim + dims[None, :]), is_query[:, None] & (dims < dim)[None, :], 0.0)


@triton.jit
def _load_keys(slots: tl.tensor, dims: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    return tl.load(slots[None, :] + dims[:, None], (dims < dim)[:, None], 0.0)


@triton.jit
def _load_values(slots: tl.tensor, dims: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    return tl.load(slots[:, None] + dims[None, :], (dims < dim)[None, :], 0.0)


@triton.jit
def _halves(sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(sums, (QUERIES, 2, sums.shape[1] // 2)), (0, 2, 1)))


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
        low, high = _halves(sums)
        low = dot(weights, _load_values(slots, dims, dim), low)
        high = dot(weights, _load_values(slots, dims + width // 2, dim), high)
        sums = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (QUERIES, width))
    else:
        sums = dot(weights, _load_values(slots, first + tl.arange(0, width), dim), sums)
    return sums


@triton.jit
def _store_part(
    starts: tl.tensor,
    part: tl.tensor,
    is_query: tl.tensor,
    first: tl.tensor,
    dim: tl.constexpr,
    in_halves: tl.constexpr,
) -> None:
    """Store a segment's sums. They pass through shared memory, where only half fit beside the widest queries."""
    width: tl.constexpr = part.shape[1] // 2 if in_halves else part.shape[1]
    pieces = _halves(part) if in_halves else (part,)
    for index in tl.static_range(len(pieces)):
        dims = first + index * width + tl.arange(0, width)
        tl.store(starts[:, None] + dims[None, :], pieces[index], is_query[:, None] & (dims < dim)[None, :])


@triton.jit
def _normalized(total: tl.tensor, sums: tl.tensor) -> tl.tensor:
    return sums / tl.maximum(total, 1e-30)[:, None]  # A padding row has seen nothing.


@triton.jit
def _first_part(table_starts: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The index of a row's first segment in a split decode's `parts` and `stats`.

    Rows' segments lie end to end, as their main block tables do, with one spare each for the rounding.
    """
    return tl.load(table_starts + row) // (SEGMENT // BLOCK_SIZE) + row


@triton.jit(do_not_specialize=["table_stride", "table_offset", "first_row", "end_row", "window", "low_bits"])
def attention(
    queries: tl.tensor,
    kv: tl.tensor,
    kv_head_stride: tl.int64,
    kv_block_stride: tl.tensor,
    table_starts: tl.tensor,
    table_stride: tl.tensor,
    table_offset: tl.tensor,
    block_ids: tl.tensor,
    sinks: tl.tensor,
    y: tl.tensor,
    parts: tl.tensor,
    stats: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    main_starts: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    low_bits: tl.tensor,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    dim: tl.constexpr,
    latent_dim: tl.constexpr,
    causal: tl.constexpr,
    group: tl.constexpr,
    block_dim: tl.constexpr,
    block_rest: tl.constexpr,
    block_values: tl.constexpr,
    in_halves: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Compute attention for a run of consecutive tokens of one row, in a group of query heads with one KV head.

    The grid is (runs of tokens, groups * slices of the values, splits). The sizes are an `AttentionTile`'s.

    With `parts`, each run is one decode, and each segment's sums go to `parts` and its peak and total to `stats`.
    """
    overlap.begin()
    value_dim: tl.constexpr = latent_dim if latent_dim else dim
    value_start: tl.constexpr = 0 if latent_dim else dim
    num_slices: tl.constexpr = (value_dim + block_values - 1) // block_values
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
    first_seen = tl.maximum(position - window + 1, 0)
    begin = first_seen // tile * tile
    first_segment, end_segment = begin // SEGMENT + tl.program_id(2), tl.cdiv(end, SEGMENT)
    own_group = tl.program_id(1) // num_slices
    kv_head = own_group // (num_heads // num_kv_heads // group)
    dims = tl.arange(0, block_dim)
    first_value = tl.program_id(1) % num_slices * block_values
    value_dims = first_value + tl.arange(0, block_values)

    steps = tl.arange(0, QUERIES) // group
    # A 64-bit scalar and 32-bit offsets from it, because registers are short.
    first_head, heads = (
        token.to(tl.int64) * num_heads + own_group * group,
        steps * num_heads + tl.arange(0, QUERIES) % group,
    )
    is_query = (steps < count) & (first_segment < end_segment)
    is_output = (steps < count)[:, None] & (value_dims < value_dim)[None, :]
    queries, y = queries + first_head * dim, y + first_head * value_dim
    q = _load_queries(queries, heads, is_query, dims, dim)
    if block_rest:
        rest = block_dim + tl.arange(0, block_rest)
        q_rest = _load_queries(queries, heads, is_query, rest, dim)
    cache, table = kv + kv_head.to(tl.int64) * kv_head_stride, block_ids + (tl.load(table_starts + row) + table_offset)
    block_bytes = (2 * kv_block_stride).to(tl.uint32).to(tl.int64)

    peak, total = _start(sinks, own_group * group + tl.arange(0, QUERIES) % group)
    sums = tl.zeros((QUERIES, block_values), tl.float32)
    for segment in range(first_segment, end_segment, tl.num_programs(2)):
        part_peak, part_total = tl.full((QUERIES,), _NO_PEAK, tl.float32), tl.zeros((QUERIES,), tl.float32)
        part = tl.zeros((QUERIES, block_values), tl.float32)
        for start in range(tl.maximum(begin, segment * SEGMENT), tl.minimum(end, (segment + 1) * SEGMENT), tile):
            # Beyond either end, the nearest position is read again and given no weight. Masks would cost registers.
            at = tl.minimum(tl.maximum(start + tl.arange(0, tile), first_seen), end - 1).to(tl.uint32)
            block = tl.load(table + at // BLOCK_SIZE * table_stride)
            # In bytes, and with unsigned factors, a block's address takes one instruction.
            block_start = block.to(tl.uint32).to(tl.int64) * block_bytes
            blocks = (cache.to(tl.pointer_type(tl.int8)) + block_start).to(cache.dtype)
            slots = tl.multiple_of(blocks, 16) + at % BLOCK_SIZE * (value_start + dim)
            scores = dot(q, _load_keys(slots, dims, dim), tl.zeros((QUERIES, tile), tl.float32))
            if block_rest:
                scores = dot(q_rest, _load_keys(slots, rest, dim), scores)
            scores *= scale
            # As an unsigned number, a negative distance is beyond any window.
            distance = (position - start + (steps if causal else steps * 0))[:, None] - tl.arange(0, tile)[None, :]
            scores = tl.where(distance.to(tl.uint32, bitcast=True) < window.to(tl.uint32), scores, -float("inf"))
            new_peak = tl.maximum(part_peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(part_peak - new_peak)
            part_peak, part_total = new_peak, tl.fma(part_total, decay, tl.sum(weights, 1))
            part = _add_values(part * decay[:, None], weights, slots + value_start, first_value, value_dim, in_halves)
        if parts is not None:
            places = (_first_part(main_starts, row) + segment) * num_heads + own_group * group + heads
            _store_part(parts + places * value_dim, part, is_query, first_value, value_dim, in_halves)
            # Each slice of the values writes the same two numbers.
            tl.store(stats + 2 * places, part_peak, is_query)
            tl.store(stats + 2 * places + 1, part_total, is_query)
        else:
            peak, total, sums = _merge(peak, total, sums, part_peak, part_total, part)
    if parts is None:
        results = narrow(_normalized(total, sums), y.dtype.element_ty, low_bits)
        tl.store(y + (heads[:, None] * value_dim + value_dims[None, :]), results, is_output)


@triton.jit(do_not_specialize=["window", "low_bits"])
def merge_segments(
    parts: tl.tensor,
    stats: tl.tensor,
    sinks: tl.tensor,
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
    overlap.begin()
    position, own = tl.load(positions + tl.program_id(0)), tl.program_id(1) * block_heads + tl.arange(0, block_heads)
    heads, first_part = tl.program_id(0).to(tl.int64) * num_heads + own, _first_part(table_starts, tl.program_id(0))
    dims = tl.program_id(2) * block_dim + tl.arange(0, block_dim)
    is_head = own < num_heads
    inside = is_head[:, None] & (dims < dim)[None, :]
    peak, total = _start(sinks, tl.minimum(own, num_heads - 1))
    sums = tl.zeros((block_heads, block_dim), tl.float32)
    first, end = tl.maximum(position - window + 1, 0) // SEGMENT, tl.cdiv(position + 1, SEGMENT)
    for segment in tl.range(first, end, num_stages=stages):
        places = (first_part + segment) * num_heads + own
        part_peak, part_total = tl.load(stats + 2 * places, is_head, 0.0), tl.load(stats + 2 * places + 1, is_head, 0.0)
        part = tl.load(parts + places[:, None] * dim + dims[None, :], inside, 0.0)
        peak, total, sums = _merge(peak, total, sums, part_peak, part_total, part)
    results = narrow(_normalized(total, sums), y.dtype.element_ty, low_bits)
    tl.store(y + heads[:, None] * dim + dims[None, :], results, inside)
