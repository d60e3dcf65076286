"""Finds stop strings in text that arrives in pieces, holding back whatever might be the start of one."""

from typing import Any

from ekiden_transport.errors import InvalidRequestError

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024


def check_stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    if len(stops) > MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop has more than {MAX_STOP_STRINGS} strings", "stop")
    if not all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_CHARS for each in stops):
        raise InvalidRequestError(f"each stop string must have 1 to {MAX_STOP_CHARS} characters", "stop")
    return stops


class StopMatcher:
    """The match is the one that ends first, the longest among those, so it does not depend on the pieces."""

    def __init__(self, stops: tuple[str, ...], keep_match: bool) -> None:
        self.match: str | None = None
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""

    def push(self, piece: str, may_stop: bool = True) -> str:
        """Return the text that is safe to show."""
        if not self._stops:
            return piece
        text = self._held + piece
        found = [
            (start + len(stop), start)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            end, start = min(found)
            self.match, self._held = text[start:end], ""
            return text[: end if self._keep_match else start]
        held_from = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[held_from:]
        return text[:held_from]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that more text could turn into `stop`."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
