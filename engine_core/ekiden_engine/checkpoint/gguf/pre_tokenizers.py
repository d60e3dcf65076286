"""How each family of byte-level tokenizers cuts a text into words, before it merges the bytes within each word.

A GGUF file only names the family, in `tokenizer.ggml.pre`. These are the steps of each family's own tokenizer.json.
llama.cpp's differ in places: it gives Falcon 3 the pattern of Llama 3, for one.
"""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, Punctuation, Sequence, Split


@dataclass(frozen=True)
class PreTokenizer:
    """What one family's tokenizer does that its tokens and merges do not show."""

    steps: tuple[Any, ...]  # Each is a step of `tokenizers`, or a regex whose matches are set apart.
    composes: bool = False  # The text is first normalized to NFC.
    ignores_merges: bool = False  # A word that is a token is taken whole, even if no merges lead to it.
    adds_bos: bool = False  # For files that do not say.

    def build(self) -> Any:
        """The `tokenizers` object that takes these steps."""
        return Sequence([Split(Regex(step), "isolated") if isinstance(step, str) else step for step in self.steps])


_TO_BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
_GPT2_WORDS_TO_BYTES = ByteLevel(add_prefix_space=False, use_regex=True)
_EACH_DIGIT = Digits(individual_digits=True)
_PUNCTUATION_RUNS = Punctuation("contiguous")

# The parts that the families' patterns share.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes one space or symbol before it.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


_LLAMA3_WORDS = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", _THREE_DIGITS, _SYMBOLS + r"[\r\n]*", _SPACES)
_QWEN2_WORDS = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS + r"[\r\n]*", _SPACES)
_QWEN35_WORDS = _any_of(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_SEED_WORDS = _any_of(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS, _SPACES)
_TEKKEN_WORDS = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", _DIGIT, _SYMBOLS + r"[\r\n/]*", _SPACES
)
_GPT4O_WORDS = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
    _THREE_DIGITS,
    _SYMBOLS + r"[\r\n/]*",
    _SPACES,
)
_DEEPSEEK3_WORDS = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"

_GPT2 = PreTokenizer((_GPT2_WORDS_TO_BYTES,))
_NEOX = PreTokenizer((_GPT2_WORDS_TO_BYTES,), composes=True)
_STARCODER = PreTokenizer((_EACH_DIGIT, _GPT2_WORDS_TO_BYTES))
_LLAMA3 = PreTokenizer((_LLAMA3_WORDS, _TO_BYTES), ignores_merges=True, adds_bos=True)
_LLAMA3_WITHOUT_BOS = PreTokenizer((_LLAMA3_WORDS, _TO_BYTES), ignores_merges=True)
_QWEN2 = PreTokenizer((_QWEN2_WORDS, _TO_BYTES), composes=True)
_TEKKEN = PreTokenizer((_TEKKEN_WORDS, _TO_BYTES), ignores_merges=True, adds_bos=True)
_GPT4O = PreTokenizer((_GPT4O_WORDS, _TO_BYTES), ignores_merges=True)
_DEEPSEEK3 = PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3_WORDS, _TO_BYTES))

PRE_TOKENIZERS = {
    "command-r": PreTokenizer((_EACH_DIGIT, _GPT2_WORDS_TO_BYTES), composes=True),
    "dbrx": PreTokenizer((_LLAMA3_WORDS, _TO_BYTES)),  # Also Phi-4, OLMo 2 and Granite 4.
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_SCRIPTS, _EACH_DIGIT, _TO_BYTES)),
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": _DEEPSEEK3,
    "exaone4": _GPT2,
    "falcon": PreTokenizer((_PUNCTUATION_RUNS, _GPT2_WORDS_TO_BYTES, Digits(individual_digits=False), "[0-9]{3}")),
    "falcon-h1": PreTokenizer((_PUNCTUATION_RUNS, _TEKKEN_WORDS, _TO_BYTES, "[0-9]")),
    "falcon3": PreTokenizer((_PUNCTUATION_RUNS, _GPT2_WORDS_TO_BYTES, _EACH_DIGIT)),
    "glm4": _LLAMA3_WITHOUT_BOS,
    "gpt-2": _GPT2,
    "gpt-4o": _GPT4O,  # Also gpt-oss and Phi-4-mini.
    "granite-docling": _GPT2,
    "hunyuan-dense": _DEEPSEEK3,
    "lfm2": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "llama4": _GPT4O,
    "mellum": _GPT2,
    "mpt": _NEOX,
    "olmo": _NEOX,
    "phi-2": _GPT2,
    "pixtral": _TEKKEN,
    "qwen2": _QWEN2,  # Also Qwen2.5 and Qwen3.
    "qwen35": PreTokenizer((_QWEN35_WORDS, _TO_BYTES), composes=True),
    "refact": _STARCODER,  # Also Granite 3.
    "seed-coder": PreTokenizer((_SEED_WORDS, _TO_BYTES), composes=True),
    "smaug-bpe": _LLAMA3_WITHOUT_BOS,  # Also SmolLM3.
    "smollm": _STARCODER,
    "stablelm2": PreTokenizer((_QWEN2_WORDS, _TO_BYTES)),
    "starcoder": _STARCODER,
    "tekken": _TEKKEN,  # Mistral's, from Nemo on.
}
