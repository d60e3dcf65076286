"""Reads text that is still arriving. A method yields whenever its result depends on what has not come yet.

A parser written with these therefore does the same, however the text is split.
"""

import functools
import io
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from ekiden_frontend.text.markup import split_marks
from ekiden_frontend.text.stops import partial_match

T = TypeVar("T")
Waiting = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = " \t\r\n"
ALPHANUMERIC = r"[^\W_]"
_STRIDE_CHARS = 1024  # How much text is looked at in one go.


@functools.cache
def words_of(text: str) -> tuple[str, ...]:
    """The marks and words in one of a format's strings."""
    return tuple(word for piece in split_marks(text) for word in piece.split())


def discard(text: str) -> None:
    """The `Emit` for text that nobody wants."""


class Reader:
    """A cursor in a growing text. Its methods are generators, which a parser calls with `yield from`.

    The owner calls `append`, sets `has_ended` after the last piece, and resumes the parser. A method's work is in
    proportion to how far it reads, however long the text is.
    """

    def __init__(self) -> None:
        self.has_ended = False
        self.position = 0  # A parser may set it back.
        self._text = io.StringIO()  # A string would be copied whole for each piece.
        self._length = 0

    def append(self, piece: str) -> None:
        self._text.seek(self._length)
        self._length += self._text.write(piece)

    def between(self, start: int, end: int) -> str:
        """The text from `start` up to `end`, as far as it has come."""
        self._text.seek(start)
        return self._text.read(end - start)

    def take_to(self, end: int) -> str:
        """Consume the text up to `end`, which must have come, and return it."""
        start, self.position = self.position, end
        return self.between(start, end)

    def peek(self) -> Waiting[str]:
        """The next character, or an empty string at the end of the text."""
        while self.position == self._length and not self.has_ended:
            yield
        return self._ahead(1)

    def take_run(self, char_pattern: str) -> Waiting[str]:
        """Consume the characters that each match a regular expression, and return them."""
        start = self.position
        while (yield from self.peek()) and (run := re.match(f"(?:{char_pattern})+", self._ahead(_STRIDE_CHARS))):
            self.position += run.end()
        return self.between(start, self.position)

    def skip(self, chars: str = SPACE) -> Waiting[None]:
        while (char := (yield from self.peek())) and char in chars:
            ahead = self._ahead(_STRIDE_CHARS)
            self.position += len(ahead) - len(ahead.lstrip(chars))

    def accept(self, literal: str, after: str = SPACE) -> Waiting[bool]:
        """Consume `literal`, with any of the characters in `after` that precede it, and return True.

        If the literal does not come next, consume nothing and return False.
        """
        start = self.position
        yield from self.skip(after)
        while (seen := self._ahead(len(literal))) != literal:
            if self.has_ended or not literal.startswith(seen):
                self.position = start
                return False
            yield
        self.position += len(literal)
        return True

    def accept_marks(self, text: str, may_be_cut: bool = False) -> Waiting[bool]:
        """As `accept`, for a format's string, whatever white space is between its marks and words.

        With `may_be_cut`, the text may also end anywhere within the string.
        """
        start = self.position
        for word in words_of(text):
            if (yield from self.accept(word)):
                continue
            yield from self.skip()
            if may_be_cut and self.has_ended and word.startswith(self._ahead(len(word))):
                self.position = self._length
                return True
            self.position = start
            return False
        return True

    def sees(self, *texts: str) -> Waiting[bool]:
        """Whether one of a format's strings comes next. Nothing is consumed, and blank ones are passed over."""
        start = self.position
        for text in texts:
            if text.strip() and (yield from self.accept_marks(text)):
                self.position = start
                return True
        return False

    def until(self, marks: Sequence[str], emit: Emit) -> Waiting[bool]:
        """Emit the text up to the first of `marks`, and return whether one was found.

        The mark and the white space before it are left unread. If there is no mark, all of the text is emitted.
        """
        if not marks:
            while (yield from self.peek()):
                emit(self.take_to(self._length))
            return False
        searched = self.position  # From the cursor to here, there is only white space.
        while True:
            ahead = self.between(searched, searched + _STRIDE_CHARS)
            is_all = searched + len(ahead) == self._length
            found = min((place for place in map(ahead.find, marks) if place >= 0), default=-1)
            if found < 0 and is_all and self.has_ended:
                emit(self.take_to(self._length))
                return False
            mark_start = found if found >= 0 else min(partial_match(ahead, mark) for mark in marks)
            if certain := ahead[:mark_start].rstrip(SPACE):
                emit(self.take_to(searched + len(certain)))
            if found >= 0:
                return True
            searched += mark_start
            if is_all:
                yield

    def json_value(self, emit: Emit, closer: str = "") -> Waiting[bool]:
        """Emit one JSON value, of which only the brackets and quotes are checked. Return whether it was complete.

        A value that lacks its end stops before `closer`, where that cannot be a part of it.
        """
        if (yield from self.peek()) not in ("{", "[", '"'):
            word = yield from self.take_run(f"{ALPHANUMERIC}|[-+.]")
            emit(word)
            return bool(word)
        depth = 0
        in_string = is_escaped = False
        while (yield from self.peek()):
            start = self.position
            mark = f"\n{closer}" if in_string else closer  # A JSON string cannot hold a raw line break.
            if closer and (yield from self.accept(mark, after="")):
                self.position = start
                return False
            for char in self._ahead(_STRIDE_CHARS):
                if closer and self.position > start and char == ("\n" if in_string else closer[0]):
                    break
                self.position += 1
                if is_escaped or (in_string and char == "\\"):
                    is_escaped = not is_escaped
                elif char == '"':
                    in_string = not in_string
                elif not in_string:
                    if char in "{[":
                        depth += 1
                    elif char in "}]":
                        depth -= 1
                if depth == 0 and not in_string:
                    emit(self.between(start, self.position))
                    return True
            emit(self.between(start, self.position))
        return False

    def _ahead(self, num_chars: int) -> str:
        return self.between(self.position, self.position + num_chars)
