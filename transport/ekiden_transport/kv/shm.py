"""The link within a host: the receiver maps the sender's pool and copies from it, at no cost to the sender."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.pool import HostPool, are_within, is_alive


class ShmLink(KvLink):
    """Pulls blocks out of another engine's `HostPool`. A pull is done by the time that `start` returns."""

    name = "shm"

    def __init__(self, pool: HostPool) -> None:
        super().__init__()
        self._pool = pool
        self._mapped: dict[str, NDArray[np.uint8]] = {}

    @property
    def source(self) -> str | None:
        return self._pool.handle

    def reaches(self, source: str) -> bool:
        if source not in self._mapped:
            blocks = self._pool.map_alike(source)
            if blocks is not None:
                self._mapped[source] = blocks
        return source in self._mapped

    def start(self, pull: Pull) -> None:
        theirs = self._mapped[pull.source] if self.reaches(pull.source) else None
        if theirs is None or not are_within(pull.source_block_ids, theirs.shape[1]):
            pull.on_done(False)
            return
        for source, target, count in _runs(pull.source_block_ids, pull.target_block_ids):
            self._pool.blocks[:, target : target + count] = theirs[:, source : source + count]
        pull.on_done(True)

    def tidy(self) -> None:
        # A mapping would keep a dead engine's memory in use.
        self._mapped = {source: blocks for source, blocks in self._mapped.items() if is_alive(source)}


def _runs(sources: list[int], targets: list[int]) -> Iterator[tuple[int, int, int]]:
    """(source, target, count) for each stretch that is consecutive in both pools."""
    start = 0
    for end in range(1, len(sources) + 1):
        if end == len(sources) or (sources[end], targets[end]) != (sources[end - 1] + 1, targets[end - 1] + 1):
            yield sources[start], targets[start], end - start
            start = end
