"""Decides when each waiting attempt may go to an engine. Events and the time go in, actions come out.

An attempt waits while no engine is ready, while all are full, and while the only one is kept for a trial. Only the
first of these has a time limit, since the others end by themselves. `dispatcher.py` carries the actions out.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from ekiden_frontend.fleet.failover import Attempt
from ekiden_frontend.fleet.trials import E, Isolate, Rejoin, Trials, Try, next_to_send


@dataclass(frozen=True)
class Route:
    """Give the attempt to the router."""

    attempt: Attempt


@dataclass(frozen=True)
class GiveUp:
    """Fail the attempt's request: no engine has been ready for too long."""

    attempt: Attempt


class Placement(Generic[E]):
    """The queue for one version of the weights, by priority and then by arrival, and the trials of its suspects."""

    def __init__(self, engine_wait_timeout_s: float) -> None:
        self.deadline_s: float | None = None  # When `plan` must be called, even if nothing has happened.
        self._engine_wait_timeout_s = engine_wait_timeout_s
        self._trials = Trials[E]()
        self._queue: list[Attempt] = []
        self._places: dict[Attempt, tuple[int, int]] = {}
        self._serials = itertools.count()

    @property
    def is_idle(self) -> bool:
        """Whether `plan` would have nothing to do, whatever the engines' states."""
        return not (self._queue or self._trials.waiting) and self._trials.engine is None and self.deadline_s is None

    def add(self, attempt: Attempt) -> None:
        if attempt.blame.is_suspect:
            self._trials.add(attempt)
        else:
            self._places[attempt] = attempt.request.priority, next(self._serials)
            bisect.insort(self._queue, attempt, key=self._places.__getitem__)

    def discard(self, attempt: Attempt) -> None:
        """Forget an attempt that has been stopped, or acquitted. An unknown one is ignored."""
        self._trials.discard(attempt)
        if attempt in self._places:
            del self._queue[bisect.bisect_left(self._queue, self._places[attempt], key=self._places.__getitem__)]
            del self._places[attempt]

    def plan(
        self, engines: Sequence[E], now_s: float, is_engine_coming: bool = False
    ) -> list[Route | GiveUp | Isolate[E] | Rejoin[E] | Try[E]]:
        """What to do now. A plan sends only so much at once, so ask again soon after one that was not empty.

        `is_engine_coming` says that one will join `engines` once it has finished its requests and taken new weights.
        """
        for attempt in self._trials.release_other_half():
            self.add(attempt)
        trials = self._trials.plan(engines)
        ready = [each for each in engines if each.health == "ready"]
        if not (ready or is_engine_coming):
            return [*trials, *self._wait_for_engine(now_s)]
        self.deadline_s = None
        room = sum(each.room for each in ready if each is not self._trials.engine)
        routed = next_to_send(self._queue, room)
        del self._queue[: len(routed)]
        for attempt in routed:
            del self._places[attempt]
        return [*trials, *map(Route, routed)]

    def _wait_for_engine(self, now_s: float) -> list[GiveUp]:
        waiting = self._queue + self._trials.waiting
        if not waiting:
            self.deadline_s = None
        elif self.deadline_s is None:
            self.deadline_s = now_s + self._engine_wait_timeout_s
        elif now_s >= self.deadline_s:
            self.deadline_s = None
            return list(map(GiveUp, waiting))
        return []
