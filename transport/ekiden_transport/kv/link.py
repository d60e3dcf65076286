"""The interface of a KV link. A link only moves bytes; leases decide whether they may be trusted."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ekiden_transport.kv.pool import Completion, KvPool, are_within
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.protocol.peer_messages import LinkMessage


@dataclass(frozen=True, eq=False)
class Pull:
    """A request to copy blocks of a peer's pool into this engine's. `on_done` is told whether all of them arrived."""

    peer: Peer
    source: str
    source_block_ids: list[int]
    target_block_ids: list[int]
    on_done: Callable[[bool], None]


class _PendingCopy(NamedTuple):
    """A copy that is still running on a device, with what to do when it ends."""

    completion: Completion
    then: Callable[[], None]
    pull: Pull | None  # None for a copy that serves a peer's pull.


class KvLink(ABC):
    """One way of moving KV blocks between two engines' pools.

    Only a pool's owner writes to it, so each link pulls. All calls come from the engine's one thread.
    """

    name: str
    # A pull is at most this large, so that the receiver decodes between pulls and buffers stay bounded.
    max_pull_bytes = 16 << 20

    def __init__(self) -> None:
        self._copies: list[_PendingCopy] = []

    @property
    @abstractmethod
    def source(self) -> str | None:
        """What a receiver's link needs to reach this pool, or None if none can."""

    @property
    def is_busy(self) -> bool:
        """Whether `poll` is awaiting something that no message will announce."""
        return bool(self._copies)

    @abstractmethod
    def reaches(self, source: str) -> bool:
        """Whether this link can pull from the pool that another link's `source` describes."""

    @abstractmethod
    def start(self, pull: Pull) -> None:
        """Begin a pull.

        Its `on_done` is called at most once, perhaps before this returns, and perhaps never: the caller keeps a
        deadline.
        """

    def cancel(self, pull: Pull) -> None:
        """Abandon a pull, which from now on writes nothing and calls nothing.

        A copy on the GPU cannot be stopped, but it is short, so this waits for it.
        """
        for copy in self._copies:
            if copy.pull is pull:
                copy.completion.synchronize()
        self._copies = [copy for copy in self._copies if copy.pull is not pull]

    def poll(self) -> None:
        """Move pending work along, and run the callbacks of the copies that have finished."""
        # The search starts afresh each time, because a callback may cancel or start other copies.
        while finished := next((copy for copy in self._copies if copy.completion.query()), None):
            self._copies.remove(finished)
            finished.then()

    def handle(self, peer: Peer, message: LinkMessage) -> None:  # noqa: B027
        """Take a message from the peer's link."""

    def tidy(self) -> None:  # noqa: B027
        """Let go of whatever belongs to peers that have gone. Called about once a second."""

    def blocks_per_pull(self, pool: KvPool) -> int:
        return max(1, self.max_pull_bytes // pool.block_bytes)

    def _can_serve(self, block_ids: list[int], pool: KvPool) -> bool:
        return 0 < len(block_ids) <= self.blocks_per_pull(pool) and are_within(block_ids, pool.num_blocks)

    def _after(self, copy: Completion, then: Callable[[], None], pull: Pull | None = None) -> None:
        """Call `then` once `copy` is complete: now if it already is, and otherwise from `poll`."""
        if copy.query():
            then()
        else:
            self._copies.append(_PendingCopy(copy, then, pull))


def host_id() -> str:
    """A name for this host. It tells hosts apart as NCCL does, so NCCL's override holds here too."""
    return os.environ.get("NCCL_HOSTID") or Path("/proc/sys/kernel/random/boot_id").read_text().strip()
