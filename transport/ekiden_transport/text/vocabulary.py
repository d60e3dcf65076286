"""A model's tokens, with the exact bytes of each. The frontend decodes with it, and grammars are matched against it."""

import re

from ekiden_transport.text.tokenizer_files import load_backend, step_types

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Looks up the text and bytes of token ids. `backend` is the underlying `tokenizers.Tokenizer`."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.backend = load_backend(files)
        self._added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        steps = step_types(self.backend.decoder)
        self._is_byte_level = "ByteLevel" in steps
        self._has_byte_fallback = "ByteFallback" in steps
        # Some decoders drop a leading space. Decoding after an ordinary token shows how a token reads mid-text.
        self._anchor = self.backend.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_len = len(self.decode(self._anchor))

    def decode(self, token_ids: list[int]) -> str:
        text: str = self.backend.decode(token_ids, skip_special_tokens=False)
        return text

    def decode_continuation(self, token_ids: list[int]) -> str:
        """The text that the tokens add when they follow other text."""
        return self.decode(self._anchor + token_ids)[self._anchor_len :]

    def fallback_byte(self, token_id: int) -> int | None:
        """The byte that a token such as `<0xE2>` stands for, or None for any other token."""
        if not self._has_byte_fallback:
            return None
        match = _BYTE_TOKEN.fullmatch(self.backend.id_to_token(token_id) or "")
        return int(match[1], 16) if match else None

    def has_token(self, token_id: int) -> bool:
        """Whether the tokenizer knows this id. A model's vocabulary is often padded past its tokenizer's."""
        return self.backend.id_to_token(token_id) is not None

    def special_id(self, text: str) -> int | None:
        """The id of the special token that is written as `text`, or None if there is none."""
        token_id: int | None = self.backend.token_to_id(text)
        return token_id if token_id in self.special_ids else None

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text, which may be only part of a character."""
        value = self.fallback_byte(token_id)
        if value is not None:
            return bytes([value])
        if self._is_byte_level and token_id not in self._added:
            try:
                return bytes(map(_BYTE_OF_CHAR.__getitem__, self.backend.id_to_token(token_id) or ""))
            except KeyError:
                pass
        return self.decode_continuation([token_id]).encode()


def _byte_level_alphabet() -> dict[str, int]:
    """The byte that each character of a byte-level vocabulary stands for.

    Such vocabularies write a visible Latin-1 byte as itself, and number the others from U+0100.
    """
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


_BYTE_OF_CHAR = _byte_level_alphabet()
