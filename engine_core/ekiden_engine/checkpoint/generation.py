"""A model's end tokens and its defaults for sampling."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ekiden_engine.checkpoint.settings import convert, read_json, read_optional
from ekiden_transport.errors import InvalidRequestError, StartupError
from ekiden_transport.protocol.messages import SamplingParams
from ekiden_transport.protocol.validation import check_sampling
from ekiden_transport.support.nulls import without_nulls

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
# Each with the value at which it does nothing.
_UNAPPLIED: dict[str, int | None] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
_TOKENIZER_CONFIGS = "tokenizer_config.json", "special_tokens_map.json"


class _AddedToken(Struct):
    """A token that the tokenizer's files add to the trained vocabulary."""

    content: str
    id: int = -1


class _TokenizerFile(Struct):
    """The part of tokenizer.json that is read here."""

    added_tokens: list[_AddedToken] = []


class _TokenizerConfigFile(Struct):
    """The part of tokenizer_config.json that is read here."""

    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] | None = None


def read_eos_token_ids(
    folder: Path, in_config: int | list[int] | None, generation: dict[str, Any], vocab_size: int
) -> tuple[int, ...]:
    """Every end token that config.json, generation_config.json or the tokenizer's config names.

    Chat models often name their end-of-turn token in only one of the three.
    """
    declared = generation.get("eos_token_id")
    declared = convert(declared, int | list[int] | None, folder / "generation_config.json")
    token_ids: set[int] = set()
    for each in (in_config, declared):
        if isinstance(each, int):
            token_ids.add(each)
        elif each is not None:
            token_ids.update(each)
    token_ids |= read_tokenizer_eos(folder)
    return tuple(sorted(token_id for token_id in token_ids if 0 <= token_id < vocab_size))


def read_tokenizer_eos(folder: Path) -> set[int]:
    """The ids of the end token that a folder's tokenizer names."""
    if not (folder / "tokenizer.json").is_file():
        return set()
    settings, older = (_read_tokenizer_config(folder / name) for name in _TOKENIZER_CONFIGS)
    named = [settings.eos_token, older.eos_token] if settings.added_tokens_decoder is None else [settings.eos_token]
    texts = {each.content if isinstance(each, _AddedToken) else each for each in named if each}
    if not texts:
        return set()
    added = {token.id: token for token in read_json(folder / "tokenizer.json", _TokenizerFile).added_tokens}
    tokens = (settings.added_tokens_decoder or {}) | added
    return {token_id for token_id, token in tokens.items() if token.content in texts}


def unapplied_options(folder: Path) -> list[str]:
    """The options of generation_config.json that would change what transformers generates, and are not applied."""
    generation = read_optional(folder / "generation_config.json")
    return [name for name, idle in _UNAPPLIED.items() if generation.get(name) not in (None, idle, [])]


def _read_tokenizer_config(path: Path) -> _TokenizerConfigFile:
    return read_json(path, _TokenizerConfigFile) if path.is_file() else _TokenizerConfigFile()


def read_generation_defaults(path: Path, generation: dict[str, Any], vocab_size: int) -> SamplingParams:
    """The model's own sampling defaults, checked. `generation` came from the file at `path`."""
    values = {name: generation.get(name) for name in _SAMPLING_DEFAULTS}
    values["max_tokens"] = generation.get("max_new_tokens")
    defaults: SamplingParams = convert(without_nulls(values), SamplingParams, path)
    try:
        check_sampling(defaults, vocab_size)
    except InvalidRequestError as error:
        raise StartupError(f"cannot read {path}: {error}; fix it, or download the model again") from None
    return defaults
