"""Paged grouped-query attention, the same code for prefill and decode.

A query takes a softmax of its own over each segment of SEGMENT absolute positions, and folds the segments left to
right. Positions that it must not see get a weight of exactly 0, so sharing a tile with other queries changes nothing.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import float32, types

from ekiden_engine.backends.cpu.bfloat16 import inputs_per_step, store_inputs
from ekiden_engine.backends.cpu.compiler import Float, Floats, Int, Ints, Longs, Typed, helper
from ekiden_engine.backends.cpu.sums import add_values, no_sums, total_of
from ekiden_engine.backends.cpu.target import LANES, PANEL, TILE_ROWS
from ekiden_engine.backends.cpu.tiles import key_tile, value_tile
from ekiden_engine.backends.cpu.vectors import (
    advance,
    claim,
    emitted,
    exp_nonpositive,
    fma,
    lane_max,
    largest,
    load,
    splat,
    store,
)
from ekiden_engine.cache.layout import BLOCK_SIZE

SEGMENT = 256
QUERIES_PER_TASK = 48  # Enough to pay for bringing a segment into the cache.
_SCORE_STRIDE = SEGMENT + LANES  # Not a power of two, which would crowd a tile's rows into few cache sets.


class AttentionArguments(NamedTuple):
    """The arguments of `attention`. Strides count elements, and the index arrays are those of `Batch`."""

    queries: Floats
    query_stride: Int
    y: Floats
    y_stride: Int
    kv: Typed
    kv_head_stride: Int
    value_stride: Int
    positions: Ints
    token_rows: Ints
    row_starts: Ints
    table_starts: Ints
    block_ids: Ints
    num_tokens: Int
    group: Int  # Query heads for each KV head.
    dim: Int
    window: Int
    scale: Float
    causal: Int


def scratch_floats(group: int, value_stride: int) -> int:
    """An upper bound on what `attention` lays out in its thread's scratch memory."""
    num_queries = max(group, QUERIES_PER_TASK)
    return 4 * SEGMENT + TILE_ROWS * (_SCORE_STRIDE + value_stride) + num_queries * (2 * value_stride + 2)


@emitted(types.CPointer(types.int64), None)
def _as_longs(b: Any, pointer: Any) -> Any:
    return b.bitcast(pointer, ir.IntType(64).as_pointer())


@helper
def _softmax(
    kv: Typed, scores: Floats, start: int, end: int, visible_start: int, visible_end: int
) -> tuple[float, float]:
    """Turn the whole vectors in [start, end) into weights for `kv`, and return the top score and the weights' sum."""
    for index in range(start, visible_start):
        scores[index] = -math.inf
    for index in range(visible_end, end):
        scores[index] = -math.inf
    peak = largest(scores, start, end)
    total = no_sums()
    for index in range(start, end, LANES):
        weights = exp_nonpositive(load(scores, index) - splat(peak))
        store_inputs(scores, index, weights, kv)
        total = add_values(total, weights)
    return peak, total_of(total)


@helper
def _merge(state: Floats, sums: Floats, peak: float, total: float, part: Floats, width: int) -> None:
    """Fold one segment into a query's running (peak, total) and its sums of values."""
    merged_peak = max(state[0], peak)
    old, new = exp_nonpositive(splat(state[0] - merged_peak)), exp_nonpositive(splat(peak - merged_peak))
    state[0], state[1] = merged_peak, state[1] * lane_max(old) + total * lane_max(new)
    for index in range(0, width, LANES):
        store(sums, index, fma(load(part, index), new, load(sums, index) * old))


@helper
def _score(a: Any, kv: Typed, table: Ints, queries: Floats, height: int, scores: Floats, start: int, end: int) -> None:
    """Score positions [start, end) of a segment, rounded out to panels. `table` starts at the segment's first block."""
    block_stride, step = BLOCK_SIZE * (a.dim + a.value_stride), inputs_per_step(kv)
    for index in range(start - start % PANEL, end, PANEL):
        second = index + LANES if index + LANES < end else index  # The table may end before the panel does.
        low = advance(kv, table[index // BLOCK_SIZE] * block_stride + index % BLOCK_SIZE * step)
        high = advance(kv, table[second // BLOCK_SIZE] * block_stride + second % BLOCK_SIZE * step)
        key_tile(height, queries, a.value_stride, advance(scores, index), _SCORE_STRIDE, a.dim // step, low, high)


@helper
def _locate_values(a: Any, table: Ints, offsets: Longs, length: int) -> None:
    """Fill `offsets` with where the values of each of a segment's first `length` positions start in the cache.

    In bfloat16, there is one offset for each pair of positions.
    """
    step = inputs_per_step(a.kv)
    for block in range((length + BLOCK_SIZE - 1) // BLOCK_SIZE):
        values = BLOCK_SIZE * (table[block] * (a.dim + a.value_stride) + a.dim)
        for slot in range(0, BLOCK_SIZE, step):
            offsets[(block * BLOCK_SIZE + slot) // step] = values + slot * a.value_stride


@helper
def _locate_next_keys(a: Any, token: int, base: int, offsets: Longs, length: int) -> None:
    """Fill `offsets` with where to prefetch the keys that this thread will probably score next.

    Those are the row's next segment, or else the next token's first. Blocks are scattered pages, so the CPU would not
    fetch them by itself.
    """
    step = inputs_per_step(a.kv)
    base += SEGMENT
    if base > a.positions[token]:
        token = min(token + 1, a.num_tokens - 1)
        base = max(0, a.positions[token] - a.window + 1) // SEGMENT * SEGMENT
    table, last = advance(a.block_ids, a.table_starts[a.token_rows[token]]), a.positions[token] // BLOCK_SIZE
    for block in range((length + BLOCK_SIZE - 1) // BLOCK_SIZE):
        keys = BLOCK_SIZE * table[min(last, base // BLOCK_SIZE + block)] * (a.dim + a.value_stride)
        for slot in range(0, BLOCK_SIZE, step):
            offsets[(block * BLOCK_SIZE + slot) // step] = keys + slot * PANEL


def attention(arguments: Any, task: int, scratch: Floats) -> None:
    """Compute attention for a run of consecutive tokens of one row, in the query heads that share one KV head.

    There is a task for each KV head and token. The task of a run's first token does the work for the whole run, and the
    others return at once.
    """
    a = arguments[0]
    head, token = divmod(task, a.num_tokens)
    row, run_len = a.token_rows[token], max(1, QUERIES_PER_TASK // a.group)
    if (token - a.row_starts[row]) % run_len:
        return
    run_len = min(run_len, a.row_starts[row + 1] - token)
    num_queries, width = run_len * a.group, a.value_stride
    # Query q sees as far as `position + q // per_position`.
    position, per_position = a.positions[token], a.group
    if not a.causal:
        position, per_position = a.positions[a.row_starts[row + 1] - 1], num_queries
    end_position = position + num_queries // per_position
    kv, step = advance(a.kv, head * a.kv_head_stride), inputs_per_step(a.kv)

    offsets = _as_longs(scratch)
    next_offsets = advance(offsets, SEGMENT)
    scores = advance(scratch, 4 * SEGMENT)
    parts = advance(scores, TILE_ROWS * _SCORE_STRIDE)
    queries = advance(parts, TILE_ROWS * width)
    sums = advance(queries, num_queries * width)
    states = advance(sums, num_queries * width)
    for query in range(num_queries):
        row_of_query, column = token + query // a.group, (head * a.group + query % a.group) * a.dim
        source = row_of_query * a.query_stride + column
        claim(advance(a.y, row_of_query * a.y_stride + column), a.dim + LANES)
        for index in range(0, width, LANES):
            store_inputs(advance(queries, query * width), index, load(a.queries, source + index) * splat(a.scale), kv)
            store(sums, query * width + index, splat(0))
        states[2 * query], states[2 * query + 1] = -math.inf, 0

    for base in range(max(0, position - a.window + 1) // SEGMENT * SEGMENT, end_position, SEGMENT):
        table = advance(a.block_ids, a.table_starts[row] + base // BLOCK_SIZE)
        _locate_values(a, table, offsets, min(SEGMENT, end_position - base))
        _locate_next_keys(a, token, base, next_offsets, min(SEGMENT, end_position - base))
        after = position + 1 - base  # Where the first query's view ends, counted from the segment's start.
        for first in range(0, num_queries, TILE_ROWS):
            height = min(TILE_ROWS, num_queries - first)
            start = max(0, after + first // per_position - a.window)
            end = min(SEGMENT, after + (first + height - 1) // per_position)
            if start >= end:
                continue
            _score(a, kv, table, advance(queries, first * width), height, scores, start, end)
            for index in range(height):
                own_end = after + (first + index) // per_position
                visible = max(0, own_end - a.window), min(SEGMENT, own_end)
                own = advance(scores, index * _SCORE_STRIDE)
                own[SEGMENT + 1] = 0  # The row's padding holds its peak and total.
                if visible[0] < visible[1]:
                    whole = start - start % LANES, end + -end % LANES
                    own[SEGMENT], own[SEGMENT + 1] = _softmax(kv, own, whole[0], whole[1], visible[0], visible[1])
            weights, places = advance(scores, start // step), advance(offsets, start // step)
            depth = (end + step - 1) // step - start // step
            for column in range(0, width, PANEL):
                part, cache, ahead = (
                    advance(parts, column),
                    advance(kv, column * step),
                    advance(kv, column * BLOCK_SIZE),
                )
                value_tile(height, weights, _SCORE_STRIDE, part, width, depth, cache, ahead, places, next_offsets)
            for index in range(height):
                query, own = first + index, advance(scores, index * _SCORE_STRIDE)
                if own[SEGMENT + 1] != 0:
                    state, part = advance(states, 2 * query), advance(parts, index * width)
                    _merge(state, advance(sums, query * width), own[SEGMENT], own[SEGMENT + 1], part, width)

    for query in range(num_queries):
        y = advance(a.y, (token + query // a.group) * a.y_stride + (head * a.group + query % a.group) * a.dim)
        reciprocal = float32(1) / states[2 * query + 1]
        for index in range(a.dim):
            y[index] = sums[query * width + index] * reciprocal
