"""The interface of a KV link. A link only moves bytes; leases decide whether they may be trusted."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ekiden_transport.kv.messages import LinkMessage
from ekiden_transport.tickets import Peer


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

    @property
    @abstractmethod
    def source(self) -> str | None:
        """What a receiver's link needs to reach this pool, or None if none can."""

    @abstractmethod
    def reaches(self, source: str) -> bool: ...

    @abstractmethod
    def start(self, pull: Pull) -> None:
        """`on_done` is called at most once, perhaps before this returns. The caller keeps a deadline."""

    def cancel(self, pull: Pull) -> None:  # noqa: B027
        """From now on the pull writes nothing and calls nothing."""

    def handle(self, peer: Peer, message: LinkMessage) -> None:  # noqa: B027
        """Take a message from the peer's link."""

    def tidy(self) -> None:  # noqa: B027
        """Let go of whatever belongs to peers that have gone. Called about once a second."""
