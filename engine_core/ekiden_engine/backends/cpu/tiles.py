"""The register tile, which does every multiply-add in the matmuls and in attention.

A tile computes up to TILE_ROWS rows of one panel of outputs. Vectors run along the outputs, and each output adds
its products in index order, so its bits depend on neither the tile's height nor its other rows.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ekiden_engine.backends.cpu.target import BLOCK_SIZE, INSTRUCTION_SET, LANES, PANEL, TILE_ROWS
from ekiden_engine.backends.cpu.vectors import (
    FLOATS,
    I32,
    INTS,
    emit_load,
    emit_math,
    emit_prefetch,
    emit_splat,
    emit_store,
    emitted,
)

# A matrix is stored as this many planes, with input k in plane k % PLANES. Reading several places at once keeps
# more cache misses in flight than one straight run does, which is worth a fifth of the bandwidth on Zen 5.
# On Zen 3, two planes are up to a seventh faster than four.
PLANES = 4 if INSTRUCTION_SET == "avx512" else 2

_UNROLL = 2
_TWIN_LEAD_BYTES = 512
_I64 = ir.IntType(64)
# Every tile starts with: number of rows, x, its stride, y, its stride, and the length of the sums.
_OPERANDS = (types.int64, None, types.int64, None, types.int64, types.int64)

# With this few rows, each sum waits for the one before it, so a tile takes two panels to keep more in flight.
TWIN_ROWS = TILE_ROWS // 3

# Given the number of a group of inputs and a place in it, gives the vectors that the input there multiplies.
_LoadStep = Callable[[Any, Any], list[Any]]


def _emit_tile(
    b: Any, operands: tuple[Any, ...], load_step: _LoadStep, group: int, max_rows: int = TILE_ROWS, width: int = 2
) -> None:
    """y[row] = the sum over k of x[row, k] * `width` vectors, with a loop of its own for each height."""
    done = b.append_basic_block()
    switch = b.switch(operands[0], done)
    for height in range(1, max_rows + 1):
        switch.add_case(height, case := b.append_basic_block())
        b.position_at_end(case)
        _emit_rows(b, height, width, operands, load_step, group)
        b.branch(done)
    b.position_at_end(done)


def _emit_rows(b: Any, height: int, width: int, operands: tuple[Any, ...], load_step: _LoadStep, group: int) -> None:
    _, x, x_stride, y, y_stride, depth = operands
    rows = [b.gep(x, [b.mul(x_stride, _I64(row))]) for row in range(height)]
    sums = [[cgutils.alloca_once_value(b, FLOATS([0.0] * LANES)) for _ in range(width)] for _ in rows]

    def add_products(index: Any, place: Any) -> None:
        vectors, k = load_step(index, place), b.add(b.mul(index, _I64(group)), place)
        for row, totals in zip(rows, sums, strict=True):
            value = emit_splat(b, b.load(b.gep(row, [k])))
            for vector, total in zip(vectors, totals, strict=True):
                b.store(emit_math(b, "fma", value, vector, b.load(total)), total)
        _emit_barrier(b, [total for totals in sums for total in totals])

    num_groups = b.udiv(depth, _I64(group))
    with cgutils.for_range(b, num_groups) as loop:
        for place in range(group):
            add_products(loop.index, _I64(place))
    with cgutils.for_range(b, b.urem(depth, _I64(group))) as loop:
        add_products(num_groups, loop.index)
    for row, totals in enumerate(sums):
        for index, total in enumerate(totals):
            emit_store(b, y, b.add(b.mul(y_stride, _I64(row)), _I64(index * LANES)), b.load(total))


def _emit_barrier(b: Any, sums: list[Any]) -> None:
    """No instruction, but it needs the sums in registers. LLVM would otherwise hoist loads until the sums spill."""
    if INSTRUCTION_SET != "neon":
        signature = ir.FunctionType(ir.VoidType(), [FLOATS] * len(sums))
        b.asm(signature, "", "v," * len(sums) + "~{memory}", [b.load(each) for each in sums], side_effect=True)


def _emit_pair(b: Any, values: Any, offset: Any) -> list[Any]:
    return [emit_load(b, values, b.add(offset, _I64(half * LANES))) for half in range(2)]


def _emit_weights(b: Any, panel: Any, k: Any) -> list[Any]:
    """The k-th weights of a panel in one plane. In bfloat16, each 32-bit lane holds one weight of each vector."""
    if panel.type.pointee != I32:
        return _emit_pair(b, panel, b.mul(k, _I64(PANEL)))
    pairs = b.load(b.gep(b.bitcast(panel, INTS.as_pointer()), [k]), align=4)
    halves = b.shl(pairs, INTS([16] * LANES)), b.and_(pairs, INTS([-65536] * LANES))
    return [b.bitcast(half, FLOATS) for half in halves]


def _emit_advance_bytes(b: Any, pointer: Any, count: Any) -> Any:
    return b.bitcast(b.gep(b.bitcast(pointer, ir.IntType(8).as_pointer()), [count]), pointer.type)


advance_bytes = emitted(None, None, types.int64)(_emit_advance_bytes)


@emitted(types.void, None, types.int64, None)
def unpack_weights(b: Any, panel: Any, k: Any, target: Any) -> None:
    for half, vector in enumerate(_emit_weights(b, panel, k)):
        emit_store(b, target, _I64(half * LANES), vector)


@emitted(types.void, *_OPERANDS, None, types.int64, None, types.int64)
def weight_tile(b: Any, *values: Any) -> None:
    """Multiply by a panel of weights, while prefetching each plane from `ahead`, in steps of `ahead_step` bytes."""
    panel, plane_bytes, ahead, ahead_step = values[6:]

    def load_step(index: Any, plane: Any) -> list[Any]:
        plane_offset = b.mul(plane, plane_bytes)
        emit_prefetch(b, _emit_advance_bytes(b, ahead, b.add(plane_offset, b.mul(index, ahead_step))))
        return _emit_weights(b, _emit_advance_bytes(b, panel, plane_offset), index)

    _emit_tile(b, values[:6], load_step, PLANES)


@emitted(types.void, *_OPERANDS, None, None, types.int64)
def twin_tile(b: Any, *values: Any) -> None:
    """Multiply up to TWIN_ROWS rows by two panels."""
    *panels, plane_bytes = values[6:]
    step_bytes = PANEL * (2 if panels[0].type.pointee == I32 else _bytes_of(panels[0].type.pointee))

    def load_step(index: Any, plane: Any) -> list[Any]:
        vectors = []
        for panel in panels:
            start = _emit_advance_bytes(b, panel, b.mul(plane, plane_bytes))
            emit_prefetch(
                b, _emit_advance_bytes(b, start, b.add(b.mul(index, _I64(step_bytes)), _I64(_TWIN_LEAD_BYTES)))
            )
            vectors += _emit_weights(b, start, index)
        return vectors

    _emit_tile(b, values[:6], load_step, PLANES, TWIN_ROWS, width=4)


def _bytes_of(element: Any) -> int:
    return element.width // 8 if isinstance(element, ir.IntType) else 4


@emitted(types.void, *_OPERANDS, None, None)
def key_tile(b: Any, *values: Any) -> None:
    """Multiply by the keys of PANEL positions: two vectors, each within a block stored as [dim, BLOCK_SIZE]."""

    def load_step(index: Any, place: Any) -> list[Any]:
        k = b.add(b.mul(index, _I64(_UNROLL)), place)
        return [emit_load(b, keys, b.mul(k, _I64(BLOCK_SIZE))) for keys in values[6:]]

    _emit_tile(b, values[:6], load_step, _UNROLL)


@emitted(types.void, *_OPERANDS, None, None)
def value_tile(b: Any, *values: Any) -> None:
    """Multiply by PANEL dimensions of the values. Those of position k start at `cache[offsets[k]]`."""
    cache, offsets = values[6:]

    def load_step(index: Any, place: Any) -> list[Any]:
        return _emit_pair(b, cache, b.load(b.gep(offsets, [b.add(b.mul(index, _I64(_UNROLL)), place)])))

    _emit_tile(b, values[:6], load_step, _UNROLL)
