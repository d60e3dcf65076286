"""Decides how a fleet goes from one version of the weights to the next. It reads no clock, and sends nothing.

A request keeps the version that it is given when it is accepted, and runs only on engines that have it. An engine can
be refilled with the new weights only while it has no request. So, in a fleet that goes on serving:

1. One engine is withdrawn from routing, and is refilled once it is empty. New requests still get the old version.
2. New requests now get the new version. The other engines finish the old requests, and each is refilled once it is
   empty. The last of them waits until no old request is left, since one may still have to fail over, or be resumed.

An engine that is alone cannot be withdrawn: it finishes the old requests while the new ones wait for it. In a fleet
that is paused, all are refilled at once. `updates/weights.py` carries this out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from ekiden_frontend.fleet.trials import EngineView
from ekiden_frontend.fleet.versions import Version
from ekiden_transport.protocol.messages import Snapshot


class VersionedEngine(EngineView, Protocol):
    """What a roll-out may know of an engine. `Member` describes each."""

    @property
    def weights(self) -> str: ...

    @property
    def is_withdrawn(self) -> bool: ...

    @property
    def is_refilling(self) -> bool: ...


E = TypeVar("E", bound=VersionedEngine)


@dataclass(frozen=True)
class RolloutPlan(Generic[E]):
    """The engines to refill now, and the one, if any, to keep from routing until the next plan."""

    to_refill: Sequence[E] = ()
    withdrawn: E | None = None


class Rollout:
    """A fleet's current version, and the one before it for as long as an engine or a request has that."""

    def __init__(self, version: Version) -> None:
        self.current = version
        self.previous: Version | None = None

    def note_snapshot(self, snapshot: Snapshot | None) -> None:
        """Say where the first version's weights are kept, before any request has that version."""
        self.current = replace(self.current, snapshot=snapshot)

    def version_with(self, weights: str) -> Version | None:
        return next((each for each in (self.current, self.previous) if each and each.weights == weights), None)

    def begin(self, version: Version) -> None:
        """Make a version current. There is no way back: whatever happens to the engines, they end up with it."""
        assert self.previous is None
        if version.weights != self.current.weights:
            self.previous = self.current
        self.current = version

    def finish_if_done(self, engines: Sequence[E], is_previous_in_use: bool) -> bool:
        """Forget the previous version once no request and no living engine has it, and return whether that is so."""
        if not (is_previous_in_use or self.is_under_way(engines)):
            self.previous = None
        return self.previous is None

    def is_under_way(self, engines: Sequence[E]) -> bool:
        """Whether any living engine has yet to get the current weights."""
        return self.previous is not None and any(
            _is_alive(each) and (each.is_refilling or each.weights != self.current.weights) for each in engines
        )

    def version_for_request(self, engines: Sequence[E]) -> Version:
        """The current version, unless only the previous one can serve, and another engine is getting the current."""
        if self.previous is None or _serving(engines, self.current) or not _serving(engines, self.previous):
            return self.current
        is_coming = any(each.is_withdrawn or each.is_refilling or each.is_being_replaced for each in engines)
        return self.previous if is_coming else self.current

    def version_for_engine(self, engines: Sequence[E], is_previous_in_use: bool) -> Version:
        """The version for an engine that is about to join: the current, unless old requests have no other engine."""
        if self.previous is not None and is_previous_in_use and not _having(engines, self.previous):
            return self.previous
        return self.current

    def plan(self, engines: Sequence[E], is_previous_in_use: bool, is_paused: bool) -> RolloutPlan[E]:
        """What to do now. Ask again whenever an engine has changed, or a request has ended."""
        if self.previous is None:
            return RolloutPlan()
        behind = [each for each in engines if _is_alive(each) and each.weights != self.current.weights]
        empty = [each for each in behind if not (each.num_in_flight or each.is_refilling)]
        ready = [each for each in _having(engines, self.previous) if each.health == "ready"]
        if is_previous_in_use:
            empty = [each for each in empty if any(other is not each for other in ready)]
        elif is_paused:
            return RolloutPlan(empty)
        if any(each.is_refilling for each in engines):
            return RolloutPlan()
        if empty:
            return RolloutPlan(empty[:1])
        if len(ready) < 2 or _serving(engines, self.current):
            return RolloutPlan()
        return RolloutPlan(withdrawn=min(ready, key=lambda each: (not each.is_withdrawn, each.num_in_flight)))


def _is_alive(engine: VersionedEngine) -> bool:
    return engine.health in ("ready", "draining")


def _having(engines: Sequence[E], version: Version) -> list[E]:
    return [each for each in engines if _is_alive(each) and not each.is_refilling and each.weights == version.weights]


def _serving(engines: Sequence[E], version: Version) -> list[E]:
    return [each for each in _having(engines, version) if each.health == "ready" and not each.is_withdrawn]
