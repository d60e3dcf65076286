"""Collects the rules of a grammar in llguidance's Lark, in which a format's marks may be special tokens."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator

from ekiden_frontend.text.markup import split_marks

FindSpecial = Callable[[str], int | None]

ANY_TEXT = "/(?s:.*)/"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """A regular expression as Lark writes it."""
    escapes = {"/": r"\/", "\n": r"\n"}
    return "/" + re.sub(r"(?s)\\.|[/\n]", lambda match: escapes.get(match[0], match[0]), pattern) + "/"


def without(*marks: str) -> str:
    """The terminal for any text that contains none of `marks`. A negation alone would match special tokens too."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(quote, marks))}) {ANY_TEXT})"


class Rules:
    """A grammar's rules so far. Its methods each return a Lark expression, and add any rules that it needs."""

    def __init__(self, find_special: FindSpecial) -> None:
        self.lines: list[str] = []
        self._find_special = find_special
        self._names: dict[tuple[str, str, str], str] = {}
        self._num_reserved = 0

    def rule(self, body: str, options: str = "") -> str:
        return self._add("rule", options, body)

    def terminal(self, body: str) -> str:
        return self._add("TERMINAL", "", body)

    def reserve(self) -> str:
        """The name of a rule that `define` will write."""
        self._num_reserved += 1
        return f"value{self._num_reserved}"

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Take back the rules of a block that raises."""
        lines, names = self.lines.copy(), self._names.copy()
        try:
            yield
        except Exception:
            self.lines, self._names = lines, names
            raise

    def either(self, options: list[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        """One of a format's strings. Each mark in it is its token if that is a special one, and otherwise its text."""
        return " ".join(self._piece(piece) for piece in self._pieces(text))

    def text_through(self, mark: str, text: str = ANY_TEXT) -> str:
        """The terminal `text`, up to and including the first `mark`."""
        first, *rest = self._pieces(mark)
        if self._find_special(first) is not None:
            return f"{self.terminal(text)} {self.literal(mark)}"
        if rest:  # A special token follows, which no text can run past.
            return " ".join([self.terminal(f"({text}) {quote(first)}"), *map(self._piece, rest)])
        return self.rule(f"{self.terminal(text)} {quote(mark)}", "[lazy]")

    def _pieces(self, text: str) -> list[str]:
        """The special tokens in a string, and the texts between them."""
        pieces: list[str] = []
        for piece in split_marks(text):
            if pieces and self._find_special(piece) is None and self._find_special(pieces[-1]) is None:
                piece = pieces.pop() + piece
            pieces.append(piece)
        return pieces

    def _piece(self, piece: str) -> str:
        token_id = self._find_special(piece)
        return quote(piece) if token_id is None else f"<[{token_id}]>"

    def _add(self, prefix: str, options: str, body: str) -> str:
        if (prefix, options, body) not in self._names:
            name = self._names[prefix, options, body] = f"{prefix}{len(self._names)}"
            self.lines.append(f"{name}{options}: {body}")
        return self._names[prefix, options, body]
