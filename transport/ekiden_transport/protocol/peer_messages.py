"""The messages between two engines. Positions count tokens."""

from typing import Any, Literal

from msgspec import Struct

Outcome = Literal["received", "declined", "gone"]


class _Message(Struct, frozen=True, tag=True):
    pass


class Offer(_Message, frozen=True):
    """From the sender: the KV before `ready` can be pulled, and the lease outlived the copies before `confirmed`."""

    lease_id: str
    reservation_id: str
    confirmed: int
    ready: int
    first_block: int  # The place of `block_ids[0]` in the prompt's blocks.
    block_ids: list[int]
    sources: dict[str, str]  # How each of the sender's links reaches its pool.
    digest: bytes = b""  # Of the blocks that the receiver last asked about.


class Progress(_Message, frozen=True):
    """From the receiver: it needs nothing before `copied`. This renews the lease, and is answered with an offer."""

    lease_id: str
    reservation_id: str
    copied: int
    # It wants the digest of the block at this place, and of any full ones that follow it before `copied`.
    digest_from: int | None = None


class Close(_Message, frozen=True):
    """From either end. A receiver may have all of the KV, or go on without it, or have no such request."""

    lease_id: str
    reservation_id: str
    outcome: Outcome = "gone"


class Fetch(_Message, frozen=True):
    pull_id: int
    block_ids: list[int]


class Blocks(_Message, frozen=True):
    pull_id: int
    data: Any = None  # A buffer, which travels in a frame of its own.


class NcclFetch(_Message, frozen=True):
    """Send these blocks on the communicator, which the first such message creates."""

    unique_id: bytes
    serial: int  # NCCL has no tags, so the two ends must agree on the order.
    block_ids: list[int]


LinkMessage = Fetch | Blocks | NcclFetch
PeerMessage = Offer | Progress | Close | LinkMessage
