"""A model's end tokens and its defaults for sampling."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ekiden_engine.checkpoint.settings import convert, read_json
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
    if (folder / "tokenizer.json").is_file() and (folder / "tokenizer_config.json").is_file():
        settings = read_json(folder / "tokenizer_config.json", _TokenizerConfigFile)
        text = settings.eos_token.content if isinstance(settings.eos_token, _AddedToken) else settings.eos_token
        added = {token.id: token for token in read_json(folder / "tokenizer.json", _TokenizerFile).added_tokens}
        tokens = (settings.added_tokens_decoder or {}) | added
        token_ids.update(token_id for token_id, token in tokens.items() if token.content == text)
    return tuple(sorted(token_id for token_id in token_ids if 0 <= token_id < vocab_size))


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
