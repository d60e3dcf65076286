"""Compiles a request's grammar with llguidance: first in the frontend's checker, then in the engine that uses it."""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.text.vocabulary import Vocabulary

_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_lexer_fuel=2_000_000, step_max_items=500_000, verbose_errors=False
)
_MAX_REASON_CHARS = 400
_LONG_TEXT_CHARS = 4096


class GrammarCompiler:
    """Compiles grammars against one model's vocabulary. It is also the tokenizer object that llguidance is given.

    llguidance can read a tokenizer itself, but then fails on grammars that spell out a token like `<tool_call>`. Here
    only the tokens marked as special are set apart from text.
    """

    bos_token_id = None

    def __init__(self, files: dict[str, bytes], vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        vocabulary = Vocabulary(files)
        self.special_id = vocabulary.special_id
        self._backend = vocabulary.backend
        self._backend.encode_special_tokens = True
        # `TokenizerWrapper` reads these three.
        self.eos_token_id = eos_token_ids[0]
        self.special_token_ids = sorted({*eos_token_ids, *(id for id in vocabulary.special_ids if id < vocab_size)})
        self.tokens = list(map(vocabulary.token_bytes, range(vocab_size)))
        self._tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=list(eos_token_ids))

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher at the start of `grammar`. Raise `InvalidRequestError` if the grammar cannot be used.

        llguidance releases the GIL while it compiles, so other threads run meanwhile.
        """
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequestError(describe_error(matcher), "grammar")
        return matcher

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize text that a grammar forces, as the tokenizer usually would. llguidance calls this.

        Some tokenizers add a space at the start of a text. The second try puts a line break first to take that space,
        and then drops the line break's tokens.
        """
        if not data:
            return []
        for prefix in ("", "\n"):
            token_ids = self._encode(prefix + data.decode())
            if max(token_ids, default=0) < len(self.tokens):
                for start in range(len(prefix) * 2 + 1):
                    if b"".join(self.tokens[id] for id in token_ids[start:]) == data:
                        return token_ids[start:]
        if not hasattr(self, "_tokenizer"):  # llguidance also calls this while `__init__` is building that.
            return []
        return self._tokenizer.greedy_tokenize(data.decode())

    def _encode(self, text: str) -> list[int]:
        if len(text) < _LONG_TEXT_CHARS:
            encoding = self._backend.encode(text, add_special_tokens=False)
        else:  # Only the call for a batch releases the GIL, so that an engine's steps go on meanwhile.
            (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        token_ids: list[int] = encoding.ids
        return token_ids


def describe_error(matcher: LLMatcher) -> str:
    """Why a matcher has failed, as one short line."""
    return " ".join(matcher.get_error().partition("<non-verbose/>")[0].split())[:_MAX_REASON_CHARS]
