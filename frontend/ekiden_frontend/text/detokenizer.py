"""Decodes tokens one at a time. The pieces join to exactly what the tokenizer gives for all of them at once."""

import codecs

from ekiden_frontend.text.tokenizer import Tokenizer


class Detokenizer:
    """Turns one sequence's tokens into text as they arrive, holding back characters that are not yet complete.

    `skipped_ids` give no text. `follows_text` says that the first token continues a text, so it keeps any leading
    space.
    """

    def __init__(self, tokenizer: Tokenizer, skipped_ids: frozenset[int], follows_text: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped_ids
        self._follows_text = follows_text
        self._pending: list[int] = []  # The tokens since the last character boundary that is certain.
        self._settled_chars = 0  # The length of the text before them.
        self._released_chars = 0  # How much of their own text has been returned.
        self._whole_chars = 0  # How many of their characters are complete.
        self._byte_run = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def offset(self) -> int:
        """Where in the text the next token starts. One that finishes a character starts where that does."""
        return self._settled_chars + self._whole_chars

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
        self._released_chars = self._whole_chars = len(text) - 1
        return piece

    def flush(self) -> str:
        """Return whatever is still held back, at the end of the sequence."""
        return self._settle(self._decode()) if self._pending else ""

    def _decode(self) -> str:
        if self._follows_text:
            return self._tokenizer.decode_continuation(self._pending)
        return self._tokenizer.decode(self._pending)

    def _settle(self, text: str) -> str:
        """Accept `text` as that of the pending tokens, and return the part of it that has not been returned yet."""
        piece = text[self._released_chars :]
        self._settled_chars += len(text)
        self._pending = []
        self._released_chars = self._whole_chars = 0
        self._follows_text = True
        return piece
