"""Finds stop strings in text that arrives in pieces, holding back whatever might be the start of one."""

from typing import Any

from ekiden_transport.errors import InvalidRequestError

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024


def check_stop_strings(stop: Any) -> tuple[str, ...]:
    """Check a request's `stop`, which may be None, one string or several, and return it as a tuple."""
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    if len(stops) > MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop has more than {MAX_STOP_STRINGS} strings", "stop")
    if not all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_CHARS for each in stops):
        raise InvalidRequestError(f"each stop string must have 1 to {MAX_STOP_CHARS} characters", "stop")
    return stops


class StopMatcher:
    """Watches one sequence's text for stop strings. `match` is the one that was found, if any.

    The match is the one that ends first, the longest among those, so it does not depend on how the text is split.
    """

    def __init__(self, stops: tuple[str, ...], keep_match: bool) -> None:
        self.match: str | None = None
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""
        # For each stop string, where in the held text it may have started. No place is ruled out more than once.
        self._starts = [0] * len(stops)

    def push(self, piece: str, may_stop: bool = True) -> str:
        """Add a piece of text, and return the text that is safe to show. Without `may_stop`, nothing matches yet."""
        if not self._stops:
            return piece
        text = self._held + piece
        found = []
        if may_stop:
            for stop, earliest in zip(self._stops, self._starts, strict=True):
                start = text.find(stop, earliest)
                if start >= 0:
                    found.append((start + len(stop), start))
        if found:
            end, start = min(found)
            self.match = text[start:end]
            self.flush()
            return text[: end if self._keep_match else start]
        starts = [partial_match(text, stop, start) for stop, start in zip(self._stops, self._starts, strict=True)]
        held_from = min(starts)
        self._starts = [start - held_from for start in starts]
        self._held = text[held_from:]
        return text[:held_from]

    def flush(self) -> str:
        """Return whatever is still held back, at the end of the sequence."""
        held, self._held = self._held, ""
        self._starts = [0] * len(self._stops)
        return held


def partial_match(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending of `text` starts that more text could turn into `stop`. `len(text)` if none could.

    The search begins at `earliest`.
    """
    start = max(earliest, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
