"""The instructions that each kind of CPU names in its own way: dot products, and looking bytes up in a table.

Operands are vectors of LANES 32-bit words, whatever they hold.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir

from ekiden_engine.backends.cpu.target import INSTRUCTION_SET, INT8_DOT, LANES
from ekiden_engine.backends.cpu.vectors import FLOATS, I8, I16, I32, INTS, emit_call, emit_part

BYTES, SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
LARGEST_INPUT = 127
_LARGEST_SHORT = 32767
_NEON_LANES = 4
_NEON_BYTES = ir.VectorType(I8, 4 * _NEON_LANES)


def number_bias(lowest: int, highest: int) -> int:
    """What to add to a weight's numbers, which lie in this range, so that they are bytes that suit `ByteDots`.

    x86 multiplies unsigned by signed bytes, but without VNNI, the sum of two products must fit 16 bits.
    """
    if INT8_DOT == "vnni" or highest - lowest <= 127:
        return -lowest
    return -128 if highest > 127 else 0


class ByteDots:
    """Emits the exact sums of int8 inputs times a weight's numbers, with four products for each lane in each step.

    The numbers lie from `lowest` to `highest`, after `number_bias`.
    """

    def __init__(self, b: Any, lowest: int, highest: int) -> None:
        self._b = b
        self._is_signed = lowest < 0
        # Without VNNI, pairs of products are added in 16 bits for as long as they cannot overflow.
        self._steps_in_shorts = _LARGEST_SHORT // (2 * LARGEST_INPUT * max(highest, -lowest))
        self._total: Any = None
        self._shorts: Any = None
        self._num_steps = 0

    def add(self, numbers: Any, inputs: Any) -> None:
        b = self._b
        total = INTS([0] * LANES) if self._total is None else self._total
        if INT8_DOT == "sdot":
            self._total = _emit_on_halves(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", total, numbers, inputs)
        elif INT8_DOT == "vnni":
            kind = BYTES if binding.llvm_version_info[0] >= 22 else INTS
            operands = total, b.bitcast(numbers, kind), b.bitcast(inputs, kind)
            self._total = emit_call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, *operands)
        else:
            self._add_pairs(b.bitcast(numbers, BYTES), b.bitcast(inputs, BYTES))

    @property
    def newest(self) -> Any:
        """The vector that the last step added to."""
        return self._total if self._shorts is None else self._shorts

    def total(self) -> Any:
        if self._shorts is not None:
            self._widen()
        return self._total

    def _add_pairs(self, numbers: Any, inputs: Any) -> None:
        b = self._b
        if self._is_signed:
            numbers, inputs = _emit_with_sign_of(b, numbers, numbers), _emit_with_sign_of(b, inputs, numbers)
        pairs = emit_call(b, _x86_name("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"), SHORTS, numbers, inputs)
        self._shorts = pairs if self._shorts is None else b.add(self._shorts, pairs)
        self._num_steps += 1
        if self._num_steps == self._steps_in_shorts:
            self._widen()

    def _widen(self) -> None:
        b, name = self._b, _x86_name("avx2.pmadd.wd", "avx512.pmaddw.d.512")
        words = emit_call(b, name, INTS, self._shorts, SHORTS([1] * SHORTS.count))
        self._total = words if self._total is None else b.add(self._total, words)
        self._shorts, self._num_steps = None, 0


def emit_pair_dots(b: Any, x: Any, y: Any, sums: Any) -> Any:
    """Add two products of bfloat16 values to each lane of `sums`.

    llvmlite has no type for bfloat16, so these are the intrinsics' older forms, which LLVM upgrades as it reads them.
    """
    if INSTRUCTION_SET == "neon":
        return _emit_on_halves(b, "llvm.aarch64.neon.bfdot.v4f32.v16i8", sums, x, y)
    return emit_call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, b.bitcast(x, INTS), b.bitcast(y, INTS))


def emit_lookup(b: Any, table: Sequence[int], codes: Any) -> Any:
    """Replace each byte of `codes`, which is under 16, with its entry in `table`."""
    if INSTRUCTION_SET == "neon":
        parts = [b.bitcast(part, _NEON_BYTES) for part in _emit_halves(b, codes)]
        entries = _NEON_BYTES(list(table))
        found = [emit_call(b, "llvm.aarch64.neon.tbl1.v16i8", _NEON_BYTES, entries, part) for part in parts]
        return b.bitcast(_emit_joined(b, *found), INTS)
    entries = BYTES(list(table) * (BYTES.count // len(table)))
    name = _x86_name("avx2.pshuf.b", "avx512.pshuf.b.512")
    return b.bitcast(emit_call(b, name, BYTES, entries, b.bitcast(codes, BYTES)), INTS)


def emit_barrier(b: Any, sums: list[Any]) -> None:
    """Emit a compiler barrier that needs the sums in registers, and costs no instruction.

    LLVM would otherwise hoist loads until the sums spill.
    """
    if INSTRUCTION_SET != "neon":
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in sums])
        b.asm(signature, "", "v," * len(sums) + "~{memory}", sums, side_effect=True)


def _x86_name(on_avx2: str, on_avx512: str) -> str:
    return f"llvm.x86.{on_avx2 if INSTRUCTION_SET == 'avx2' else on_avx512}"


def _emit_with_sign_of(b: Any, values: Any, signs: Any) -> Any:
    """Negate the bytes of `values` where `signs` is negative. Where it is 0, the result may be 0."""
    if INSTRUCTION_SET == "avx2":
        return emit_call(b, "llvm.x86.avx2.psign.b", BYTES, values, signs)
    zeros = BYTES([0] * BYTES.count)
    return b.select(b.icmp_signed("<", signs, zeros), b.sub(zeros, values), values)


def _emit_on_halves(b: Any, name: str, sums: Any, x: Any, y: Any) -> Any:
    """One of NEON's dot products, on each of a vector's two registers."""
    halves = zip(*(_emit_halves(b, each) for each in (sums, x, y)), strict=True)
    results = [
        emit_call(b, name, total.type, total, b.bitcast(left, _NEON_BYTES), b.bitcast(right, _NEON_BYTES))
        for total, left, right in halves
    ]
    return _emit_joined(b, *results)


def _emit_halves(b: Any, vector: Any) -> list[Any]:
    return [emit_part(b, vector, start, _NEON_LANES) for start in (0, _NEON_LANES)]


def _emit_joined(b: Any, low: Any, high: Any) -> Any:
    count = 2 * low.type.count
    return b.shuffle_vector(low, high, ir.VectorType(I32, count)(list(range(count))))
