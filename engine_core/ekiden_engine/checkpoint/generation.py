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
    content: str
    id: int = -1


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []


class _TokenizerConfigFile(Struct):
    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] | None = None


def read_eos_token_ids(
    folder: Path, in_config: int | list[int] | None, generation: dict[str, Any], vocab_size: int
) -> tuple[int, ...]:
    """Chat models often name their end-of-turn token in only one of the three files that can."""
    declared = generation.get("eos_token_id")
    declared = convert(declared, int | list[int] | None, folder / "generation_config.json")
    token_ids: set[int] = set()
    for each in (in_config, declared):
        token_ids.update([each] if isinstance(each, int) else each or [])
    if (folder / "tokenizer.json").is_file() and (folder / "tokenizer_config.json").is_file():
        settings = read_json(folder / "tokenizer_config.json", _TokenizerConfigFile)
        text = settings.eos_token.content if isinstance(settings.eos_token, _AddedToken) else settings.eos_token
        added = {token.id: token for token in read_json(folder / "tokenizer.json", _TokenizerFile).added_tokens}
        token_ids.update(
            id for id, token in ((settings.added_tokens_decoder or {}) | added).items() if token.content == text
        )
    return tuple(sorted(token_id for token_id in token_ids if 0 <= token_id < vocab_size))


def read_generation_defaults(folder: Path, generation: dict[str, Any], vocab_size: int) -> SamplingParams:
    path = folder / "generation_config.json"
    values = {name: generation.get(name) for name in _SAMPLING_DEFAULTS}
    values["max_tokens"] = generation.get("max_new_tokens")
    defaults: SamplingParams = convert(without_nulls(values), SamplingParams, path)
    try:
        check_sampling(defaults, vocab_size)
    except InvalidRequestError as error:
        raise StartupError(f"cannot read {path}: {error}; fix it, or download the model again") from None
    return defaults
