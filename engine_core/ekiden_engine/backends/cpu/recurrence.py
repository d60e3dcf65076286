"""The recurrent layers' kernel, the same code for prefill and decode.

A task is one head of one run. Its page is the matrix's position, the matrix as strips of STRIP columns, and the log as
a ring of float16 entries. Every input passes through that log, so a token has the same bits when it is replayed. A sum
runs down one column of the matrix, in index order.
"""

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import float32, types

from ekiden_engine.backends.cpu.activations import sigmoid, silu
from ekiden_engine.backends.cpu.bfloat16 import store_for_cache
from ekiden_engine.backends.cpu.compiler import Floats, Int, Ints, Typed, helper
from ekiden_engine.backends.cpu.sums import add_squares, no_sums, total_of
from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import (
    advance,
    advance_bytes,
    cast_like,
    emit_call,
    emit_splat,
    emitted,
    exp_nonpositive,
    fma,
    is_null,
    lane_max,
    load,
    load_before,
    primitive_type,
    splat,
    store,
)
from ekiden_engine.cache.specs import LOG_LEN, MAX_LAG, MAX_TAPS, StateSpec
from ekiden_engine.rounding import round_up

STRIP = 32  # A strip of 128 rows stays in the L1 cache from token to token.
_HEADER_FLOATS = 16
_GATES = 16  # An entry's room for its two gates.
_TOKENS_AT_ONCE = 64

_ROW = ir.VectorType(ir.FloatType(), STRIP)  # One row of a strip, which LLVM splits into this CPU's vectors.
_STRIP_ROW = primitive_type("StripRow", _ROW)


class RecurrenceArguments(NamedTuple):
    """The arguments of `recur`. The index arrays are those of `Batch`, and `skips` is null for the delta rule."""

    x: Floats
    x_stride: Int
    y: Floats
    y_stride: Int
    pages: Typed
    block_bytes: Int
    page_bytes: Int
    pages_per_block: Int
    first_page: Int
    positions: Ints
    row_starts: Ints
    run_ends: Ints
    settled: Ints
    state_starts: Ints
    block_ids: Ints
    num_heads: Int
    num_key_heads: Int
    key_dim: Int
    value_dim: Int
    key_room: Int  # These two are the widths that a log's entry has for them.
    value_room: Int
    taps: Floats
    tap_bias: Floats
    decay_rates: Floats
    step_bias: Floats
    skips: Floats


def rooms(spec: StateSpec) -> tuple[int, int]:
    """The widths of a key and of a value, rounded up alike on every CPU."""
    return round_up(spec.key_dim, 16), round_up(spec.value_dim, STRIP)


def page_bytes(spec: StateSpec) -> int:
    key_room, value_room = rooms(spec)
    size = 4 * (_HEADER_FLOATS + spec.key_dim * value_room) + 2 * LOG_LEN * (2 * key_room + value_room + _GATES)
    return round_up(size, 64)


@emitted(_STRIP_ROW, None, types.int64)
def _load_row(b: Any, pointer: Any, offset: Any) -> Any:
    return b.load(b.bitcast(b.gep(pointer, [offset]), _ROW.as_pointer()), align=4)


@emitted(types.void, None, types.int64, _STRIP_ROW)
def _store_row(b: Any, pointer: Any, offset: Any, row: Any) -> None:
    b.store(row, b.bitcast(b.gep(pointer, [offset]), _ROW.as_pointer()), align=4)


@emitted(_STRIP_ROW)
def _zeros(b: Any) -> Any:
    return _ROW([0.0] * STRIP)


@emitted(_STRIP_ROW, float32, _STRIP_ROW)
def _times(b: Any, factor: Any, row: Any) -> Any:
    return b.fmul(emit_splat(b, factor, STRIP), row)


@emitted(_STRIP_ROW, float32, _STRIP_ROW, _STRIP_ROW)
def _times_plus(b: Any, factor: Any, row: Any, addend: Any) -> Any:
    return emit_call(b, f"llvm.fma.v{STRIP}f32", _ROW, emit_splat(b, factor, STRIP), row, addend)


@helper
def _exp(x: float) -> float:
    return lane_max(exp_nonpositive(splat(x)))


@helper
def _softplus(x: float) -> float:
    """log(1 + e**x), with a series for the logarithm, since the last bit of libm's depends on the host."""
    small = _exp(-abs(x))
    ratio = small / (float32(2) + small)
    series = float32(0)
    for degree in range(15, 0, -2):
        series = series * ratio * ratio + float32(2) / float32(degree)
    return max(x, float32(0)) + series * ratio


@helper
def _parts(a: Any, head: int) -> tuple[tuple[int, int, int], ...]:
    """For a head's query, key and value: its first channel, its width, and its place in an entry."""
    key = head // (a.num_heads // a.num_key_heads) * a.key_dim
    num_key_channels = a.num_key_heads * a.key_dim
    return (
        (key, a.key_dim, a.key_room * 0),
        (num_key_channels + key, a.key_dim, a.key_room),
        (2 * num_key_channels + head * a.value_dim, a.value_dim, 2 * a.key_room),
    )


@helper
def _gather_taps(a: Any, head: int, taps: Floats, width: int, num_channels: int) -> None:
    """Lay out the convolution's weights and then its bias as entries."""
    for index in range((MAX_TAPS + 1) * width):
        taps[index] = 0
    for tap in range(MAX_TAPS + 1):
        source = advance(a.taps, tap * num_channels) if tap < MAX_TAPS else a.tap_bias
        for channel, count, place in _parts(a, head):
            for index in range(count):
                taps[tap * width + place + index] = source[channel + index]


@helper
def _write_entry(a: Any, head: int, x: Floats, entry: Typed, width: int, num_channels: int, gates: Floats) -> None:
    """Round one token's inputs into the log."""
    for index in range(0, width, LANES):
        store_for_cache(entry, index, splat(0))
    for channel, count, place in _parts(a, head):
        for index in range(0, count, LANES):
            store_for_cache(entry, place + index, load_before(advance(x, channel), index, count, 0))
    gates[0] = x[num_channels + head]
    gates[1] = x[num_channels + a.num_heads + head] if is_null(a.skips) else 0
    store_for_cache(entry, width - _GATES, load_before(gates, 0, 2, 0))


@helper
def _prepare(a: Any, head: int, log: Typed, position: int, taps: Floats, width: int, token: Floats) -> None:
    """From the log, work out a position's query, key and value, and in place of its gates, its decay and strength."""
    for index in range(0, width - _GATES, LANES):
        total = load(taps, MAX_TAPS * width + index)
        for tap in range(MAX_TAPS):
            slot = (position + LOG_LEN + 1 - MAX_TAPS + tap) % LOG_LEN
            total = fma(load(log, slot * width + index), load(taps, tap * width + index), total)
        store(token, index, silu(total))
    gates = advance(token, width - _GATES)
    store(gates, 0, load(log, position % LOG_LEN * width + width - _GATES))
    step = _softplus(gates[0] + a.step_bias[head])
    gates[0] = _exp(-a.decay_rates[head] * step)
    if not is_null(a.skips):
        gates[1] = step
        return
    gates[1] = lane_max(sigmoid(splat(gates[1])))
    for place, length in ((a.key_room * 0, float32(math.sqrt(a.key_dim))), (a.key_room, float32(1))):
        squares = no_sums()
        for index in range(place, place + a.key_room, LANES):
            squares = add_squares(squares, load(token, index))
        scale = float32(1) / (float32(math.sqrt(total_of(squares) + float32(1e-6))) * length)
        for index in range(place, place + a.key_room, LANES):
            store(token, index, load(token, index) * splat(scale))


@helper
def _take_in(a: Any, head: int, token: Floats, width: int, column: int, source: Floats, target: Floats) -> None:
    """Bring one strip from `source` to `target` by a prepared token, and put its outputs in place of its values."""
    keys, values = advance(token, a.key_room), advance(token, 2 * a.key_room + column)
    decay, strength = token[width - _GATES], token[width - _GATES + 1]
    update, outputs = _load_row(values, 0), _zeros()
    if is_null(a.skips):
        recalled = _zeros()
        for index in range(a.key_dim):
            recalled = _times_plus(keys[index], _load_row(source, index * STRIP), recalled)
        update = _times_plus(-decay, recalled, update)
    else:
        outputs = _times(a.skips[head], update)
    update = _times(strength, update)
    for index in range(a.key_dim):
        row = _times_plus(keys[index], update, _times(decay, _load_row(source, index * STRIP)))
        _store_row(target, index * STRIP, row)
        outputs = _times_plus(token[index], row, outputs)
    _store_row(values, 0, outputs)


def recur(arguments: Any, task: int, scratch: Floats) -> None:
    """Replay what one head's matrix lacks, and then compute a run. Unsettled tokens go into a copy of the matrix."""
    a = arguments[0]
    row, head = divmod(task, a.num_heads)
    first_token, num_tokens = a.row_starts[row], a.run_ends[row] - a.row_starts[row]
    if num_tokens <= 0:
        return
    block, page = divmod(a.first_page + head, a.pages_per_block)
    memory = advance_bytes(a.pages, a.block_ids[a.state_starts[row] + block] * a.block_bytes + page * a.page_bytes)
    header, matrix = cast_like(a.positions, memory), advance(cast_like(scratch, memory), _HEADER_FLOATS)
    log = cast_like(a.pages, advance(matrix, a.key_dim * a.value_room))
    width = 2 * a.key_room + a.value_room + _GATES
    num_channels = 2 * a.num_key_heads * a.key_dim + a.num_heads * a.value_dim

    start = a.positions[first_token]
    first = min(start, max(header[0], start - MAX_LAG, 0))
    settled = max(first, a.settled[row])
    header[0] = settled
    if first == 0:
        for index in range(a.key_dim * a.value_room):
            matrix[index] = 0
    if start == 0:
        for index in range((LOG_LEN - MAX_TAPS + 1) * width, LOG_LEN * width):
            log[index] = 0

    taps = scratch
    tokens = advance(taps, (MAX_TAPS + 1) * width)
    copy = advance(tokens, _TOKENS_AT_ONCE * width)
    _gather_taps(a, head, taps, width, num_channels)
    for base in range(first, start + num_tokens, _TOKENS_AT_ONCE):
        end = min(base + _TOKENS_AT_ONCE, start + num_tokens)
        for position in range(base, end):
            token = advance(tokens, (position - base) * width)
            if position >= start:
                x = advance(a.x, (first_token + position - start) * a.x_stride)
                _write_entry(a, head, x, advance(log, position % LOG_LEN * width), width, num_channels, token)
            _prepare(a, head, log, position, taps, width, token)
        for column in range(0, a.value_room, STRIP):
            for position in range(base, end):
                source = advance(matrix if position <= settled else copy, column * a.key_dim)
                target = advance(matrix if position < settled else copy, column * a.key_dim)
                _take_in(a, head, advance(tokens, (position - base) * width), width, column, source, target)
        for position in range(max(base, start), end):
            y = advance(a.y, (first_token + position - start) * a.y_stride + head * a.value_dim)
            outputs = advance(tokens, (position - base) * width + 2 * a.key_room)
            for index in range(a.value_dim):
                y[index] = outputs[index]
