"""The messages between two engines. Positions count tokens.

A sequence's tail, its windows and its recurrent state, is sent last. It counts as further full blocks of positions,
after the last block of the prefix.
"""

from typing import Any, Literal

from msgspec import Struct

Outcome = Literal["received", "declined", "gone"]


class _Message(Struct, frozen=True, tag=True):
    """The base of these messages, which are tagged on the wire with their class's name."""


class Offer(_Message, frozen=True):
    """The sender tells the receiver which KV it can pull: all before position `ready`.

    It also confirms that the lease still held when the KV before `confirmed` was copied, so those copies can be
    trusted.
    """

    lease_id: str
    reservation_id: str
    confirmed: int
    ready: int
    first_block: int  # The place of `block_ids[0]` in the prompt's blocks.
    block_ids: list[int]
    sources: dict[str, str]  # How each of the sender's links reaches its pool.
    digest: bytes = b""  # Of the blocks that the receiver last asked about.
    earliest_state: int = 0  # Once the tail is ready: the earliest position that its state serves.


class Progress(_Message, frozen=True):
    """The receiver tells the sender that it needs nothing before position `copied`.

    This renews the lease, and is answered with an offer.
    """

    lease_id: str
    reservation_id: str
    copied: int
    # It wants the digest of the block at this place, and of any full ones that follow it before `copied`.
    digest_from: int | None = None


class Close(_Message, frozen=True):
    """Either end finishes the handoff.

    A receiver's `outcome` says that it has all of the KV, or goes on without it, or has no such request.
    """

    lease_id: str
    reservation_id: str
    outcome: Outcome = "gone"


class Fetch(_Message, frozen=True):
    """The TCP link asks for the bytes of some of the sender's blocks."""

    pull_id: int
    block_ids: list[int]


class Blocks(_Message, frozen=True):
    """The TCP link answers a `Fetch`."""

    pull_id: int
    data: Any = None  # A buffer, which travels in a frame of its own.


class NcclFetch(_Message, frozen=True):
    """The NCCL link asks for these blocks to be sent on a communicator, which the first such message creates."""

    unique_id: bytes
    serial: int  # NCCL has no tags, so the two ends must agree on the order.
    block_ids: list[int]


LinkMessage = Fetch | Blocks | NcclFetch
PeerMessage = Offer | Progress | Close | LinkMessage
