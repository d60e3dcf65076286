"""The kernels that read packed weights: the matmul, with its bias and gate, and the embedding lookup."""

from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from ekiden_engine.backends.cpu.compiler import Floats, Int, Ints, Weights, helper
from ekiden_engine.backends.cpu.target import LANES, PANEL, TILE_ROWS
from ekiden_engine.backends.cpu.tiles import PLANES, advance_bytes, unpack_weights, weight_tile
from ekiden_engine.backends.cpu.vectors import (
    Vector,
    advance,
    exp_nonpositive,
    is_null,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)

# What a kernel's weight pointer points to, which tells the tile how to widen it.
WEIGHT_TYPES = {torch.bfloat16: types.uint32, torch.float16: types.uint16, torch.float32: types.float32}


_NEAR_PREFETCH_BYTES = 1024


def pack_panels(weight: Tensor, target: Tensor) -> None:
    """[panels * PANEL, depth * PLANES] to [PLANES, panels, depth, PANEL]."""
    _, num_panels, depth, _ = target.shape
    source = weight.view(num_panels, 2, LANES, depth, PLANES)
    if weight.dtype == torch.bfloat16:
        target.view(PLANES, num_panels, depth, LANES, 2).copy_(source.permute(4, 0, 3, 2, 1))
    else:
        target.view(PLANES, num_panels, depth, 2, LANES).copy_(source.permute(4, 0, 3, 1, 2))


class MatmulArguments(NamedTuple):
    x: Floats
    x_stride: Int
    y: Floats
    y_stride: Int
    weights: Weights
    plane_bytes: Int
    panel_bytes: Int  # Within one plane.
    bias: Floats
    gated: Int  # A gated panel holds one vector of gates and the matching vector of up-projections.
    num_rows: Int
    num_inputs: Int
    num_panels: Int
    rows_per_task: Int


@helper
def _silu(x: Vector) -> Vector:
    zero, one = splat(0), splat(1)
    decay = exp_nonpositive(zero - maximum(x, zero - x))
    return x * where_at_least(x, zero, one, decay) / (one + decay)


def matmul(arguments: Any, task: int, scratch: Floats) -> None:
    """A task is one panel for one block of rows. A thread's consecutive tasks keep those rows in its cache."""
    a = arguments[0]
    row_block, panel = divmod(task, a.num_panels)
    first_row = row_block * a.rows_per_task
    num_rows = min(a.rows_per_task, a.num_rows - first_row)
    num_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
    weights = advance_bytes(a.weights, panel * a.panel_bytes)
    # The tiles share out the prefetch of the next panel, so that memory is busy for as long as they compute.
    depth = (a.num_inputs + PLANES - 1) // PLANES
    ahead_step = (a.panel_bytes // depth + num_tiles - 1) // num_tiles
    lead = a.panel_bytes if num_tiles > 1 else _NEAR_PREFETCH_BYTES

    for tile in range(num_tiles):
        row = first_row + tile * num_rows // num_tiles
        height = first_row + (tile + 1) * num_rows // num_tiles - row
        sums, stride = (scratch, PANEL) if a.gated else (advance(a.y, row * a.y_stride + panel * PANEL), a.y_stride)
        ahead = advance_bytes(weights, lead + tile * ahead_step * depth)
        x = advance(a.x, row * a.x_stride)
        weight_tile(height, x, a.x_stride, sums, stride, a.num_inputs, weights, a.plane_bytes, ahead, ahead_step)
        if not is_null(a.bias):
            for index in range(height):
                for lane in range(0, PANEL, LANES):
                    at = index * stride + lane
                    store(sums, at, load(sums, at) + load(a.bias, panel * PANEL + lane))
        if a.gated:
            for index in range(height):
                gated = _silu(load(sums, index * PANEL)) * load(sums, index * PANEL + LANES)
                store(a.y, (row + index) * a.y_stride + panel * LANES, gated)


class EmbedArguments(NamedTuple):
    token_ids: Ints
    drawn: Ints
    y: Floats
    y_stride: Int
    weights: Weights
    plane_bytes: Int
    panel_bytes: Int  # Within one plane.
    width: Int


def embed(arguments: Any, token: int, scratch: Floats) -> None:
    a = arguments[0]
    token_id = a.token_ids[token]
    panel, lane = divmod(token_id if token_id >= 0 else max(0, a.drawn[-1 - token_id]), PANEL)
    weights = advance_bytes(a.weights, panel * a.panel_bytes)
    for k in range(a.width):
        unpack_weights(advance_bytes(weights, k % PLANES * a.plane_bytes), k // PLANES, scratch)
        a.y[token * a.y_stride + k] = scratch[lane]
