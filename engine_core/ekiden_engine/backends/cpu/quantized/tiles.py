"""The register tile for int8 inputs: a few rows times one panel, through the runs of one chunk.

A group's term is `(dot - zero * inputs) * scale - minimum * inputs`, where `dot` and `inputs` are exact sums of
integers. An output's sum gains the terms of each run, times that run's input scale. The sums are kept in memory as
[rows, PANEL], since the dots fill the registers.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from ekiden_engine.backends.cpu.instructions import ByteDots, emit_barrier
from ekiden_engine.backends.cpu.quantized.inputs import ROW_WORDS, RUN_WORDS, SCALE_WORD, SUM_WORDS
from ekiden_engine.backends.cpu.quantized.layout import RUN, STEP, Layout
from ekiden_engine.backends.cpu.quantized.runs import Fields, Run, emit_prefetch_run
from ekiden_engine.backends.cpu.target import INT8_DOT, LANES, PANEL
from ekiden_engine.backends.cpu.tiles import emit_for_each_height
from ekiden_engine.backends.cpu.vectors import FLOATS, I64, INTS, emit_load, emit_math, emit_splat, emit_store, emitted

PACKED_ROWS = 4  # With more rows, it pays to unpack the weights first.
UNPACKED_ROWS = 6 if INT8_DOT == "vnni" else 4  # Enough sums to hide an instruction's latency.

# The number of rows, their inputs, their sums, the weights, the first run, the number of runs, where to prefetch packed
# weights, and how many bytes that moves on with each run.
_OPERANDS = (types.int64, None, None, None, types.int64, types.int64, None, types.int64)


@emitted(types.void, *_OPERANDS, takes_types=True)
def packed_tile(b: Any, kinds: list[Any], num_rows: Any, *operands: Any) -> None:
    """Multiply by weights as they are stored."""
    layout = kinds[-2].dtype.layout
    emit_for_each_height(b, num_rows, PACKED_ROWS, lambda height: _emit_runs(b, height, layout, layout, *operands))


@emitted(types.void, *_OPERANDS, takes_types=True)
def unpacked_tile(b: Any, kinds: list[Any], num_rows: Any, *operands: Any) -> None:
    """Multiply by what `unpack_runs` wrote."""
    stored = kinds[-2].dtype.layout
    layout = stored.unpacked()
    emit_for_each_height(b, num_rows, UNPACKED_ROWS, lambda height: _emit_runs(b, height, layout, stored, *operands))


def _emit_runs(b: Any, height: int, layout: Layout, stored: Layout, *operands: Any) -> None:
    x, sums, weights, first, count, ahead, ahead_step = operands
    with cgutils.for_range(b, count) as loop:
        emit_prefetch_run(b, stored, b.gep(ahead, [b.mul(loop.index, ahead_step)]))
        run = Run(b, layout, weights, b.add(first, loop.index))
        rows = [b.gep(x, [b.add(b.mul(loop.index, I64(RUN_WORDS)), I64(row * ROW_WORDS))]) for row in range(height)]
        terms: list[list[Any]] = [[None, None] for _ in rows]
        for start in range(0, RUN, layout.group):
            dots = _emit_dots(b, layout, run, start, rows)
            fields = [run.fields(start, half) for half in range(2)]
            for row, inputs in enumerate(rows):
                total = _emit_word(b, inputs, SUM_WORDS[start, layout.group])
                for half in range(2):
                    terms[row][half] = _emit_term(b, dots[row][half].total(), total, fields[half], terms[row][half])
                if start + layout.group == RUN:
                    _emit_added(b, sums, row, terms[row], _emit_word(b, inputs, SCALE_WORD))


def _emit_word(b: Any, inputs: Any, index: int) -> Any:
    return emit_splat(b, b.load(b.gep(inputs, [I64(index)])))


def _emit_dots(b: Any, layout: Layout, run: Run, start: int, rows: list[Any]) -> list[list[ByteDots]]:
    """Each row's dots with each half of the panel, over the group that begins at input `start` of a run."""
    dots = [[ByteDots(b, layout.lowest, layout.highest) for _ in range(2)] for _ in rows]
    for step in range(start // STEP, (start + layout.group) // STEP):
        numbers = [run.numbers(step, half) for half in range(2)]
        for inputs, pair in zip(rows, dots, strict=True):
            four = b.bitcast(_emit_word(b, inputs, step), INTS)
            for dot, vector in zip(pair, numbers, strict=True):
                dot.add(vector, four)
        emit_barrier(b, [dot.newest for pair in dots for dot in pair])
    return dots


def _emit_term(b: Any, dot: Any, inputs: Any, fields: Fields, earlier: Any) -> Any:
    """A group's term, plus that of any `earlier` group of its run."""
    term = b.sitofp(dot, FLOATS)
    if fields.zero is not None:
        term = emit_math(b, "fma", b.fneg(fields.zero), inputs, term)
    scale = FLOATS(1.0) if fields.scale is None else fields.scale
    term = b.fmul(term, scale) if earlier is None else emit_math(b, "fma", term, scale, earlier)
    return term if fields.minimum is None else emit_math(b, "fma", b.fneg(fields.minimum), inputs, term)


def _emit_added(b: Any, sums: Any, row: int, terms: list[Any], input_scale: Any) -> None:
    for half, term in enumerate(terms):
        place = I64(row * PANEL + half * LANES)
        emit_store(b, sums, place, emit_math(b, "fma", term, input_scale, emit_load(b, sums, place)))
