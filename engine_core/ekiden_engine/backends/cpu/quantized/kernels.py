"""The kernels that read quantized weights: a matmul for each kind of arithmetic, and the embedding lookup.

They take the arguments of their dense kin. A matmul's task is one block of rows and one panel.
"""

from typing import Any

from ekiden_engine.backends.cpu.compiler import Floats, helper
from ekiden_engine.backends.cpu.matmul import finish_row, locate_task, locate_token
from ekiden_engine.backends.cpu.quantized.inputs import CHUNK_RUNS, ROW_WORDS
from ekiden_engine.backends.cpu.quantized.layout import RUN
from ekiden_engine.backends.cpu.quantized.runs import expand_runs, run_bytes, unpack_runs
from ekiden_engine.backends.cpu.quantized.tiles import PACKED_ROWS, UNPACKED_ROWS, packed_tile, unpacked_tile
from ekiden_engine.backends.cpu.target import LANES, PANEL, TILE_ROWS
from ekiden_engine.backends.cpu.tiles import expanded_tile
from ekiden_engine.backends.cpu.vectors import advance, advance_bytes, claim, splat, store

_ROWS_AT_ONCE = 512  # An expert may have any number, and their sums must fit the scratch memory.
_EXPANDED_RUNS = 4
_UNPACKED_FLOATS = CHUNK_RUNS * RUN * PANEL  # More than unpacked runs of either kind take.
_LEAD_BYTES = 4096


@helper
def _start_sums(a: Any, sums: Floats, first_row: int, num_rows: int, panel: int) -> None:
    width = LANES if a.gated else PANEL
    for row in range(num_rows):
        claim(advance(a.y, (first_row + row) * a.y_stride + panel * width), width + LANES)
        store(sums, row * PANEL, splat(0))
        store(sums, row * PANEL + LANES, splat(0))


@helper
def _finish_sums(a: Any, sums: Floats, first_row: int, num_rows: int, panel: int, stored_panel: int) -> None:
    for row in range(num_rows):
        y = advance(a.y, (first_row + row) * a.y_stride + panel * (LANES if a.gated else PANEL))
        finish_row(a, advance(sums, row * PANEL), y, stored_panel * PANEL)


def matmul_in_int8(arguments: Any, task: int, scratch: Floats) -> None:
    """`x` is what `round_to_int8` wrote, and `x_stride` that of its chunks."""
    a = arguments[0]
    start, count, panel, stored_panel = locate_task(a, task)
    weights, sums = advance_bytes(a.weights, stored_panel * a.panel_bytes), advance(scratch, _UNPACKED_FLOATS)
    num_runs, step = (a.num_inputs + RUN - 1) // RUN, run_bytes(weights)
    for first_row in range(start, start + count, _ROWS_AT_ONCE):
        num_rows = min(_ROWS_AT_ONCE, start + count - first_row)
        num_tiles = (num_rows + UNPACKED_ROWS - 1) // UNPACKED_ROWS
        share = (step + num_tiles - 1) // num_tiles
        _start_sums(a, sums, first_row, num_rows, panel)
        for run in range(0, num_runs, CHUNK_RUNS):
            depth = min(CHUNK_RUNS, num_runs - run)
            x = advance(a.x, run // CHUNK_RUNS * a.x_stride + first_row * ROW_WORDS)
            if num_rows <= PACKED_ROWS:
                packed_tile(
                    num_rows, x, sums, weights, run, depth, advance_bytes(weights, run * step + _LEAD_BYTES), step
                )
                continue
            unpack_runs(weights, run, depth, scratch)
            # The tiles share out the prefetch of the next chunk, so that memory is busy for as long as they compute.
            ahead = advance_bytes(weights, (run + CHUNK_RUNS) * step + _LEAD_BYTES)
            for row in range(0, num_rows, UNPACKED_ROWS):
                height, own = min(UNPACKED_ROWS, num_rows - row), advance(sums, row * PANEL)
                unpacked_tile(height, advance(x, row * ROW_WORDS), own, scratch, 0, depth, ahead, share)
                ahead = advance_bytes(ahead, depth * share)
        _finish_sums(a, sums, first_row, num_rows, panel, stored_panel)


def matmul_in_float32(arguments: Any, task: int, scratch: Floats) -> None:
    """It gives the bits that the dense matmul would on the expanded weight, unless there are `scales` for rows."""
    a = arguments[0]
    start, count, panel, stored_panel = locate_task(a, task)
    weights, sums = advance_bytes(a.weights, stored_panel * a.panel_bytes), advance(scratch, _UNPACKED_FLOATS)
    for first_row in range(start, start + count, _ROWS_AT_ONCE):
        num_rows = min(_ROWS_AT_ONCE, start + count - first_row)
        _start_sums(a, sums, first_row, num_rows, panel)
        for k in range(0, a.num_inputs, _EXPANDED_RUNS * RUN):
            depth = min(_EXPANDED_RUNS * RUN, a.num_inputs - k)
            expand_runs(weights, k // RUN, (depth + RUN - 1) // RUN, scratch)
            for row in range(0, num_rows, TILE_ROWS):
                x, own = advance(a.x, (first_row + row) * a.x_stride + k), advance(sums, row * PANEL)
                expanded_tile(min(TILE_ROWS, num_rows - row), x, a.x_stride, own, PANEL, depth, scratch)
        _finish_sums(a, sums, first_row, num_rows, panel, stored_panel)


def embed(arguments: Any, token: int, scratch: Floats) -> None:
    """Copy one token's embedding out of the packed weights, and scale it."""
    a = arguments[0]
    weights, lane, scale = locate_token(a, token)
    for start in range(0, a.width, RUN):
        expand_runs(weights, start // RUN, 1, scratch)
        for k in range(start, min(start + RUN, a.width)):
            a.y[token * a.y_stride + k] = scratch[(k - start) * PANEL + lane] * scale
