"""How the scheduler asks for KV that lies beyond its pool, and that no request brings a ticket to."""

from typing import NamedTuple, Protocol

from ekiden_engine.scheduling.cache_manager import Match
from ekiden_engine.scheduling.sequence import Sequence


class Stored(NamedTuple):
    """What a source has for a sequence."""

    end: int = 0  # The position up to which it will fill the sequence, or 0 if it has nothing worth reading.
    branch: int = 0  # Where the sequence leaves the prompts that it knows.


NOTHING_STORED = Stored()


class BlockSource(Protocol):
    """Fills parked sequences with KV, as the receiving end of a handoff does."""

    def is_bringing(self, sequence: Sequence, cached: Match) -> bool:
        """Whether it is filling another sequence with more of this one's prefix than the pool has."""

    def find(self, sequence: Sequence, cached: Match) -> Stored | None:
        """What it has for a sequence that is about to be admitted, or None if it does not know yet."""

    def fill(self, sequence: Sequence) -> None:
        """Start on a sequence that has just been parked for what `find` gave. It is unparked when that ends."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence is losing its blocks or its place in the queue, so write nothing more to it."""


class NoSource:
    """The `BlockSource` of an engine with no tiers."""

    def is_bringing(self, sequence: Sequence, cached: Match) -> bool:
        return False

    def find(self, sequence: Sequence, cached: Match) -> Stored | None:
        return NOTHING_STORED

    def fill(self, sequence: Sequence) -> None:
        raise AssertionError("nothing was found")

    def forget(self, sequence: Sequence) -> None:
        pass
