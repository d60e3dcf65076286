"""Rounds a matmul's inputs to int8, with a scale for each run of each row.

The result is [chunks, rows, CHUNK_RUNS, RUN_WORDS] of 32-bit words, so that a chunk's rows are read straight through. A
run has its 32 bytes, and then as float32 its scale and three sums of those bytes, which zeros and minimums multiply.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ekiden_engine.backends.cpu.compiler import Floats
from ekiden_engine.backends.cpu.instructions import LARGEST_INPUT
from ekiden_engine.backends.cpu.quantized.layout import RUN
from ekiden_engine.backends.cpu.vectors import (
    I8,
    I32,
    I64,
    advance,
    emit_call,
    emit_fold,
    emit_larger,
    emit_part,
    emit_splat,
    emitted,
)

CHUNK_RUNS = 16  # A chunk of a panel stays in the L1 cache while all rows pass.
RUN_WORDS = 12
ROW_WORDS = CHUNK_RUNS * RUN_WORDS
SCALE_WORD = 8
SUM_WORDS = {(0, 32): 9, (0, 16): 10, (16, 16): 11}  # By the first input and the number of inputs.

_FLOAT = ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_FLOAT, RUN), ir.VectorType(I32, RUN)
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits of the sum.


@emitted(types.void, None, types.int64, None)
def _round_run(b: Any, x: Any, num_left: Any, target: Any) -> None:
    """Inputs from `num_left` on count as 0. One that is not finite makes the scale NaN, so that it still shows."""
    is_inside = b.icmp_signed("<", _INTS(list(range(RUN))), emit_splat(b, b.trunc(num_left, I32), RUN))
    values = b.select(is_inside, b.load(b.bitcast(x, _FLOATS.as_pointer()), align=4), _FLOATS(0.0))
    sizes = emit_call(b, f"llvm.fabs.v{RUN}f32", _FLOATS, values)
    peak = emit_larger(b, emit_fold(b, sizes, lambda left, right: emit_larger(b, left, right)), _FLOAT(2.0**-100))
    factor = emit_splat(b, b.fdiv(_FLOAT(LARGEST_INPUT), peak), RUN)
    shifted = emit_call(b, f"llvm.fma.v{RUN}f32", _FLOATS, values, factor, _FLOATS(_ROUNDER))
    codes = b.trunc(b.bitcast(shifted, _INTS), ir.VectorType(I8, RUN))
    b.store(codes, b.bitcast(target, codes.type.as_pointer()), align=4)

    rounded = b.fsub(shifted, _FLOATS(_ROUNDER))
    low, high = (emit_fold(b, emit_part(b, rounded, start, RUN // 2), b.fadd) for start in (0, RUN // 2))
    total = b.fadd(low, high)
    scale = b.fadd(b.fdiv(peak, _FLOAT(LARGEST_INPUT)), b.fmul(total, _FLOAT(0)))
    for word, value in zip((SCALE_WORD, *SUM_WORDS.values()), (scale, total, low, high), strict=True):
        b.store(value, b.gep(target, [I64(word)]))


def round_to_int8(arguments: Any, row: int, scratch: Floats) -> None:
    """Round one row. It takes `RoundingArguments`, whose `y_stride` is that of a chunk."""
    a = arguments[0]
    x, y = advance(a.x, row * a.x_stride), advance(a.y, row * ROW_WORDS)
    for run in range((a.width + RUN - 1) // RUN):
        chunk, place = divmod(run, CHUNK_RUNS)
        _round_run(advance(x, run * RUN), a.width - run * RUN, advance(y, chunk * a.y_stride + place * RUN_WORDS))
