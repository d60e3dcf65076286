"""The legal transitions at the two ends of a KV handoff. An event that a state does not list is ignored there.

The sender holds finished blocks under a lease and offers them. The receiver copies them into its reservation, and
adopts a piece only once the sender has confirmed that the lease outlived the copy. Any message may be late, lost or
repeated: each one states its sender's whole position, and both ends repeat theirs until one of them closes.
"""

from enum import Enum, auto


class Event(Enum):
    """What can happen to either end of a handoff."""

    ADMIT = auto()  # The scheduler has found blocks for the reservation.
    MEET = auto()  # The other end has been heard from.
    COMPLETE = auto()  # Every position has been adopted.
    BREAK = auto()  # The peer has closed, gone or fallen silent, or the link has failed.
    PREEMPT = auto()  # The scheduler wants the blocks back.
    START = auto()
    ABORT = auto()
    EXPIRE = auto()  # Nobody has redeemed the ticket, or claimed the KV.
    DECLINE = auto()  # The receiver goes on without the KV.
    REFUSE = auto()  # The receiver has no such reservation.


class ReservationState(Enum):
    """How far the receiving end has come. The last three are final."""

    QUEUED = auto()
    RESERVED = auto()
    RECEIVING = auto()
    FILLED = auto()
    RELEASED = auto()  # It holds no blocks. If it is started, the prompt is computed here.
    STARTED = auto()
    ABORTED = auto()
    EXPIRED = auto()


class LeaseState(Enum):
    """How far the sending end has come. All but the first two are final."""

    OFFERED = auto()
    BOUND = auto()  # A receiver has answered, and only that one is served.
    DELIVERED = auto()
    DECLINED = auto()
    REFUSED = auto()
    LAPSED = auto()
    ABORTED = auto()


_R, _L = ReservationState, LeaseState
_UNCLAIMED = {Event.START: _R.STARTED, Event.ABORT: _R.ABORTED}
_UNFILLED = _UNCLAIMED | {Event.BREAK: _R.RELEASED, Event.PREEMPT: _R.RELEASED}

RESERVATION_TRANSITIONS: dict[ReservationState, dict[Event, ReservationState]] = {
    _R.QUEUED: _UNFILLED | {Event.ADMIT: _R.RESERVED},
    _R.RESERVED: _UNFILLED | {Event.MEET: _R.RECEIVING, Event.COMPLETE: _R.FILLED, Event.EXPIRE: _R.EXPIRED},
    _R.RECEIVING: _UNFILLED | {Event.COMPLETE: _R.FILLED},
    _R.FILLED: _UNCLAIMED | {Event.PREEMPT: _R.RELEASED, Event.EXPIRE: _R.EXPIRED},
    _R.RELEASED: _UNCLAIMED | {Event.EXPIRE: _R.EXPIRED},
    _R.STARTED: {},
    _R.ABORTED: {},
    _R.EXPIRED: {},
}

_HELD = {
    Event.COMPLETE: _L.DELIVERED,
    Event.DECLINE: _L.DECLINED,
    Event.REFUSE: _L.REFUSED,
    Event.BREAK: _L.LAPSED,
    Event.ABORT: _L.ABORTED,
}

LEASE_TRANSITIONS: dict[LeaseState, dict[Event, LeaseState]] = {
    _L.OFFERED: _HELD | {Event.MEET: _L.BOUND, Event.EXPIRE: _L.LAPSED},
    _L.BOUND: _HELD,
    _L.DELIVERED: {},
    _L.DECLINED: {},
    _L.REFUSED: {},
    _L.LAPSED: {},
    _L.ABORTED: {},
}
