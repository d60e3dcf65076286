"""Decodes tokens one at a time. The pieces join to exactly what the tokenizer gives for all of them at once."""

import asyncio
import codecs
import functools
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ekiden_frontend import budget
from ekiden_frontend.text.tokenizer import INLINE_TOKENS, Tokenizer
from ekiden_transport.errors import InvalidRequestError

MAX_DECODED_CHARS = 16 << 20
_TOKENS_IN_A_TURN = 512
_MAX_CHAR_TOKENS = 4  # A character has at most four bytes, and a token has at least one.


class Detokenizer:
    """Turns one sequence's tokens into text as they arrive, holding back characters that are not yet complete.

    `skipped_ids` give no text. `follows_text` says that the first token continues a text, so it keeps any leading
    space.
    """

    def __init__(self, tokenizer: Tokenizer, skipped_ids: frozenset[int], follows_text: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped_ids
        self._follows_text = follows_text
        self._pending: list[int] = []  # The tokens whose text may yet change.
        self._settled_chars = 0  # The length of the text before them.
        self._released_chars = 0  # How much of their own text has been returned.
        self._whole_chars = 0  # How many of their characters are complete.
        self._byte_run = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def offset(self) -> int:
        """Where in the text the next token starts. One that finishes a character starts where that does."""
        return self._settled_chars + self._whole_chars

    @property
    def num_pending(self) -> int:
        """How many tokens the next call may have to decode at once. Only a run of byte tokens makes that many."""
        return len(self._pending)

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that has become certain."""
        if token_id in self._skipped:
            return ""
        if self._follows_text and not self._pending:  # The usual case, which is a cached look-up.
            whole = self._tokenizer.whole_text(token_id)
            if whole is not None:
                self._settled_chars += len(whole)
                return whole
        if not self._tokenizer.has_token(token_id):
            return ""
        self._pending.append(token_id)
        byte = self._tokenizer.fallback_byte(token_id)
        if byte is not None:
            # One bad byte would turn its whole run into replacement characters, so none of the run is certain yet.
            self._whole_chars += len(self._byte_run.decode(bytes([byte])))
            return ""
        self._byte_run.reset()
        text = self._decode()
        if not text.endswith("\ufffd"):
            return self._settle(text)
        piece = text[self._released_chars : -1]
        if len(self._pending) > 2 * _MAX_CHAR_TOKENS:
            text = self._keep_last_tokens(text)
        self._released_chars = self._whole_chars = len(text) - 1
        return piece

    def flush(self) -> str:
        """Return whatever is still held back, at the end of the sequence."""
        return self._settle(self._decode()) if self._pending else ""

    def _decode(self) -> str:
        if self._follows_text:
            return self._tokenizer.decode_continuation(self._pending)
        return self._tokenizer.decode(self._pending)

    def _keep_last_tokens(self, text: str) -> str:
        """Drop the pending tokens that cannot be part of the last character of `text`, and return the text of the rest.

        Otherwise a run of tokens that each end within a character would be decoded again and again. The rest may start
        within a character too, but that part of its text counts as returned already.
        """
        del self._pending[:-_MAX_CHAR_TOKENS]
        self._follows_text = True
        rest = self._decode()
        self._settled_chars += len(text) - len(rest)
        return rest

    def _settle(self, text: str) -> str:
        """Accept `text` as that of the pending tokens, and return the part of it that has not been returned yet."""
        piece = text[self._released_chars :]
        self._settled_chars += len(text)
        self._pending = []
        self._released_chars = self._whole_chars = 0
        self._follows_text = True
        return piece


class DecodedText(NamedTuple):
    """The text of some tokens, with the character at which each of them starts."""

    text: str
    offsets: list[int]


async def decode_all(
    tokenizer: Tokenizer, token_lists: Iterable[list[int]], field: str, with_offsets: bool = False
) -> list[DecodedText]:
    """Decode a request's lists of tokens without holding up the event loop, and charge it for their texts.

    `field` is blamed if the texts together are too long.
    """
    decoded, chars_left = [], MAX_DECODED_CHARS
    for token_ids in token_lists:
        detokenizer = Detokenizer(tokenizer, frozenset(), follows_text=False)
        texts: list[str] = []
        offsets: list[int] = []
        for start in range(0, len(token_ids), _TOKENS_IN_A_TURN):
            some = token_ids[start : start + _TOKENS_IN_A_TURN]
            turn = functools.partial(_push_all, detokenizer, some, offsets if with_offsets else [])
            texts.append(await _take_turn(detokenizer, turn))
            if detokenizer.offset > chars_left:
                raise InvalidRequestError(f"{field} decodes to more than {MAX_DECODED_CHARS} characters", field)
        text = "".join([*texts, await _take_turn(detokenizer, detokenizer.flush)])
        budget.charge(sys.getsizeof(text), f"the text of {field}")
        chars_left -= len(text)
        decoded.append(DecodedText(text, offsets))
    return decoded


def _push_all(detokenizer: Detokenizer, token_ids: list[int], offsets: list[int]) -> str:
    """The text that the tokens make certain. Where each starts is appended to `offsets`."""
    pieces = []
    for token_id in token_ids:
        offsets.append(detokenizer.offset)
        pieces.append(detokenizer.push(token_id))
    return "".join(pieces)


async def _take_turn(detokenizer: Detokenizer, turn: Callable[[], str]) -> str:
    if detokenizer.num_pending > INLINE_TOKENS:
        return await asyncio.to_thread(turn)
    await asyncio.sleep(0)
    return turn()
