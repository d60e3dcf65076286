"""Operands of the bfloat16 dot products. These take values in pairs, so a step of a tile covers two inputs.

A kernel that uses them is compiled for pointers to `BFLOAT16`. The operations here follow their pointer's type, so the
kernel's source is the same as for float32 arithmetic.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from ekiden_engine.backends.cpu.compiler import Floats, Int
from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import (
    FLOATS,
    I16,
    INTS,
    VECTOR,
    advance,
    emit_math,
    emit_store,
    emitted,
    load_before,
    primitive_type,
)

_ELEMENT = ir.LiteralStructType([I16])  # Not a plain 16-bit integer, which stands for float16.
BFLOAT16 = primitive_type("Bfloat16", _ELEMENT)
_FLOAT16_MAX = 65504.0


def is_paired(pointer: Any) -> bool:
    return bool(pointer.type.pointee == _ELEMENT)


@emitted(types.int64, None)
def inputs_per_step(b: Any, pointer: Any) -> Any:
    """How many inputs a tile takes at a time, when it multiplies them by what `pointer` points to."""
    return ir.IntType(64)(2 if is_paired(pointer) else 1)


def _emit_rounded(b: Any, x: Any) -> Any:
    """The bits of the nearest bfloat16 to each lane, with ties to even."""
    bits = b.bitcast(x, INTS)
    is_odd = b.and_(b.lshr(bits, INTS(16)), INTS(1))
    return b.trunc(b.lshr(b.add(b.add(bits, INTS(0x7FFF)), is_odd), INTS(16)), ir.VectorType(I16, LANES))


def _emit_store_halves(b: Any, target: Any, index: Any, halves: Any) -> None:
    b.store(halves, b.bitcast(b.gep(b.bitcast(target, I16.as_pointer()), [index]), halves.type.as_pointer()), align=2)


def _emit_store_rounded(b: Any, target: Any, index: Any, values: Any) -> None:
    _emit_store_halves(b, target, index, _emit_rounded(b, values))


_store_rounded = emitted(types.void, None, types.int64, VECTOR)(_emit_store_rounded)


@emitted(types.void, None, types.int64, VECTOR, None)
def store_inputs(b: Any, target: Any, index: Any, values: Any, other_operand: Any) -> None:
    """Store a vector of a tile's inputs, from input `index` on, in the type that goes with its other operand."""
    (_emit_store_rounded if is_paired(other_operand) else emit_store)(b, target, index, values)


@emitted(types.void, None, types.int64, VECTOR)
def store_for_cache(b: Any, target: Any, index: Any, x: Any) -> None:
    """Store `x` in the type of a cache, which is float16 or bfloat16, clamped to float16's finite range.

    An infinity in the cache would reach even the rows that give it no weight.
    """
    x = emit_math(b, "maxnum", emit_math(b, "minnum", x, FLOATS(_FLOAT16_MAX)), FLOATS(-_FLOAT16_MAX))
    halves = _emit_rounded(b, x) if is_paired(target) else b.fptrunc(x, ir.VectorType(ir.HalfType(), LANES))
    _emit_store_halves(b, target, index, halves)


class RoundingArguments(NamedTuple):
    """The arguments of a kernel that rounds a matmul's inputs."""

    x: Floats
    x_stride: Int
    y: Floats
    y_stride: Int
    width: Int


def round_to_bfloat16(arguments: Any, row: int, scratch: Floats) -> None:
    a = arguments[0]
    x, y = advance(a.x, row * a.x_stride), advance(a.y, row * a.y_stride)
    for index in range(0, a.width, LANES):
        _store_rounded(y, index, load_before(x, index, a.width, 0))
