"""The kernels whose task is one token: norm, rotary with the KV write, and row copies."""

import math
from typing import Any, NamedTuple

from numba import float32

from ekiden_engine.backends.cpu.bfloat16 import inputs_per_step, store_for_cache
from ekiden_engine.backends.cpu.compiler import Float, Floats, Int, Ints, Typed, helper
from ekiden_engine.backends.cpu.sums import add_squares, add_values, no_sums, total_of
from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import (
    advance,
    cast_like,
    claim,
    is_null,
    load,
    load_before,
    splat,
    store,
)
from ekiden_engine.cache.layout import BLOCK_SIZE


@helper
def _rms_norm(x: Floats, y: Floats, weight: Floats, width: int, eps: float) -> None:
    """Write the RMS norm of `x` to `y`."""
    squares = no_sums()
    for index in range(0, width, LANES):
        squares = add_squares(squares, load_before(x, index, width, 0))
    scale = float32(1) / float32(math.sqrt(total_of(squares) / float32(width) + eps))
    for index in range(width):
        y[index] = x[index] * scale * weight[index]


@helper
def _layer_norm(x: Floats, y: Floats, weight: Floats, bias: Floats, width: int, eps: float) -> None:
    total = no_sums()
    for index in range(0, width, LANES):
        total = add_values(total, load_before(x, index, width, 0))
    mean = splat(total_of(total) / float32(width))
    for index in range(0, width, LANES):
        store(y, index, load(x, index) - mean)
    _rms_norm(y, y, weight, width, eps)
    for index in range(width):
        y[index] += bias[index]


class NormArguments(NamedTuple):
    """The arguments of `add_norm`. `update` and `bias` may be null."""

    residual: Floats
    residual_stride: Int
    update: Floats
    update_stride: Int
    y: Floats
    y_stride: Int
    weight: Floats
    bias: Floats
    width: Int
    eps: Float
    replaces_residual: Int


def add_norm(arguments: Any, token: int, scratch: Floats) -> None:
    """Add one token's update to its residual, and write the normalised sum to `y`."""
    a = arguments[0]
    residual, update = advance(a.residual, token * a.residual_stride), advance(a.update, token * a.update_stride)
    y = advance(a.y, token * a.y_stride)
    claim(y, a.width)
    if not is_null(a.update):
        for index in range(0, a.width, LANES):
            store(residual, index, load(residual, index) + load(update, index))
    if is_null(a.bias):
        _rms_norm(residual, y, a.weight, a.width, a.eps)
    else:
        _layer_norm(residual, y, a.weight, a.bias, a.width, a.eps)
    for index in range(0, a.width if a.replaces_residual else 0, LANES):
        store(residual, index, load(y, index))


class RotaryArguments(NamedTuple):
    """The arguments of `rotate_and_cache`. The two norms are null together, or not at all."""

    qkv: Floats
    qkv_stride: Int
    # A block of one head is its keys as [dim, BLOCK_SIZE], then its values as [BLOCK_SIZE, value_stride]. In bfloat16,
    # each two rows of these are interleaved.
    kv: Typed
    kv_head_stride: Int
    value_stride: Int
    positions: Ints
    token_rows: Ints
    table_starts: Ints
    block_ids: Ints
    rope: Floats
    num_query_heads: Int
    num_kv_heads: Int
    dim: Int
    query_norm: Floats
    key_norm: Floats
    eps: Float


def rotate_and_cache(arguments: Any, token: int, scratch: Floats) -> None:
    """Normalise and rotate one token's queries and keys in place, and write its keys and values to the cache."""
    a = arguments[0]
    qkv, position, half = advance(a.qkv, token * a.qkv_stride), a.positions[token], a.dim // 2
    cos, sin = advance(a.rope, position * a.dim), advance(a.rope, position * a.dim + half)
    block_id = a.block_ids[a.table_starts[a.token_rows[token]] + position // BLOCK_SIZE]
    claim(qkv, (a.num_query_heads + a.num_kv_heads) * a.dim)
    for head in range(a.num_query_heads + a.num_kv_heads):
        x = advance(qkv, head * a.dim)
        if not is_null(a.query_norm):
            _rms_norm(x, x, a.query_norm if head < a.num_query_heads else a.key_norm, a.dim, a.eps)
        for index in range(half):
            low, high = x[index], x[half + index]
            x[index] = low * cos[index] - high * sin[index]
            x[half + index] = high * cos[index] + low * sin[index]

    rounded, width = cast_like(a.kv, scratch), a.num_kv_heads * a.dim
    for index in range(0, 2 * width, LANES):
        store_for_cache(rounded, index, load(qkv, a.num_query_heads * a.dim + index))
    slot, step = position % BLOCK_SIZE, inputs_per_step(a.kv)
    for head in range(a.num_kv_heads):
        block = advance(a.kv, head * a.kv_head_stride + block_id * BLOCK_SIZE * (a.dim + a.value_stride))
        keys = advance(block, slot * step)
        values = advance(block, a.dim * BLOCK_SIZE + slot // step * step * a.value_stride + slot % step)
        for index in range(0, a.dim, step):
            for part in range(step):
                keys[index * BLOCK_SIZE + part] = rounded[head * a.dim + index + part]
        for index in range(a.dim):
            values[index * step] = rounded[width + head * a.dim + index]


class TakeArguments(NamedTuple):
    """The arguments of `take_row`."""

    x: Floats
    x_stride: Int
    y: Floats
    y_stride: Int
    rows: Ints
    width: Int
    adds: Int


def take_row(arguments: Any, row: int, scratch: Floats) -> None:
    """Copy or add row `rows[row]` of `x` to that row of `y`. A negative entry changes nothing."""
    a = arguments[0]
    x, y = advance(a.x, a.rows[row] * a.x_stride), advance(a.y, row * a.y_stride)
    for index in range(a.width if a.rows[row] >= 0 else 0):
        y[index] = y[index] + x[index] if a.adds else x[index]
