"""Operands of the bfloat16 dot products. These take values in pairs, so a step of a tile covers two inputs.

A kernel that uses them is compiled for pointers to `BFLOAT16`. The operations here follow their pointer's type, so the
kernel's source is the same as for float32 arithmetic.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import float32, types

from ekiden_engine.backends.cpu.compiler import Floats, Int
from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import (
    I16,
    I32,
    VECTOR,
    advance,
    emit_call,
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
    """The bits of the nearest bfloat16, with ties to even. `x` is a float32 or a vector of them."""
    is_vector = isinstance(x.type, ir.VectorType)
    words, shorts = (ir.VectorType(each, LANES) if is_vector else each for each in (I32, I16))
    bits = b.bitcast(x, words)
    is_odd = b.and_(b.lshr(bits, words(16)), words(1))
    return b.trunc(b.lshr(b.add(b.add(bits, words(0x7FFF)), is_odd), words(16)), shorts)


def _emit_store_rounded(b: Any, target: Any, index: Any, values: Any) -> None:
    rounded = _emit_rounded(b, values)
    b.store(rounded, b.bitcast(b.gep(b.bitcast(target, I16.as_pointer()), [index]), rounded.type.as_pointer()), align=2)


_store_rounded = emitted(types.void, None, types.int64, VECTOR)(_emit_store_rounded)


@emitted(types.void, None, types.int64, VECTOR, None)
def store_inputs(b: Any, target: Any, index: Any, values: Any, other_operand: Any) -> None:
    """Store a vector of a tile's inputs, from input `index` on, in the type that goes with its other operand."""
    (_emit_store_rounded if is_paired(other_operand) else emit_store)(b, target, index, values)


@emitted(types.void, None, types.int64, float32)
def store_in_cache(b: Any, cache: Any, index: Any, x: Any) -> None:
    """Store `x` as a float16 or a bfloat16, clamped to float16's finite range.

    An infinity in the cache would reach even the rows that give it no weight.
    """
    for name, bound in (("minnum", _FLOAT16_MAX), ("maxnum", -_FLOAT16_MAX)):
        x = emit_call(b, f"llvm.{name}.f32", x.type, x, x.type(bound))
    bits = _emit_rounded(b, x) if is_paired(cache) else b.bitcast(b.fptrunc(x, ir.HalfType()), I16)
    b.store(bits, b.gep(b.bitcast(cache, I16.as_pointer()), [index]))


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
