"""Finds where a reply's answer starts, so that stop strings apply from there on."""

from typing import NamedTuple

from ekiden_frontend.text.markup import ThoughtFormat
from ekiden_frontend.text.parsing.channels import BODY_ENDS, Header, read_header
from ekiden_frontend.text.reader import Reader, Waiting, discard


class ExpectedThought(NamedTuple):
    """A thought that a reply may start with, or that its prompt has started."""

    format: ThoughtFormat
    is_started: bool


class AnswerFinder:
    """Divides one reply's text in two, as it arrives: the thought with its marks, and the answer."""

    def __init__(self, thought: ExpectedThought) -> None:
        self.has_found = False
        self._reader = Reader()
        self._num_chars = self._num_returned_chars = 0
        self._is_in_thought = False
        self._steps = self._pass_messages(thought) if thought.format.has_channels else self._pass_thought(thought)

    def push(self, piece: str, is_last: bool) -> tuple[str, str]:
        """Add a piece, and return what is now known to be of the thought and of the answer. Stop at `has_found`."""
        reader = self._reader
        reader.append(piece)
        reader.has_ended = is_last
        self._num_chars += len(piece)
        self.has_found = next(self._steps, True) is True
        if not (self.has_found or self._is_in_thought):
            return "", ""
        start, self._num_returned_chars = self._num_returned_chars, self._num_chars
        middle = max(start, reader.position) if self.has_found else self._num_chars
        return reader.between(start, middle), reader.between(middle, self._num_chars)

    def _pass_thought(self, thought: ExpectedThought) -> Waiting[None]:
        reader = self._reader
        if thought.is_started or (yield from reader.accept(thought.format.opener)):
            self._is_in_thought = True
            yield from reader.until([thought.format.closer], discard)
            yield from reader.accept(thought.format.closer)
            yield from reader.skip()

    def _pass_messages(self, thought: ExpectedThought) -> Waiting[None]:
        reader = self._reader
        header = Header(is_thought=True) if thought.is_started else (yield from read_header(reader))
        while header.is_thought:
            self._is_in_thought = True
            yield from reader.until(BODY_ENDS, discard)
            self._is_in_thought = False
            header = yield from read_header(reader)
