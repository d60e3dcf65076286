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
    specs: Sequence[CacheSpec], head_bytes: Callable[[CacheSpec], int], target: CacheLayout | None = None
) -> Placement:
    """Lay out a model's caches. All of its windows have one length, and all of its states one shape.

    A draft model has a pool of its own, but uses the block ids of its `target`: the main table, and the state's.
    """
    places = [Place(spec, head_bytes(spec), 0) for spec in specs]
    states = [index for index, spec in enumerate(specs) if isinstance(spec, StateSpec)]
    windows = {} if target else _windows_to_free(specs)
    kept = [index for index in range(len(specs)) if index not in states and index not in windows]

    block_bytes = _line_up(places, kept, _size)
    num_pages = _line_up(places, states, lambda place: place.spec.num_heads)
    page_bytes = places[states[0]].head_bytes if states else 0
    least_pages = ceil_div(num_pages, target.num_state_blocks) if target and states else 1
    block_bytes = max(block_bytes, least_pages * page_bytes, *(_size(places[index]) for index in windows))
    layout = CacheLayout(
        window=max(windows.values(), default=0),
        num_window_tables=_fill_window_tables(places, list(windows), block_bytes),
        num_state_blocks=ceil_div(num_pages, block_bytes // page_bytes) if states else 0,
    )
    num_planes = block_bytes // places[0].head_bytes if are_alike(specs) else 1
    return Placement(layout, tuple(places), num_planes, block_bytes)


def are_alike(specs: Sequence[CacheSpec]) -> bool:
    """Whether all are KV with the same heads. Only then is a block the same whatever ranks share its heads out."""
    shapes = {(spec.num_heads, spec.width) if isinstance(spec, KvSpec) else None for spec in specs}
    return len(shapes) == 1 and None not in shapes


def _size(place: Place) -> int:
    return place.spec.num_heads * place.head_bytes


def _windows_to_free(specs: Sequence[CacheSpec]) -> dict[int, int]:
    """The window of each layer that is not in the main table."""
    with_kv = {index: spec for index, spec in enumerate(specs) if isinstance(spec, KvSpec)}
    windows = [(index, spec.window) for index, spec in with_kv.items() if spec.window]
    num_kept = ceil_div(len(windows), 1 + _WINDOW_TABLES_ALONE) if len(windows) == len(with_kv) else 0
    return dict(windows[num_kept:])


def _line_up(places: list[Place], indexes: list[int], length: Callable[[Place], int]) -> int:
    """Put these places end to end, and return their total length."""
    start = 0
    for index in indexes:
        places[index] = places[index]._replace(start=start)
        start += length(places[index])
    return start


def _fill_window_tables(places: list[Place], indexes: list[int], block_bytes: int) -> int:
    """Put as many of these places in each table's blocks as fit, and return how many tables that takes."""
    num_tables, start = 0, block_bytes
    for index in indexes:
        if start + _size(places[index]) > block_bytes:
            num_tables, start = num_tables + 1, 0
        places[index] = places[index]._replace(start=start, window_table=num_tables - 1)
        start += _size(places[index])
    return num_tables
