"""A version of the model's weights, and which versions have made the tokens of one request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ekiden_transport.protocol.messages import Snapshot


@dataclass(frozen=True, eq=False)
class Version:
    """The weights that a server starts with, or those of one update. Two versions may have the same weights."""

    number: int  # How many updates there have been, up to this one.
    label: str  # What replies call it: the trainer's own name for it, or else its number.
    fingerprint: dict[str, str]
    snapshot: Snapshot | None = None  # From which an engine can be given them.

    @property
    def weights(self) -> str:
        """The digest of the tensors. It is empty for an endpoint that is not Ekiden."""
        return self.fingerprint.get("weights", "")


class Span(NamedTuple):
    """The output tokens [start, end) of one choice, and the version that made them."""

    version: Version
    start: int
    end: int


class History:
    """The version of one request, and any that it had before: a pause that keeps it lets it cross to another."""

    def __init__(self, version: Version) -> None:
        self.version = version
        self._earlier: list[tuple[Version, Mapping[int, int]]] = []

    def cross_to(self, version: Version, lengths: Mapping[int, int]) -> None:
        """Go on with another version. `lengths` has the number of tokens that each unfinished choice has had."""
        if version is not self.version and (not self._earlier or self._earlier[-1][1] != lengths):
            self._earlier.append((self.version, lengths))
        self.version = version

    def version_after(self, choice: int, num_tokens: int) -> Version:
        """The version that made the last of a choice's first `num_tokens` tokens."""
        for version, lengths in self._earlier:
            if choice not in lengths or 0 < num_tokens <= lengths[choice]:
                return version
        return self.version

    def spans(self, choice: int, num_tokens: int) -> list[Span]:
        """A choice's first `num_tokens` tokens, by version."""
        ends = [(version, min(lengths.get(choice, num_tokens), num_tokens)) for version, lengths in self._earlier]
        spans, start = [], 0
        for version, end in [*ends, (self.version, num_tokens)]:
            if end > start:
                spans.append(Span(version, start, end))
                start = end
        return spans
