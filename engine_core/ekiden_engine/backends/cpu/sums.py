"""Sums along a row, with the same bits on every CPU.

Whatever the width of a vector, there are 8 running sums. Value i goes to sum i % 8, in order, and then the 8 are
folded.
"""

from typing import Any

from llvmlite import ir
from numba import float32

from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import VECTOR, emit_call, emit_fold, emit_part, emitted, primitive_type

_COUNT = 8
_FLOATS = ir.VectorType(ir.FloatType(), _COUNT)
_SUMS = primitive_type("Sums", _FLOATS)


@emitted(_SUMS)
def no_sums(b: Any) -> Any:
    return _FLOATS([0.0] * _COUNT)


@emitted(_SUMS, _SUMS, VECTOR)
def add_values(b: Any, sums: Any, values: Any) -> Any:
    for start in range(0, LANES, _COUNT):
        sums = b.fadd(sums, emit_part(b, values, start, _COUNT))
    return sums


@emitted(_SUMS, _SUMS, VECTOR)
def add_squares(b: Any, sums: Any, values: Any) -> Any:
    for start in range(0, LANES, _COUNT):
        part = emit_part(b, values, start, _COUNT)
        sums = emit_call(b, f"llvm.fma.v{_COUNT}f32", _FLOATS, part, part, sums)
    return sums


@emitted(float32, _SUMS)
def total_of(b: Any, sums: Any) -> Any:
    return emit_fold(b, sums, b.fadd)
