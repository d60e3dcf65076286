"""Tokenizes a long text a window at a time, with the same result as all at once.

`tokenizers` takes up to 550 bytes of memory for each byte of a text, which is gigabytes for a long prompt. But a token
depends only on the text near it. So the windows overlap, and two are joined at a seam: a token that both of them have
at the same place, well away from their cut ends.

    first window    ... the| quick| brown| fox| ju
    second window           quick| brown| fox| jumps| over ...
                                   ^ seam
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenizers.models import BPE

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.validation import check_text

MAX_WINDOW_CHARS = 131_072
_STRIDE_CHARS = 16_384  # From one seam to the next.
_MARGIN_CHARS = 512  # How far a window goes on after its seam.
_MARGIN_TOKENS = 16  # How far before a seam the next window starts.
_VISIBLE = re.compile(r"\S")


class Stretch(NamedTuple):
    """Some consecutive tokens of a text, and the character at which each starts."""

    token_ids: list[int]
    starts: list[int]


class _Window:
    """The tokens of `text[start:end]`. Its methods take and give places in the whole text."""

    def __init__(self, backend: Any, text: str, start: int, end: int, add_special_tokens: bool) -> None:
        if end - start > MAX_WINDOW_CHARS:
            raise InvalidRequestError(
                f"prompt has white space or a word that runs on past the limit of {MAX_WINDOW_CHARS} characters "
                "that are tokenized at once",
                "prompt",
            )
        self.start = start
        self._is_bpe = isinstance(backend.model, BPE)
        lead = "\n" if start else ""  # It takes the space that some tokenizers put at the start of a text.
        self._origin = start - len(lead)
        piece = lead + text[start:end]
        check_text("prompt", piece)
        # Only the batch form releases the GIL.
        (self._encoding,) = backend.encode_batch([piece], add_special_tokens=add_special_tokens)

    def index_at(self, place: int) -> int | None:
        """The index of the first token that covers a character, or None if the tokenizer drops that character."""
        index: int | None = self._encoding.char_to_token(place - self._origin)
        return index

    def stretch(self, first: int, end: int | None = None) -> Stretch:
        starts = [self._origin + start for start, _ in self._encoding.offsets[first:end]]
        return Stretch(self._encoding.ids[first:end], starts)

    def token(self, index: int) -> tuple[int, int, int]:
        """A token's id and extent, which both windows must agree on at a seam.

        BPE merges neighbours, so it can be joined within a word. Other models weigh a whole word at once, so for them
        the extent is the word's.
        """
        if self._is_bpe:
            start, end = self._encoding.token_to_chars(index)
        else:
            start, end = self._encoding.word_to_chars(self._encoding.token_to_word(index))
        return self._encoding.ids[index], self._origin + start, self._origin + end

    def start_before(self, index: int) -> int:
        """Where a window should start to find this token too: a little before it, at the start of a word if it can."""
        index -= _MARGIN_TOKENS
        word = self._encoding.token_to_word(index) if index >= 0 else None
        if word is None:
            return self.start
        token_start: int = self._encoding.token_to_chars(index)[0]
        word_start: int = self._encoding.word_to_chars(word)[0]
        start = word_start if token_start - word_start <= _MARGIN_CHARS else token_start
        return max(self.start, self._origin + start)


def tokenize_in_windows(backend: Any, text: str, add_special_tokens: bool) -> Iterator[Stretch]:
    """The tokens of a text, in stretches that each take a bounded time and memory.

    Every window gets the special tokens, of which only those at the ends of the whole text are outside the seams.
    """

    def window_past(start: int, seam: int) -> _Window:
        return _Window(backend, text, start, min(len(text), seam + _MARGIN_CHARS), add_special_tokens)

    seam = _next_seam(text, 0)
    window = window_past(0, seam)
    first = 0  # The window's tokens before this one have been yielded.
    while seam + _MARGIN_CHARS < len(text):
        next_seam = _next_seam(text, seam)
        end = window.index_at(seam)
        if end is not None:
            following = window_past(window.start_before(end), next_seam)
            index = following.index_at(seam)
            if index is not None and following.token(index) == window.token(end):
                yield window.stretch(first, end)
                window, first, seam = following, index, next_seam
                continue
        window, seam = window_past(window.start, next_seam), next_seam  # They disagree, so try further on.
    yield window.stretch(first)


def _next_seam(text: str, seam: int) -> int:
    """The next place to try as a seam. It is never in white space, whose tokens can depend on how a long run ends."""
    start = seam + _STRIDE_CHARS
    visible = _VISIBLE.search(text, start, start + MAX_WINDOW_CHARS)
    return visible.start() if visible else start + MAX_WINDOW_CHARS
