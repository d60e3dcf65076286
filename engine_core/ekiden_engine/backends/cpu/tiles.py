"""The register tile, which does every multiply-add in the matmuls and in attention.

A tile computes up to TILE_ROWS rows of one panel of outputs. Vectors run along the outputs, and each output adds
its products in index order, so its bits depend on neither the tile's height nor its other rows.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ekiden_engine.backends.cpu.target import INSTRUCTION_SET, LANES, PANEL, TILE_ROWS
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
from ekiden_engine.cache.layout import BLOCK_SIZE

# A matrix is stored as this many planes, with input k in plane k % PLANES. Reading several places at once keeps
# more cache misses in flight than one straight run does, which is worth a fifth of the bandwidth on Zen 5.
# On Zen 3, two planes are up to a seventh faster than four.
PLANES = 4 if INSTRUCTION_SET == "avx512" else 2

_UNROLL = 2
_ROWS_PER_CURSOR = 3  # An x86 address can add a stride, or twice that, for nothing.
_TWIN_LEAD_BYTES = 512
_I64 = ir.IntType(64)
# Every tile starts with: number of rows, x, its stride, y, its stride, and the length of the sums.
_OPERANDS = (types.int64, None, types.int64, None, types.int64, types.int64)

# With this few rows, each sum waits for the one before it, so a tile takes two panels to keep more in flight.
TWIN_ROWS = TILE_ROWS // 3

# Gives the vectors that an input multiplies, from its place in its group and the cursors at that group's start.
_LoadStep = Callable[..., list[Any]]
# A pointer, and the bytes by which it moves for each group of inputs.
_Cursor = tuple[Any, Any]


def _emit_tile(
    b: Any,
    operands: tuple[Any, ...],
    cursors: list[_Cursor],
    load_step: _LoadStep,
    group: int,
    max_rows: int = TILE_ROWS,
    width: int = 2,
) -> None:
    """Emit the code of a tile: y[row] = the sum over k of x[row, k] * the `width` vectors that `load_step` gives.

    Each number of rows gets a loop of its own, and a switch chooses among them at run time.
    """
    done = b.append_basic_block()
    switch = b.switch(operands[0], done)
    for height in range(1, max_rows + 1):
        switch.add_case(height, case := b.append_basic_block())
        b.position_at_end(case)
        _emit_rows(b, height, width, operands, cursors, load_step, group)
        b.branch(done)
    b.position_at_end(done)


def _emit_rows(
    b: Any, height: int, width: int, operands: tuple[Any, ...], given: list[_Cursor], load_step: _LoadStep, group: int
) -> None:
    """Emit the loop for a tile of exactly `height` rows.

    It takes `group` inputs at a time, and then the rest one by one.
    """
    _, x, x_stride, y, y_stride, depth = operands
    offsets = [b.mul(x_stride, _I64(row)) for row in range(height)]
    of_x = [(b.gep(x, [offset]), _I64(4 * group)) for offset in offsets[::_ROWS_PER_CURSOR]]
    cursors = [(cgutils.alloca_once_value(b, pointer), step) for pointer, step in of_x + given]
    sums = [[cgutils.alloca_once_value(b, FLOATS([0.0] * LANES)) for _ in range(width)] for _ in offsets]

    def add_products(place: Any) -> None:
        pointers = [b.load(cursor) for cursor, _ in cursors]
        vectors = load_step(place, *pointers[len(of_x) :])
        for row, totals in enumerate(sums):
            inputs = b.gep(pointers[row // _ROWS_PER_CURSOR], [offsets[row % _ROWS_PER_CURSOR]])
            value = emit_splat(b, b.load(b.gep(inputs, [place])))
            for vector, total in zip(vectors, totals, strict=True):
                b.store(emit_math(b, "fma", value, vector, b.load(total)), total)
        _emit_barrier(b, [total for totals in sums for total in totals])

    with cgutils.for_range(b, b.udiv(depth, _I64(group))):
        for place in range(group):
            add_products(_I64(place))
        for cursor, step in cursors:
            b.store(_emit_opaque(b, _emit_advance_bytes(b, b.load(cursor), step)), cursor)
    with cgutils.for_range(b, b.urem(depth, _I64(group))) as loop:
        add_products(loop.index)
    for row, totals in enumerate(sums):
        for index, total in enumerate(totals):
            emit_store(b, y, b.add(b.mul(y_stride, _I64(row)), _I64(index * LANES)), b.load(total))


def _emit_opaque(b: Any, pointer: Any) -> Any:
    """The same pointer, with its origin hidden. LLVM would otherwise derive each address from the last, and spill."""
    return b.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


def _emit_barrier(b: Any, sums: list[Any]) -> None:
    """Emit a compiler barrier that needs the sums in registers, and costs no instruction.

    LLVM would otherwise hoist loads until the sums spill.
    """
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
    """Widen the k-th weights of a panel in one plane to PANEL float32 values at `target`."""
    for half, vector in enumerate(_emit_weights(b, panel, k)):
        emit_store(b, target, _I64(half * LANES), vector)


@emitted(types.void, *_OPERANDS, None, types.int64, None, types.int64)
def weight_tile(b: Any, *values: Any) -> None:
    """Multiply by a panel of weights, while prefetching each plane from `ahead`, in steps of `ahead_step` bytes."""
    panel, plane_bytes, ahead, ahead_step = values[6:]

    def load_step(plane: Any, panel: Any, ahead: Any) -> list[Any]:
        plane_offset = b.mul(plane, plane_bytes)
        emit_prefetch(b, _emit_advance_bytes(b, ahead, plane_offset))
        return _emit_weights(b, _emit_advance_bytes(b, panel, plane_offset), _I64(0))

    _emit_tile(b, values[:6], [(panel, _step_bytes(panel)), (ahead, ahead_step)], load_step, PLANES)


@emitted(types.void, *_OPERANDS, None, None, types.int64)
def twin_tile(b: Any, *values: Any) -> None:
    """Multiply up to TWIN_ROWS rows by two panels."""
    *panels, plane_bytes = values[6:]

    def load_step(plane: Any, *panels: Any) -> list[Any]:
        vectors = []
        for panel in panels:
            start = _emit_advance_bytes(b, panel, b.mul(plane, plane_bytes))
            emit_prefetch(b, _emit_advance_bytes(b, start, _I64(_TWIN_LEAD_BYTES)))
            vectors += _emit_weights(b, start, _I64(0))
        return vectors

    _emit_tile(b, values[:6], [(panel, _step_bytes(panel)) for panel in panels], load_step, PLANES, TWIN_ROWS, width=4)


def _step_bytes(panel: Any) -> Any:
    """The size of one input's weights in a panel. A 32-bit integer holds two in bfloat16."""
    element = panel.type.pointee
    return _I64(PANEL * (min(2, element.width // 8) if isinstance(element, ir.IntType) else 4))


@emitted(types.void, *_OPERANDS, None, None)
def key_tile(b: Any, *values: Any) -> None:
    """Multiply by the keys of PANEL positions: two vectors, each within a block stored as [dim, BLOCK_SIZE].

    Meanwhile it prefetches those blocks' values, which follow the keys.
    """
    to_values = b.mul(values[5], _I64(BLOCK_SIZE))

    def load_step(place: Any, *vectors: Any) -> list[Any]:
        for keys in vectors[: PANEL // BLOCK_SIZE] if _is_first(place) else ():
            emit_prefetch(b, b.gep(keys, [to_values]))
        return [emit_load(b, keys, b.mul(place, _I64(BLOCK_SIZE))) for keys in vectors]

    _emit_tile(b, values[:6], [(keys, _I64(2 * _UNROLL * BLOCK_SIZE)) for keys in values[6:]], load_step, _UNROLL)


@emitted(types.void, *_OPERANDS, None, None, None, None)
def value_tile(b: Any, *values: Any) -> None:
    """Multiply by PANEL dimensions of the values. Those of position k start at `cache[offsets[k]]`.

    Meanwhile it prefetches `ahead[ahead_offsets[k]]`.
    """
    cache, ahead, *tables = values[6:]

    def load_step(place: Any, offsets: Any, ahead_offsets: Any) -> list[Any]:
        if _is_first(place) or PANEL > BLOCK_SIZE:
            emit_prefetch(b, b.gep(ahead, [b.load(b.gep(ahead_offsets, [place]))]))
        return _emit_pair(b, cache, b.load(b.gep(offsets, [place])))

    _emit_tile(b, values[:6], [(table, _I64(8 * _UNROLL)) for table in tables], load_step, _UNROLL)


def _is_first(place: Any) -> bool:
    """Whether this is the first input of an unrolled group.

    Where an input reads half of a cache line, only the first prefetches, since one prefetch serves two.
    """
    return isinstance(place, ir.Constant) and place.constant == 0
