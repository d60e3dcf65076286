"""A model's tokenizer, with the exact bytes of each token."""

import asyncio
import functools
import itertools
import re
from typing import Any

from ekiden_frontend.text.files import load_backend, step_types
from ekiden_transport.validation import check_text, prompt_too_long

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_INLINE_CHARS = 2000  # About a millisecond of work. Longer texts go to a thread, so that streams keep flowing.


class Tokenizer:
    def __init__(self, files: dict[str, bytes]) -> None:
        self._backend = load_backend(files)
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        steps = step_types(self._backend.decoder)
        self._is_byte_level = "ByteLevel" in steps
        self._has_byte_fallback = "ByteFallback" in steps
        # Some decoders drop a leading space. Decoding after an ordinary token shows how a token reads mid-text.
        self._anchor = self._backend.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_len = len(self.decode(self._anchor))

    async def encode(self, text: str, add_special_tokens: bool, max_tokens: int) -> list[int]:
        """A text that cannot possibly fit `max_tokens` is refused without being tokenized."""
        if len(text) > max_tokens and len(text) > max_tokens * self._longest_token_chars:
            raise prompt_too_long(f"it has {len(text)} characters, and the maximum context length is {max_tokens}")
        token_ids: list[int] = (await self._encode(text, add_special_tokens)).ids
        return token_ids

    async def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """The character at which each token of `encode` starts."""
        encoding = await self._encode(text, add_special_tokens)
        return list(itertools.accumulate((start for start, _ in encoding.offsets), max))

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=False)
        return text

    def decode_continuation(self, token_ids: list[int]) -> str:
        """The text that the tokens add when they follow other text."""
        return self.decode(self._anchor + token_ids)[self._anchor_len :]

    def fallback_byte(self, token_id: int) -> int | None:
        """The value of a token such as `<0xE2>`."""
        match = self._has_byte_fallback and _BYTE_TOKEN.fullmatch(self._backend.id_to_token(token_id) or "")
        return int(match[1], 16) if match else None

    def has_token(self, token_id: int) -> bool:
        """A model's vocabulary is often padded past its tokenizer's."""
        return self._backend.id_to_token(token_id) is not None

    def token_bytes(self, token_id: int) -> bytes:
        """These may be only part of a character."""
        if (value := self.fallback_byte(token_id)) is not None:
            return bytes([value])
        if self._is_byte_level and token_id not in self._added:
            token = self._backend.id_to_token(token_id) or ""
            if all(char in _BYTE_OF_CHAR for char in token):
                return bytes(_BYTE_OF_CHAR[char] for char in token)
        return self.decode_continuation([token_id]).encode()

    async def _encode(self, text: str, add_special_tokens: bool) -> Any:
        check_text("prompt", text)
        if len(text) <= _INLINE_CHARS:
            return self._backend.encode(text, add_special_tokens=add_special_tokens)
        # Only the batch form releases the GIL.
        return (await asyncio.to_thread(self._backend.encode_batch, [text], add_special_tokens=add_special_tokens))[0]

    @functools.cached_property
    def _longest_token_chars(self) -> int:
        return max(map(len, self._backend.get_vocab()))


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and number the others from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


_BYTE_OF_CHAR = _byte_level_alphabet()
