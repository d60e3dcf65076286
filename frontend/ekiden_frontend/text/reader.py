"""Reads text that is still arriving. A method yields whenever its result depends on what has not come yet.

A parser written with these therefore does the same, however the text is split.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from ekiden_frontend.text.stops import partial_match

T = TypeVar("T")
Waiting = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = " \t\r\n"


class Reader:
    """A cursor in a growing text. Its methods are generators, which a parser calls with `yield from`.

    The owner appends to `text`, sets `has_ended` after the last piece, and resumes the parser.
    """

    def __init__(self) -> None:
        self.text = ""
        self.has_ended = False
        self.position = 0  # A parser may set it back.

    def peek(self) -> Waiting[str]:
        """The next character, or an empty string at the end of the text."""
        while self.position == len(self.text) and not self.has_ended:
            yield
        return self.text[self.position : self.position + 1]

    def take_while(self, is_wanted: Callable[[str], bool]) -> Waiting[str]:
        start = self.position
        while (char := (yield from self.peek())) and is_wanted(char):
            self.position += 1
        return self.text[start : self.position]

    def skip(self, chars: str = SPACE) -> Waiting[str]:
        return self.take_while(chars.__contains__)

    def accept(self, literal: str, after: str = SPACE) -> Waiting[bool]:
        """Consume `literal`, with any of the characters in `after` that precede it, and return True.

        If the literal does not come next, consume nothing and return False.
        """
        start = self.position
        yield from self.skip(after)
        while (seen := self.text[self.position : self.position + len(literal)]) != literal:
            if self.has_ended or not literal.startswith(seen):
                self.position = start
                return False
            yield
        self.position += len(literal)
        return True

    def until(self, mark: str, emit: Emit) -> Waiting[bool]:
        """Emit the text up to `mark`, and return whether the mark was found.

        The mark and the white space before it are left unread. If there is no mark, all of the text is emitted.
        """
        while True:
            rest = self.text[self.position :]
            found = rest.find(mark) if mark else -1
            length = len(rest)
            if found >= 0 or (mark and not self.has_ended):
                mark_start = found if found >= 0 else partial_match(rest, mark)
                length = len(rest[:mark_start].rstrip(SPACE))
            emit(rest[:length])
            self.position += length
            if found >= 0 or self.has_ended:
                return found >= 0
            yield

    def json_value(self, emit: Emit, closer: str = "") -> Waiting[bool]:
        """Emit one JSON value, of which only the brackets and quotes are checked. Return whether it was complete.

        A value that lacks its end stops before `closer`, where that cannot be a part of it.
        """
        if (yield from self.peek()) not in ("{", "[", '"'):
            word = yield from self.take_while(lambda char: char.isalnum() or char in "+-.")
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
            for char in self.text[start:]:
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
                    emit(self.text[start : self.position])
                    return True
            emit(self.text[start : self.position])
        return False
