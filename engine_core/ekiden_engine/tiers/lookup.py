"""Finds how much of a sequence the tiers have, and chooses the files to read."""

import functools
from concurrent.futures import Future
from typing import NamedTuple

from ekiden_engine.cache.pool import Kind
from ekiden_engine.tiers.files import Naming
from ekiden_engine.tiers.store import Store
from ekiden_engine.tiers.tier import Tier
from ekiden_transport.protocol.cache_key import BlockHash

_PATIENCE_S = 1.0


class Found(NamedTuple):
    """What one tier has of a sequence, in leading blocks."""

    num_main: int
    num_usable: int  # The most of those whose end has a tail there too.


class Read(NamedTuple):
    """One file to read: that of this kind, for the sequence's block at `place`."""

    tier: Tier
    kind: Kind
    place: int


class Lookup:
    """One sequence's question to each tier that can be read. `hashes` are those of its reusable blocks."""

    def __init__(self, tiers: list[Tier], naming: Naming, hashes: list[BlockHash], first: int, now_s: float) -> None:
        self.jobs: dict[Tier, Future[Found]] = {
            tier: tier.finder.submit(functools.partial(_search, tier.store, naming, hashes, first))
            for tier in tiers
            if tier.is_readable
        }
        self._layout = naming.layout
        self._deadline_s = now_s + _PATIENCE_S

    @property
    def is_answered(self) -> bool:
        return all(job.done() for job in self.jobs.values())

    def drop_if_overdue(self, now_s: float) -> None:
        """Go on without the tiers that have not answered in time."""
        for tier, job in list(self.jobs.items()):
            if not job.done() and (now_s > self._deadline_s or not tier.is_readable):
                if tier.is_readable:
                    tier.note_error(f"a lookup took over {_PATIENCE_S:g} s")
                tier.shun_until(job)
                del self.jobs[tier]

    def cancel(self) -> None:
        for job in self.jobs.values():
            job.cancel()

    def num_known(self) -> int:
        """How many leading blocks of the main table some tier has, with or without a tail."""
        return max((each.num_main for each in self._found().values()), default=0)

    def choices(self, first: int) -> list[list[Read]]:
        """The ways to fill the sequence beyond its first blocks: from all the tiers, and then without the slowest."""
        found = list(self._found().items())
        choices = (self._reads(dict(found[:count]), first) for count in range(len(found), 0, -1))
        return [reads for reads in choices if reads]

    def _found(self) -> dict[Tier, Found]:
        return {tier: job.result() for tier, job in self.jobs.items() if tier.is_readable and not job.exception()}

    def _reads(self, found: dict[Tier, Found], first: int) -> list[Read]:
        """The main table in order, each block from the fastest tier that has it, and then the tail."""
        furthest = max(found, key=lambda tier: found[tier].num_usable)
        end = found[furthest].num_usable
        if end <= first:
            return []
        reads = []
        for place in range(first, end):
            reads.append(Read(next(tier for tier in found if place < found[tier].num_main), "main", place))
        reads += [Read(furthest, "window", each) for each in self._layout.window_blocks(end * self._layout.block_size)]
        if self._layout.num_state_blocks:
            reads.append(Read(furthest, "state", end - 1))
        return reads


def _search(store: Store, naming: Naming, hashes: list[BlockHash], first: int) -> Found:
    """On a tier's thread: what it has after the blocks before `first`, which the pool has."""
    layout = naming.layout

    def has(place: int, kind: Kind) -> bool:
        return store.has(naming.name(hashes[place], kind))

    num_main = first
    while num_main < len(hashes) and has(num_main, "main"):
        num_main += 1
    end = num_main
    while end > first:
        if layout.num_state_blocks and not has(end - 1, "state"):
            end -= 1
            continue
        gap = next((each for each in layout.window_blocks(end * layout.block_size) if not has(each, "window")), None)
        if gap is None:
            return Found(num_main, end)
        end = gap  # Every longer prefix has that place in its window.
    return Found(num_main, 0)
