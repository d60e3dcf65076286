"""The kernels that read dense weights: the matmul, with its bias and gate, and the embedding lookup."""

from typing import Any, NamedTuple

from ekiden_engine.backends.cpu.activations import CLAMPED_SILU, NONE, activate, clamp
from ekiden_engine.backends.cpu.compiler import Float, Floats, Int, Ints, Typed, helper
from ekiden_engine.backends.cpu.target import LANES, PANEL, TILE_ROWS
from ekiden_engine.backends.cpu.tiles import PLANES, twin_tile, unpack_weights, weight_tile
from ekiden_engine.backends.cpu.vectors import advance, advance_bytes, claim, is_null, load, splat, store

_NEAR_PREFETCH_BYTES = 1024


class MatmulArguments(NamedTuple):
    """The arguments of every matmul kernel. `scales`, `bias` and `expert_starts` may be null."""

    x: Floats
    x_stride: Int
    y: Floats
    y_stride: Int
    weights: Typed
    plane_bytes: Int
    panel_bytes: Int  # Within one plane.
    scales: Floats
    bias: Floats
    activation: Int
    limit: Float
    gated: Int  # A gated panel holds one vector of gates and the matching vector of up-projections.
    num_rows: Int
    num_inputs: Int  # Or pairs of them, with bfloat16 dot products.
    num_panels: Int
    rows_per_task: Int
    expert_starts: Ints  # With these, each block of rows is one expert's, and has a matrix of its own.


@helper
def finish_row(a: Any, sums: Floats, y: Floats, column: int) -> None:
    """Scale, add the bias and activate one panel of one row. `column` is the panel's first in the weights."""
    low, high = load(sums, 0), load(sums, LANES)
    if not is_null(a.scales):
        low, high = low * load(a.scales, column), high * load(a.scales, column + LANES)
    if not is_null(a.bias):
        low, high = low + load(a.bias, column), high + load(a.bias, column + LANES)
    if a.activation != NONE:
        low = activate(low, a.activation, a.limit)
        high = high if a.gated else activate(high, a.activation, a.limit)
        if a.activation == CLAMPED_SILU:
            high = clamp(high, -a.limit, a.limit) + splat(1)
    store(y, 0, low * high if a.gated else low)
    if not a.gated:
        store(y, LANES, high)


@helper
def locate_task(a: Any, task: int) -> tuple[int, int, int, int]:
    """A task's first row, its number of rows, its panel of the result, and that panel among the stored weights."""
    row_block, panel = divmod(task, a.num_panels)
    if is_null(a.expert_starts):
        first_row = row_block * a.rows_per_task
        return first_row, min(a.rows_per_task, a.num_rows - first_row), panel, panel
    first_row = int(a.expert_starts[row_block])
    return first_row, a.expert_starts[row_block + 1] - first_row, panel, task


def matmul_few_rows(arguments: Any, task: int, scratch: Floats) -> None:
    """Multiply up to TWIN_ROWS rows by two panels of weights, which is one task.

    The panels come from the two halves of the matrix, so that a thread's reads run on from task to task.
    """
    a = arguments[0]
    panels = task, min(task + (a.num_panels + 1) // 2, a.num_panels - 1)
    low, high = advance_bytes(a.weights, panels[0] * a.panel_bytes), advance_bytes(a.weights, panels[1] * a.panel_bytes)
    width = LANES if a.gated else PANEL
    for row in range(a.num_rows):
        for panel in panels:
            claim(advance(a.y, row * a.y_stride + panel * width), width + LANES)
    twin_tile(a.num_rows, a.x, a.x_stride, scratch, 2 * PANEL, a.num_inputs, low, high, a.plane_bytes)
    for row in range(a.num_rows):
        for half, panel in enumerate(panels):
            y = advance(a.y, row * a.y_stride + panel * width)
            finish_row(a, advance(scratch, (2 * row + half) * PANEL), y, panel * PANEL)


def matmul(arguments: Any, task: int, scratch: Floats) -> None:
    """Multiply one block of rows by one panel of weights, which is one task.

    A thread's consecutive tasks share their rows, which so stay in its cache.
    """
    a = arguments[0]
    first_row, num_rows, panel, stored_panel = locate_task(a, task)
    num_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
    weights = advance_bytes(a.weights, stored_panel * a.panel_bytes)
    # The tiles share out the prefetch of the next panel, so that memory is busy for as long as they compute.
    depth = (a.num_inputs + PLANES - 1) // PLANES
    ahead_step = (a.panel_bytes // depth + num_tiles - 1) // max(1, num_tiles)
    lead = 3 * a.panel_bytes // 2 if num_tiles > 1 else _NEAR_PREFETCH_BYTES
    width = LANES if a.gated else PANEL
    is_plain = is_null(a.scales) and is_null(a.bias) and a.activation == NONE

    for tile in range(num_tiles):
        row = first_row + tile * num_rows // num_tiles
        height = first_row + (tile + 1) * num_rows // num_tiles - row
        y = advance(a.y, row * a.y_stride + panel * width)
        for index in range(height):
            claim(advance(y, index * a.y_stride), width + LANES)
        sums, stride = (y, a.y_stride) if is_plain else (scratch, PANEL)
        ahead = advance_bytes(weights, lead + tile * ahead_step * depth)
        x = advance(a.x, row * a.x_stride)
        weight_tile(height, x, a.x_stride, sums, stride, a.num_inputs, weights, a.plane_bytes, ahead, ahead_step)
        for index in range(0 if is_plain else height):
            finish_row(a, advance(sums, index * PANEL), advance(y, index * a.y_stride), stored_panel * PANEL)


class EmbedArguments(NamedTuple):
    """The arguments of `embed`. `token_ids` and `drawn` are those of `Batch`."""

    token_ids: Ints
    drawn: Ints
    y: Floats
    y_stride: Int
    weights: Typed
    plane_bytes: Int
    panel_bytes: Int  # Within one plane.
    width: Int
    scales: Floats
    scale: Float


@helper
def locate_token(a: Any, token: int) -> tuple[Typed, int, float]:
    """The panel that has a token's embedding, its place in that panel, and the factor for its values."""
    token_id = a.token_ids[token]
    token_id = token_id if token_id >= 0 else max(0, a.drawn[-1 - token_id])
    panel, lane = divmod(token_id, PANEL)
    scale = a.scale if is_null(a.scales) else a.scale * a.scales[token_id]
    return advance_bytes(a.weights, panel * a.panel_bytes), lane, scale


def embed(arguments: Any, token: int, scratch: Floats) -> None:
    """Copy one token's embedding out of the packed weights, and scale it."""
    a = arguments[0]
    weights, lane, scale = locate_token(a, token)
    for k in range(a.width):
        unpack_weights(weights, a.plane_bytes, k, scratch)
        a.y[token * a.y_stride + k] = scratch[lane] * scale
