"""Fallbacks: the names of kernel variants that an engine can do without, if they fail on its GPU.

Each fallback is slower, and still batch-invariant.
"""

from ekiden_engine.backends.cuda.tiles import TILES, Tile
from ekiden_transport.errors import StartupError

NO_SPLIT_ATTENTION = "no-split-attention"
NO_TALL_ATTENTION = "no-tall-attention"
NO_SPLIT_SAMPLER = "no-split-sampler"
NO_PIPELINING = "no-pipelining"
NO_GRAPHS = "no-graphs"
NO_TUNING = "no-tuning"
_NAMED = NO_SPLIT_ATTENTION, NO_TALL_ATTENTION, NO_SPLIT_SAMPLER, NO_PIPELINING, NO_GRAPHS, NO_TUNING
_NONE = "none"

Fallbacks = frozenset[str]


class CaptureError(RuntimeError):
    """A computation that runs eagerly could not be captured as a graph."""


class RestartNeededError(StartupError):
    """This process cannot take the fallbacks that it needs, but a new one can start with them."""

    def __init__(self, reason: str, fallbacks: Fallbacks) -> None:
        super().__init__(f"{reason}; start it again with --gpu-fallbacks {format_fallbacks(fallbacks)}")
        self.reason, self.fallbacks = reason, fallbacks


def no_tile(tile: Tile) -> str:
    """The name of the fallback that does without this matmul tile."""
    return f"no-tile-{tile.name}"


def tiles_left(fallbacks: Fallbacks) -> tuple[Tile, ...]:
    """The matmul tiles that these fallbacks still allow."""
    return tuple(tile for tile in TILES if no_tile(tile) not in fallbacks)


def format_fallbacks(fallbacks: Fallbacks) -> str:
    return ",".join(sorted(fallbacks)) or _NONE


def parse_fallbacks(text: str | None) -> Fallbacks:
    """Read the value of `--gpu-fallbacks`. Raise `StartupError` if a name is unknown or no tile is left."""
    fallbacks = frozenset((text or "").replace(",", " ").split()) - {_NONE}
    known = [*_NAMED, *map(no_tile, TILES)]
    if unknown := sorted(fallbacks.difference(known)):
        raise StartupError(f"--gpu-fallbacks takes any of {', '.join(known)}; not {unknown[0]!r}")
    if not tiles_left(fallbacks):
        raise StartupError("--gpu-fallbacks must leave the matmul at least one tile")
    return fallbacks
