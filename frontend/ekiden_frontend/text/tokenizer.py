"""Text to tokens, without holding up the event loop."""

import asyncio
import functools
import itertools
from typing import Any, Literal, NamedTuple

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.validation import MAX_BAD_WORDS, check_text, prompt_too_long
from ekiden_transport.text.tokenizer_files import read_json
from ekiden_transport.text.vocabulary import Vocabulary

_MAX_WORD_CHARS = 128
_INLINE_CHARS = 2000  # About a millisecond of work. Longer texts go to a thread, so that streams keep flowing.


class Truncation(NamedTuple):
    """How to cut a prompt that has more than `num_tokens` tokens."""

    num_tokens: int
    side: Literal["left", "right"]  # The side that is cut off.

    def apply(self, token_ids: list[int]) -> list[int]:
        return token_ids[-self.num_tokens :] if self.side == "left" else token_ids[: self.num_tokens]


class Tokenizer(Vocabulary):
    """A `Vocabulary` that also encodes text."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(files)
        self.files = files
        self.whole_text = functools.cache(self._whole_text)

    async def encode(
        self, text: str, add_special_tokens: bool, max_tokens: int, truncation: Truncation | None = None
    ) -> list[int]:
        """The token ids of `text`, truncated if that is asked for.

        A text that cannot possibly fit `max_tokens` is refused, or cut, before it is tokenized.
        """
        # The first test spares most texts the search for the longest token.
        if len(text) > max_tokens and len(text) > max_tokens * self._longest_token_chars:
            if truncation is None:
                raise prompt_too_long(f"it has {len(text)} characters, and the maximum context length is {max_tokens}")
            max_chars = max_tokens * self._longest_token_chars
            text = text[-max_chars:] if truncation.side == "left" else text[:max_chars]
        token_ids: list[int] = (await self._encode(text, add_special_tokens)).ids
        return truncation.apply(token_ids) if truncation else token_ids

    def cut(self, text: str, max_tokens: int) -> str:
        """Shorten a text without tokenizing it, so that it keeps at least its first `max_tokens` tokens."""
        return text if len(text) <= max_tokens else text[: max_tokens * self._longest_token_chars]

    @functools.cached_property
    def closes_texts(self) -> bool:
        """Whether encoding adds a special token at the end of a text."""
        return bool(self.backend.encode("a").special_tokens_mask[-1])

    @functools.cached_property
    def eos_id(self) -> int | None:
        """The end token that tokenizer_config.json names, if it is a special token."""
        named = read_json(self.files, "tokenizer_config.json").get("eos_token")
        return self.special_id(str(named.get("content") if isinstance(named, dict) else named))

    async def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """The character at which each token of `encode` starts."""
        encoding = await self._encode(text, add_special_tokens)
        return list(itertools.accumulate((start for start, _ in encoding.offsets), max))

    def spell_words(self, words: list[str]) -> list[tuple[int, ...]]:
        """The tokens of each bad word, at the start of a text and after a space."""
        if len(words) > MAX_BAD_WORDS or max(map(len, words), default=0) > _MAX_WORD_CHARS:
            raise InvalidRequestError(
                f"bad_words takes up to {MAX_BAD_WORDS} words, of up to {_MAX_WORD_CHARS} characters", "bad_words"
            )
        texts = {space + (word.lstrip(" ") or word) for word in words for space in ("", " ")}
        return sorted({tuple(self.backend.encode(text, add_special_tokens=False).ids) for text in texts})

    def _whole_text(self, token_id: int) -> str | None:
        """What a token adds after complete text, or None if that may depend on the tokens after it."""
        if not self.has_token(token_id) or self.fallback_byte(token_id) is not None:
            return None
        text = self.decode_continuation([token_id])
        return None if text.endswith("\ufffd") else text

    async def _encode(self, text: str, add_special_tokens: bool) -> Any:
        check_text("prompt", text)
        if len(text) <= _INLINE_CHARS:
            return self.backend.encode(text, add_special_tokens=add_special_tokens)
        # Only the batch form releases the GIL.
        return (await asyncio.to_thread(self.backend.encode_batch, [text], add_special_tokens=add_special_tokens))[0]

    @functools.cached_property
    def _longest_token_chars(self) -> int:
        return max(map(len, self.backend.get_vocab()))
