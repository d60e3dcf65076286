"""A pytest plugin that runs the AVX-512 kernels on AVX2. LLVM splits each vector in two.

The instructions that have no narrower form are written out as Intel's manual defines them. It has VNNI and bfloat16
dot products, unless $WITHOUT_DOTS is set.
"""

import os

from llvmlite import ir

from ekiden_engine.backends.cpu import target

target.INSTRUCTION_SET, target.LANES, target.PANEL, target.TILE_ROWS = "avx512", 16, 32, 12
target.INT8_DOT, target.HAS_BFLOAT16_DOT = ("pairs", False) if os.environ.get("WITHOUT_DOTS") else ("vnni", True)

from ekiden_engine.backends.cpu import instructions  # noqa: E402
from ekiden_engine.backends.cpu.vectors import FLOATS, INTS, emit_call, emit_math, emit_part  # noqa: E402

assert instructions.LANES == 16
ON_AVX2 = {"pmaddubs.w": "pmadd.ub.sw", "pmaddw.d": "pmadd.wd", "pshuf.b": "pshuf.b"}


def vpdpbusd(b, total, unsigned, signed):
    unsigned, signed = b.bitcast(unsigned, INTS), b.bitcast(signed, INTS)
    for shift in map(INTS, (24, 16, 8, 0)):
        total = b.add(total, b.mul(b.lshr(b.shl(unsigned, shift), INTS(24)), b.ashr(b.shl(signed, shift), INTS(24))))
    return total


def dpbf16ps(b, total, x, y):
    """The second of each pair goes first. The real one also flushes subnormals."""
    for widen in (lambda pairs: b.and_(pairs, INTS(-65536)), lambda pairs: b.shl(pairs, INTS(16))):
        total = emit_math(b, "fma", b.bitcast(widen(x), FLOATS), b.bitcast(widen(y), FLOATS), total)
    return total


def emulate(b, name, result, *values):
    short_name = name.split(".", 3)[3].removesuffix(".512")
    if short_name not in ON_AVX2:
        return {"vpdpbusd": vpdpbusd, "dpbf16ps": dpbf16ps}[short_name](b, *values)
    count, half = values[0].type.count // 2, ir.VectorType(result.element, result.count // 2)
    operands = ([emit_part(b, value, start, count) for value in values] for start in (0, count))
    halves = [emit_call(b, f"llvm.x86.avx2.{ON_AVX2[short_name]}", half, *each) for each in operands]
    return instructions._emit_joined(b, *halves)


def barrier(b, sums):
    """The real one asks for registers that this host lacks."""
    b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


instructions.emit_call, instructions.emit_barrier = emulate, barrier
