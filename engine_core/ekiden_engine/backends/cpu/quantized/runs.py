"""Emits the code that reads one run of a packed panel, and the two ways to unpack runs for many rows to share."""

import functools
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ekiden_engine.backends.cpu.instructions import emit_lookup
from ekiden_engine.backends.cpu.quantized.layout import RUN, STEP, VECTOR_BYTES, VECTORS_PER_RUN, Layout
from ekiden_engine.backends.cpu.target import LANES, PANEL
from ekiden_engine.backends.cpu.vectors import (
    FLOATS,
    I8,
    I16,
    I64,
    INTS,
    LINE_BYTES,
    emit_load,
    emit_math,
    emit_prefetch,
    emit_store,
    emitted,
)

_EXPAND_LEAD_BYTES = 2048


class Fields(NamedTuple):
    """What a group's numbers are adjusted by, as float32 vectors. Each is None if the layout has no use for it."""

    zero: Any
    scale: Any
    minimum: Any


class Run:
    """Run number `index` of the panel at `panel`. `half` is one of the panel's two vectors of outputs."""

    def __init__(self, b: Any, layout: Layout, panel: Any, index: Any) -> None:
        self._b = b
        self._layout = layout
        per_block = I64(layout.block_inputs // RUN)
        start = b.mul(b.udiv(index, per_block), I64(layout.block_bytes))
        self._block = b.gep(b.bitcast(panel, I8.as_pointer()), [start])
        self._index_in_block = b.urem(index, per_block)
        codes = b.gep(self._block, [I64(layout.field_offset(len(layout.fields)))])
        self._codes = b.gep(codes, [b.mul(self._index_in_block, I64(layout.run_code_bytes))])

    def numbers(self, step: int, half: int) -> Any:
        """In each lane, the numbers of one output for the four inputs of `step`, as bytes."""
        b, vector = self._b, 2 * step + half
        parts, first, position = [], 0, 0
        for width in self._layout.planes:
            stored, place = divmod(vector, 8 // width)
            words = b.load(self.vector_address(first + stored), align=4)
            if width < 8:
                shift = position - place * width
                words = b.shl(words, INTS(shift)) if shift > 0 else b.lshr(words, INTS(-shift))
                words = b.and_(words, INTS(0x01010101 * (2**width - 1) << position))
            parts.append(words)
            first, position = first + VECTORS_PER_RUN * width // 8, position + width
        codes = functools.reduce(b.or_, parts)
        return emit_lookup(b, self._layout.table, codes) if self._layout.table else codes

    def field(self, role: str, first_input: int, half: int) -> Any:
        """The float32 product of the fields with this role, for the group that has an input. None if there are none."""
        factors = [
            _emit_widened(self._b, self.field_address(index, first_input, half), field.dtype)
            for index, field in enumerate(self._layout.fields)
            if field.role == role
        ]
        return functools.reduce(self._b.fmul, factors) if factors else None

    def fields(self, first_input: int, half: int) -> Fields:
        zero, scale, minimum = (self.field(role, first_input, half) for role in Fields._fields)
        if self._layout.zero:
            constant = FLOATS(float(self._layout.zero))
            zero = constant if zero is None else self._b.fadd(zero, constant)
        return Fields(zero, scale, minimum)

    def vector_address(self, index: int) -> Any:
        return self._b.bitcast(self._b.gep(self._codes, [I64(index * VECTOR_BYTES)]), INTS.as_pointer())

    def field_address(self, index: int, first_input: int, half: int) -> Any:
        b, field = self._b, self._layout.fields[index]
        group = b.udiv(b.add(b.mul(self._index_in_block, I64(RUN)), I64(first_input)), I64(field.group))
        start = self._layout.field_offset(index) + half * LANES * field.dtype.itemsize
        return b.gep(self._block, [b.add(b.mul(group, I64(PANEL * field.dtype.itemsize)), I64(start))])


def emit_prefetch_run(b: Any, layout: Layout, address: Any) -> None:
    """Prefetch as many bytes as a run takes."""
    for offset in range(0, layout.run_bytes, LINE_BYTES):
        emit_prefetch(b, b.gep(b.bitcast(address, I8.as_pointer()), [I64(offset)]))


def _emit_widened(b: Any, address: Any, dtype: torch.dtype) -> Any:
    """Load LANES values of a type that a field may have, as float32."""
    if dtype in (torch.float32, torch.float16, torch.int8):
        element = {4: ir.FloatType(), 2: I16, 1: I8}[dtype.itemsize]
        return emit_load(b, b.bitcast(address, element.as_pointer()), I64(0))
    bits = 8 * dtype.itemsize
    words = b.zext(b.load(b.bitcast(address, ir.VectorType(ir.IntType(bits), LANES).as_pointer()), align=1), INTS)
    if dtype == torch.uint8:
        return b.sitofp(words, FLOATS)
    on_top = b.shl(words, INTS(32 - bits))
    return b.bitcast(on_top, FLOATS) if dtype == torch.bfloat16 else _emit_from_fp8(b, on_top)


def _emit_from_fp8(b: Any, words: Any) -> Any:
    """The E4M3 value in the top byte of each lane. No step is subnormal in float32, which would be slow."""
    magnitude = b.add(b.and_(b.lshr(words, INTS(4)), INTS(0x07F00000)), INTS((127 - 7) << 23))
    if_normal = b.bitcast(magnitude, FLOATS)
    # A subnormal has no leading 1, and twice the scale. This is the smaller of the two just when the exponent is 0.
    if_subnormal = emit_math(b, "fma", if_normal, FLOATS(2.0), FLOATS(-(2.0**-6)))
    value = b.select(b.fcmp_ordered("<", if_subnormal, if_normal), if_subnormal, if_normal)
    return b.bitcast(b.or_(b.bitcast(value, INTS), b.and_(words, INTS(-(2**31)))), FLOATS)


def _emit_number(b: Any, layout: Layout, numbers: Any, place: int) -> Any:
    """One of the four bytes in each lane, as float32."""
    on_top = b.shl(numbers, INTS(24 - 8 * place))
    if layout.is_fp8:
        return _emit_from_fp8(b, on_top)
    return b.sitofp((b.ashr if layout.lowest < 0 else b.lshr)(on_top, INTS(24)), FLOATS)


@emitted(types.void, None, types.int64, types.int64, None, takes_types=True)
def expand_runs(b: Any, kinds: list[Any], panel: Any, first: Any, count: Any, target: Any) -> None:
    """Write the values of some runs to `target`, as [inputs, PANEL] float32."""
    layout = kinds[0].dtype.layout
    with cgutils.for_range(b, count) as loop:
        index = b.add(first, loop.index)
        run, values = Run(b, layout, panel, index), b.gep(target, [b.mul(loop.index, I64(RUN * PANEL))])
        emit_prefetch_run(
            b, layout, b.gep(panel, [b.add(b.mul(index, I64(layout.run_bytes)), I64(_EXPAND_LEAD_BYTES))])
        )
        for half in range(2):
            for start in range(0, RUN, layout.group):
                fields = run.fields(start, half)
                for k in range(start, start + layout.group):
                    if k % STEP == 0:
                        numbers = run.numbers(k // STEP, half)
                    value = _emit_number(b, layout, numbers, k % STEP)
                    for operand, apply in zip(fields, (b.fsub, b.fmul, b.fsub), strict=True):
                        value = value if operand is None else apply(value, operand)
                    emit_store(b, values, I64(k * PANEL + half * LANES), value)


@emitted(types.void, None, types.int64, types.int64, None, takes_types=True)
def unpack_runs(b: Any, kinds: list[Any], panel: Any, first: Any, count: Any, target: Any) -> None:
    """Write some runs to `target`, in the `unpacked` form of their layout."""
    layout = kinds[0].dtype.layout
    unpacked = layout.unpacked()
    with cgutils.for_range(b, count) as loop:
        source, result = Run(b, layout, panel, b.add(first, loop.index)), Run(b, unpacked, target, loop.index)
        for half in range(2):
            for index, field in enumerate(unpacked.fields):
                for start in range(0, RUN, layout.group):
                    address = b.bitcast(result.field_address(index, start, half), FLOATS.as_pointer())
                    b.store(source.field(field.role, start, half), address, align=4)
        for step in range(RUN // STEP):
            for half, numbers in enumerate([source.numbers(step, half) for half in range(2)]):
                b.store(numbers, result.vector_address(2 * step + half), align=4)


@emitted(types.int64, None, takes_types=True)
def run_bytes(b: Any, kinds: list[Any], panel: Any) -> Any:
    """`Layout.run_bytes`, for a kernel."""
    return I64(kinds[0].dtype.layout.run_bytes)
