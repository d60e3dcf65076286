"""Requests from the moment that they arrive, so that one can be aborted while it is still being prepared."""

from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakSet


@dataclass(eq=False, kw_only=True)
class Arrival:
    """When a request arrived, and the ids by which its caller knows it."""

    base_id: str  # The caller's own, or a random one.
    reply_id: str  # The same, after the prefix that its dialect gives to replies.
    arrived_s: float  # Since the epoch.
    is_aborted: bool = False  # It is then ended as soon as it starts.


class Arrivals:
    """The requests that a handler still holds. Those that have reached the fleet are aborted there."""

    def __init__(self) -> None:
        self._held: WeakSet[Arrival] = WeakSet()

    def add(self, arrival: Arrival) -> None:
        self._held.add(arrival)

    def abort(self, names: Collection[str]) -> None:
        for arrival in self._held:
            if arrival.base_id in names or arrival.reply_id in names:
                arrival.is_aborted = True
