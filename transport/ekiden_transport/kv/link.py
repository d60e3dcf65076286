"""The interface of a KV link. A link only moves bytes; leases decide whether they may be trusted."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ekiden_transport.kv.pool import Completion, KvPool, are_within
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.protocol.peer_messages import LinkMessage


@dataclass(frozen=True, eq=False)
class Pull:
    """Copy blocks of a peer's pool into this engine's. `on_done` is told whether all of them arrived."""

    peer: Peer
    source: str
    source_block_ids: list[int]
    target_block_ids: list[int]
    on_done: Callable[[bool], None]


class KvLink(ABC):
    """Only a pool's owner writes to it, so each link pulls. All calls come from the engine's one thread."""

    name: str
    # A pull is at most this large, so that the receiver decodes between pulls and buffers stay bounded.
    max_pull_bytes = 16 << 20

    def __init__(self) -> None:
        self._copies: list[tuple[Completion, Callable[[], None], Pull | None]] = []

    @property
    @abstractmethod
    def source(self) -> str | None:
        """What a receiver's link needs to reach this pool, or None if none can."""

    @property
    def is_busy(self) -> bool:
        """Whether `poll` is awaiting something that no message will announce."""
        return bool(self._copies)

    @abstractmethod
    def reaches(self, source: str) -> bool: ...

    @abstractmethod
    def start(self, pull: Pull) -> None:
        """`on_done` is called at most once, perhaps before this returns. The caller keeps a deadline."""

    def cancel(self, pull: Pull) -> None:
        """From now on the pull writes nothing and calls nothing. A copy on the GPU cannot be stopped, but is short."""
        for copy, _, owner in self._copies:
            if owner is pull:
                copy.synchronize()
        self._copies = [each for each in self._copies if each[2] is not pull]

    def poll(self) -> None:
        # A callback may cancel or start others.
        while finished := next((each for each in self._copies if each[0].query()), None):
            self._copies.remove(finished)
            finished[1]()

    def handle(self, peer: Peer, message: LinkMessage) -> None:  # noqa: B027
        """Take a message from the peer's link."""

    def tidy(self) -> None:  # noqa: B027
        """Let go of whatever belongs to peers that have gone. Called about once a second."""

    def blocks_per_pull(self, pool: KvPool) -> int:
        return max(1, self.max_pull_bytes // pool.block_bytes)

    def _can_serve(self, block_ids: list[int], pool: KvPool) -> bool:
        return 0 < len(block_ids) <= self.blocks_per_pull(pool) and are_within(block_ids, pool.num_blocks)

    def _after(self, copy: Completion, then: Callable[[], None], pull: Pull | None = None) -> None:
        if copy.query():
            then()
        else:
            self._copies.append((copy, then, pull))


def host_id() -> str:
    """Tells hosts apart as NCCL does, so its override holds here too."""
    return os.environ.get("NCCL_HOSTID") or Path("/proc/sys/kernel/random/boot_id").read_text().strip()
