"""Where in the pool's blocks each layer's cache lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.specs import CacheSpec, KvSpec, StateSpec
from ekiden_engine.rounding import ceil_div

_WINDOW_TABLES_ALONE = 7  # If every layer has a window, an eighth of them still fill the main table.


class Place(NamedTuple):
    """Where one layer's heads lie."""

    spec: CacheSpec
    head_bytes: int  # Of one head: a block of its KV, or its page.
    start: int  # For KV, in bytes from the start of a block. For a state, in pages from the start of the state.
    window_table: int | None = None


@dataclass(frozen=True)
class Placement:
    """The size of a model's blocks, and the place of each of its caches.

    The pool is [planes, blocks, bytes]. Where all heads are alike, each has a plane, so that a layer reads neighbouring
    memory. Otherwise there is one plane.
    """

    layout: CacheLayout
    places: tuple[Place, ...]
    num_planes: int
    block_bytes: int


def place_caches(
    specs: Sequence[CacheSpec], head_bytes: Callable[[CacheSpec], int], leader: CacheLayout | None = None
) -> Placement:
    """Lay out a model's caches. All of its windows have one length, and all of its states one shape.

    A draft model has a pool of its own, but uses the block ids of its `leader`: the main table, and the state's.
    """

    def size(index: int) -> int:
        return specs[index].num_heads * head_bytes(specs[index])

    states = [index for index, spec in enumerate(specs) if isinstance(spec, StateSpec)]
    windows = {index: spec.window for index, spec in enumerate(specs) if isinstance(spec, KvSpec)}
    sliding = [index for index, window in windows.items() if window and leader is None]
    if len(sliding) == len(windows):
        sliding = sliding[ceil_div(len(sliding), 1 + _WINDOW_TABLES_ALONE) :]

    places: dict[int, Place] = {}
    block_bytes = 0
    for index in sorted(windows.keys() - sliding):
        places[index] = Place(specs[index], head_bytes(specs[index]), block_bytes)
        block_bytes += size(index)

    num_pages = 0
    for index in states:
        places[index] = Place(specs[index], head_bytes(specs[index]), num_pages)
        num_pages += specs[index].num_heads
    page_bytes = head_bytes(specs[states[0]]) if states else 0
    least_pages = ceil_div(num_pages, leader.num_state_blocks) if leader and states else 1
    block_bytes = max(block_bytes, least_pages * page_bytes, *map(size, sliding))

    num_tables, start = 0, block_bytes
    for index in sliding:
        if start + size(index) > block_bytes:
            num_tables, start = num_tables + 1, 0
        places[index] = Place(specs[index], head_bytes(specs[index]), start, num_tables - 1)
        start += size(index)

    layout = CacheLayout(
        window=(windows[sliding[0]] or 0) if sliding else 0,
        num_window_tables=num_tables,
        num_state_blocks=ceil_div(num_pages, block_bytes // page_bytes) if states else 0,
    )
    num_planes = block_bytes // head_bytes(specs[0]) if are_alike(specs) else 1
    return Placement(layout, tuple(places[index] for index in range(len(specs))), num_planes, block_bytes)


def are_alike(specs: Sequence[CacheSpec]) -> bool:
    """Whether all are KV with the same heads. Only then is a block the same whatever ranks share its heads out."""
    shapes = {(spec.num_heads, spec.width) if isinstance(spec, KvSpec) else None for spec in specs}
    return len(shapes) == 1 and None not in shapes
