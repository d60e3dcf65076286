"""The kernels whose task is one token: norm, rotary with the KV write, sums, products and copies."""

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
    """The arguments of `add_norm`. `update`, `weight` and `bias` may be null."""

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
    num_groups: Int
    update_scale: Float
    residual_scale: Float


def add_norm(arguments: Any, token: int, scratch: Floats) -> None:
    """Add one token's update to its residual, and write the normalised sum to `y`."""
    a = arguments[0]
    residual, update = advance(a.residual, token * a.residual_stride), advance(a.update, token * a.update_stride)
    y = advance(a.y, token * a.y_stride)
    claim(y, a.width)
    if not is_null(a.update):
        for index in range(0, a.width, LANES):
            total = load(residual, index) + load(update, index) * splat(a.update_scale)
            store(residual, index, total * splat(a.residual_scale))
    if is_null(a.weight):
        for index in range(0, a.width, LANES):
            store(y, index, load(residual, index))
    elif is_null(a.bias):
        size = a.width // a.num_groups
        for first in range(0, a.width, size):
            _rms_norm(advance(residual, first), advance(y, first), advance(a.weight, first), size, a.eps)
    else:
        _layer_norm(residual, y, a.weight, a.bias, a.width, a.eps)
    for index in range(0, a.width if a.replaces_residual else 0, LANES):
        store(residual, index, load(y, index))


class RotaryArguments(NamedTuple):
    """The arguments of `rotate_and_cache`, with the fields of `Rotation`. Its norms and scales may be null."""

    qkv: Floats
    qkv_stride: Int
    # A block of one head is its keys as [dim, BLOCK_SIZE], then any values as [BLOCK_SIZE, value_stride]. In bfloat16,
    # each two rows of these are interleaved.
    kv: Typed
    kv_head_stride: Int
    kv_block_stride: Int
    table_starts: Ints
    table_stride: Int
    block_ids: Ints
    value_stride: Int  # 0 if values are latent.
    positions: Ints
    token_rows: Ints
    num_query_heads: Int
    num_kv_heads: Int  # 0 if there is nothing to write.
    dim: Int
    rope: Floats
    num_pairs: Int
    first: Int
    gap: Int
    query_norm: Floats
    key_norm: Floats
    value_norm: Floats
    eps: Float
    query_scales: Floats


def rotate_and_cache(arguments: Any, token: int, scratch: Floats) -> None:
    """Normalise and rotate one token's heads in place, and write its keys and values to the cache."""
    a = arguments[0]
    qkv, position = advance(a.qkv, token * a.qkv_stride), a.positions[token]
    cos = advance(a.rope, position * 2 * a.num_pairs)
    sin, num_rotated = advance(cos, a.num_pairs), a.num_query_heads + a.num_kv_heads
    claim(qkv, num_rotated * a.dim)
    for head in range(num_rotated):
        x, norm = advance(qkv, head * a.dim), a.query_norm if head < a.num_query_heads else a.key_norm
        if not is_null(norm):
            _rms_norm(x, x, norm, a.dim, a.eps)
        lows, highs = advance(x, a.first), advance(x, a.first + a.gap)
        for index in range(a.num_pairs):
            low, high = lows[index], highs[index]
            lows[index] = low * cos[index] - high * sin[index]
            highs[index] = high * cos[index] + low * sin[index]
    if not is_null(a.query_scales):
        for index in range(a.num_query_heads * a.dim):
            qkv[index] *= a.query_scales[position]
    if not is_null(a.value_norm):
        for head in range(num_rotated, num_rotated + a.num_kv_heads):
            _rms_norm(advance(qkv, head * a.dim), advance(qkv, head * a.dim), a.value_norm, a.dim, a.eps)
    if a.num_kv_heads:
        _write_to_cache(a, advance(qkv, a.num_query_heads * a.dim), token, cast_like(a.kv, scratch))


@helper
def _write_to_cache(a: Any, keys_and_values: Floats, token: int, rounded: Typed) -> None:
    position, width = a.positions[token], a.num_kv_heads * a.dim
    for index in range(0, 2 * width if a.value_stride else width, LANES):
        store_for_cache(rounded, index, load(keys_and_values, index))
    block_id = a.block_ids[a.table_starts[a.token_rows[token]] + position // BLOCK_SIZE * a.table_stride]
    slot, step = position % BLOCK_SIZE, inputs_per_step(a.kv)
    for head in range(a.num_kv_heads):
        block = advance(a.kv, head * a.kv_head_stride + block_id * a.kv_block_stride)
        keys = advance(block, slot * step)
        values = advance(block, a.dim * BLOCK_SIZE + slot // step * step * a.value_stride + slot % step)
        for index in range(0, a.dim, step):
            for part in range(step):
                keys[index * BLOCK_SIZE + part] = rounded[head * a.dim + index + part]
        for index in range(a.dim if a.value_stride else 0):
            values[index * step] = rounded[width + head * a.dim + index]


class PairArguments(NamedTuple):
    """The arguments of `add_or_multiply`."""

    left: Floats
    left_stride: Int
    right: Floats
    right_stride: Int
    y: Floats
    y_stride: Int
    width: Int
    adds: Int
    is_one_column: Int  # Whether `right` is.


def add_or_multiply(arguments: Any, token: int, scratch: Floats) -> None:
    a = arguments[0]
    left, right = advance(a.left, token * a.left_stride), advance(a.right, token * a.right_stride)
    for index in range(0, a.width, LANES):
        first, second = load(left, index), splat(right[0]) if a.is_one_column else load(right, index)
        store(a.y, token * a.y_stride + index, first + second if a.adds else first * second)


class CopyArguments(NamedTuple):
    """The arguments of `copy_heads`. Each matrix has a stride for its tokens, and one for a token's heads."""

    x: Floats
    x_stride: Int
    x_head_stride: Int
    y: Floats
    y_stride: Int
    y_head_stride: Int
    num_heads: Int
    width: Int


def copy_heads(arguments: Any, token: int, scratch: Floats) -> None:
    a = arguments[0]
    for head in range(a.num_heads):
        x = advance(a.x, token * a.x_stride + head * a.x_head_stride)
        y = advance(a.y, token * a.y_stride + head * a.y_head_stride)
        for index in range(a.width):
            y[index] = x[index]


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
