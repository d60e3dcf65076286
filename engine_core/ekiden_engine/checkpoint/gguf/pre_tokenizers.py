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
_TEKKEN_NUMBERS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # In threes, counted from the right.
_TEKKEN_NUM3_WORDS = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", _TEKKEN_NUMBERS, _SYMBOLS + r"[\r\n/]*", _SPACES
)
_GPT4O_WORDS = _any_of(
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
    _THREE_DIGITS,
    _SYMBOLS + r"[\r\n/]*",
    _SPACES,
)
_KIMI_UPPER, _KIMI_LOWER = (rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER))
_KIMI_WORDS = _any_of(
    r"\p{Han}+",
    f"{_LEAD}{_KIMI_UPPER}*{_KIMI_LOWER}+{_CONTRACTION}?",
    f"{_LEAD}{_KIMI_UPPER}+{_KIMI_LOWER}*{_CONTRACTION}?",
    _THREE_DIGITS,
    _SYMBOLS + r"[\r\n]*",
    _SPACES,
)
_DEEPSEEK3_WORDS = _any_of(
    r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_ASIAN_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"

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
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", _DEEPSEEK_PUNCTUATION, r"\s+$", _ASIAN_SCRIPTS, _EACH_DIGIT, _TO_BYTES)
    ),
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
    "kimi-k2": PreTokenizer((_KIMI_WORDS, _TO_BYTES), ignores_merges=True),
    "lfm2": _LLAMA3,
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "llama4": _GPT4O,
    "mellum": _GPT2,
    "minimax-m2": PreTokenizer((_GPT4O_WORDS, _TO_BYTES), composes=True),
    "mpt": _NEOX,
    "olmo": _NEOX,
    "phi-2": _GPT2,
    "pixtral": _TEKKEN,  # Also Nemotron-H.
    "qwen2": _QWEN2,  # Also Qwen2.5 and Qwen3.
    "qwen35": PreTokenizer((_QWEN35_WORDS, _TO_BYTES), composes=True),
    "refact": _STARCODER,  # Also Granite 3.
    "seed-coder": PreTokenizer((_SEED_WORDS, _TO_BYTES), composes=True),
    "smaug-bpe": _LLAMA3_WITHOUT_BOS,  # Also SmolLM3.
    "smollm": _STARCODER,
    "stablelm2": PreTokenizer((_QWEN2_WORDS, _TO_BYTES)),
    "starcoder": _STARCODER,
    "tekken": _TEKKEN,  # Mistral's, from Nemo on.
    "tekken-num3": PreTokenizer((_TEKKEN_NUM3_WORDS, _TO_BYTES), ignores_merges=True, adds_bos=True),
}
