"""What happened to one request, and on which engines. Only changes of stage are noted, never tokens."""

import time
from collections.abc import Collection
from typing import Literal, NamedTuple

Stage = Literal["prefill", "handoff", "receive", "decode", "lost", "moved", "end"]

MAX_EVENTS = 64


class Event(NamedTuple):
    """A request's entry into a stage."""

    stage: Stage
    engine: int | None
    at_s: float  # Since the request reached the router.
    num_output_tokens: int  # How many the choice had by then.


class Timeline:
    """The events of one request, in order. `names` are the ids by which a client knows it."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self.events: list[Event] = []
        self._start_s = time.monotonic()

    @property
    def has_ended(self) -> bool:
        return bool(self.events) and self.events[-1].stage == "end"

    @property
    def elapsed_s(self) -> float:
        return self.events[-1].at_s if self.has_ended else time.monotonic() - self._start_s

    def note(self, stage: Stage, engine: int | None, num_output_tokens: int) -> None:
        """Add an event. A full timeline keeps how it began and what happened last."""
        if len(self.events) == MAX_EVENTS:
            del self.events[MAX_EVENTS // 2]
        self.events.append(Event(stage, engine, time.monotonic() - self._start_s, num_output_tokens))
