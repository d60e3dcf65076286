"""Which tile a matmul uses, and with how many pipeline stages. No choice made here changes a result's bits."""

import bisect
import functools
import math
from typing import NamedTuple

from ekiden_engine.rounding import ceil_div, round_up

DEPTH = 64  # The inputs that a tile multiplies at a time.
LEAST_ROWS = 64
_RESERVED_BYTES = 1024  # The shared memory that CUDA keeps for itself in each program.
_LEAST_BUFFERS = 2  # With one, loading and multiplying take turns.


class Tile(NamedTuple):
    """The part of a matmul's result that one program computes, with the program's warps and pipeline stages."""

    rows: int
    columns: int
    num_warps: int
    num_stages: int
    inputs: int = DEPTH  # That each stage holds.
    is_swapped: bool = False  # Whether the weights are the matrix instruction's first operand, which has 64 rows.

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}"

    @property
    def description(self) -> str:
        """Such as 16x64x128/5s, which has 5 stages and is swapped."""
        return f"{self.name}x{self.inputs}/{self.num_stages}{'s' if self.is_swapped else ''}"


class Loads(NamedTuple):
    """What a matmul loads of its weights."""

    column_bytes: int  # For each column, in each tile of inputs.
    is_expanded: bool  # Whether it must be turned into 16-bit values, which need shared memory of their own.


DENSE_LOADS = Loads(2 * DEPTH, is_expanded=False)


class Limits(NamedTuple):
    """The properties of a GPU that decide which tiles fit it."""

    capability: int  # Such as 90, for 9.0.
    num_sms: int
    shared_bytes: int  # The most that one program may have.

    @property
    def has_async_mma(self) -> bool:
        """Whether matrix instructions read shared memory themselves, as on Hopper and data-centre Blackwell."""
        return self.capability // 10 in (9, 10, 11)

    def shared_bytes_each(self, programs_per_sm: int) -> int:
        """The shared memory that each program may have, if this many are to run on one SM at once."""
        return (self.shared_bytes + _RESERVED_BYTES) // programs_per_sm - _RESERVED_BYTES


# Largest first. The narrow ones are for decode, where many stages keep enough loads in flight to fill the bus.
TILES = (Tile(128, 256, 8, 4), Tile(128, 128, 8, 4), Tile(64, 128, 4, 4), Tile(64, 64, 4, 6), Tile(64, 32, 4, 8))

# What tuning tries, with the fewest and the most rows of a step that each may suit.
_DENSE_CANDIDATES = {
    Tile(16, 64, 4, 5, 128, True): (1, 16),
    Tile(64, 32, 4, 4, 128): (1, 64),
    Tile(64, 64, 4, 3, 128): (1, 256),
    Tile(64, 128, 4, 4): (1, 1024),
    Tile(128, 64, 4, 8): (65, 1024),
    Tile(128, 128, 8, 4): (65, math.inf),
    Tile(128, 256, 8, 4): (65, math.inf),
}
_EXPANDED_CANDIDATES = {
    Tile(16, 64, 4, 4, 128, True): (1, 16),
    Tile(64, 64, 4, 4, 128, True): (17, 256),
    Tile(128, 128, 8, 4, 64, True): (65, math.inf),
    Tile(256, 128, 8, 4, 64, True): (129, math.inf),
}
_SIZE_CLASSES = (1, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1536, 2048, 4096)
_EXPERT_SIZE_CLASSES = (8, 64, 512, 2048, 8192, 32768)


def size_class(num_rows: int, num_experts: int) -> int:
    """The size of step whose timings stand for this one. With experts, a token is a row for each that it uses."""
    classes = _SIZE_CLASSES if num_experts == 1 else _EXPERT_SIZE_CLASSES
    return classes[min(bisect.bisect_left(classes, num_rows), len(classes) - 1)]


def size_classes(most_rows: int, num_experts: int) -> list[int]:
    classes = _SIZE_CLASSES if num_experts == 1 else _EXPERT_SIZE_CLASSES
    return [size for size in classes if size <= size_class(most_rows, num_experts)]


def candidates(num_rows: int, num_inputs: int, limits: Limits, loads: Loads) -> list[Tile]:
    """The tiles that are worth timing for this many rows, beside the plain one."""
    ranges = _EXPANDED_CANDIDATES if loads.is_expanded else _DENSE_CANDIDATES
    stored_inputs = round_up(num_inputs, DEPTH)
    suited = (tile for tile, (least, most) in ranges.items() if least <= num_rows <= most)
    fitted = (fit_stages(tile, limits, loads) for tile in suited if stored_inputs % tile.inputs == 0)
    return [tile for tile in fitted if tile.num_stages >= _LEAST_BUFFERS]


@functools.cache
def choose_tile(
    num_rows: int, num_columns: int, limits: Limits, tiles: tuple[Tile, ...], loads: Loads = DENSE_LOADS
) -> Tile:
    """The largest of `tiles` that still gives nearly every SM a program."""
    if loads.is_expanded and not limits.has_async_mma:
        # Here the expanded values stay in registers, where the largest tile's sums leave no room for them.
        tiles = tuple(tile for tile in tiles if tile != TILES[0]) or tiles
    for tile in tiles:
        num_programs = ceil_div(num_rows, tile.rows) * (num_columns // tile.columns)
        if tile.rows < num_rows + LEAST_ROWS and num_programs >= 0.9 * limits.num_sms:
            break
    if num_rows > LEAST_ROWS:
        return fit_stages(tile, limits, loads)
    # A decode's programs should all run at once, since a small second wave would leave the bus idle.
    return fit_stages(tile, limits, loads, ceil_div(num_programs, limits.num_sms))


@functools.cache
def choose_expert_tile(limits: Limits, tiles: tuple[Tile, ...], loads: Loads) -> Tile:
    """The tile for the experts' matmul. An expert has few rows, so it is the widest of the shortest tiles."""
    return fit_stages(min(tiles, key=lambda tile: (tile.rows, -tile.columns)), limits, loads)


def fit_stages(tile: Tile, limits: Limits, loads: Loads = DENSE_LOADS, programs_per_sm: int = 1) -> Tile:
    """The tile with as many stages as fit, with `programs_per_sm` side by side if that leaves enough of them."""
    buffer_bytes = 2 * tile.inputs * tile.rows + loads.column_bytes * tile.columns * tile.inputs // DEPTH
    expanded_bytes = 2 * tile.inputs * tile.columns if loads.is_expanded and not tile.is_swapped else 0
    num_buffers = (limits.shared_bytes_each(programs_per_sm) - expanded_bytes) // buffer_bytes
    if num_buffers < _LEAST_BUFFERS:
        num_buffers = (limits.shared_bytes - expanded_bytes) // buffer_bytes
    # Where operands pass through registers, the last stage needs no buffer.
    num_stages = num_buffers if limits.has_async_mma else num_buffers + 1
    return tile._replace(num_stages=min(tile.num_stages, num_stages))
