"""Reads and checks the keys of a GGUF header that describe the tokenizer."""

import collections
import enum
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from ekiden_engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from ekiden_transport.errors import StartupError

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_MODELS = ("gpt2", "llama", "gemma4")
# The name that transformers has for each token with a role, and the key of its id.
_ID_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "eot_token": "eot_token_id",
    "eom_token": "eom_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # The format spells it so.
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_NO_TOKEN = (-1, 2**32 - 1)  # Some writers store this for a role that no token has.


class TokenType(enum.IntEnum):
    """The values in `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # A special token, such as the end of a turn.
    USER_DEFINED = 4  # It is found in a text before any merging, as a special token is, but is ordinary text.
    UNUSED = 5
    BYTE = 6


class TokenizerHeader(Struct, frozen=True):
    """A GGUF file's tokenizer, with defaults for what the file leaves out. `tokens`, `types` and `scores` are by id."""

    architecture: str
    model: str
    pre: str
    tokens: list[str]
    types: list[int]
    scores: list[float]
    merges: list[str]  # Each is two tokens with a space between them.
    role_ids: dict[str, int]  # By names such as "bos_token".
    composes: bool  # The text is first normalized to NFC.
    adds_bos: bool
    adds_eos: bool
    adds_space_prefix: bool
    templates: dict[str, str]  # By name. The usual one is "default".


def read_tokenizer_header(metadata: Mapping[str, Any]) -> TokenizerHeader:
    """Raise `StartupError` if the tokenizer is of an unknown kind, or if its lists and ids do not fit together."""
    model = _read(metadata, _PREFIX + "model", str, "none")
    pre = _read(metadata, _PREFIX + "pre", str, "default")
    _check_kind(model, pre)
    tokens = _read(metadata, _PREFIX + "tokens", list[str], [])
    adds_bos = PRE_TOKENIZERS[pre].adds_bos if model == "gpt2" else True
    composes = model == "gpt2" and PRE_TOKENIZERS[pre].composes
    header = TokenizerHeader(
        architecture=_read(metadata, "general.architecture", str, ""),
        model=model,
        pre=pre,
        tokens=tokens,
        types=_read(metadata, _PREFIX + "token_type", list[int], [TokenType.NORMAL] * len(tokens)),
        scores=_read(metadata, _PREFIX + "scores", list[float], [0.0] * len(tokens)),
        merges=_read(metadata, _PREFIX + "merges", list[str], []),
        role_ids=_read_role_ids(metadata, _SENTENCEPIECE_IDS if model == "llama" else {}),
        composes=_read(metadata, _PREFIX + "normalizer.nfc", bool, composes),
        adds_bos=_read(metadata, _PREFIX + "add_bos_token", bool, adds_bos),
        adds_eos=_read(metadata, _PREFIX + "add_eos_token", bool, False),
        adds_space_prefix=_read(metadata, _PREFIX + "add_space_prefix", bool, model == "llama"),
        templates=_read_templates(metadata),
    )
    _check_lists(header)
    if model != "llama" and _PREFIX + "merges" not in metadata:
        raise damaged(f"{_PREFIX}merges is missing")
    return header


def damaged(problem: str) -> StartupError:
    return StartupError(f"the GGUF file's tokenizer is damaged: {problem}; download or convert the model again")


def _read(metadata: Mapping[str, Any], key: str, kind: Any, default: Any) -> Any:
    if key not in metadata:
        return default
    try:
        return msgspec.convert(metadata[key], kind)
    except msgspec.ValidationError as error:
        raise damaged(f"{key} has the wrong type ({error})") from None


def _read_role_ids(metadata: Mapping[str, Any], defaults: dict[str, int]) -> dict[str, int]:
    ids = {role: _read(metadata, _PREFIX + key, int, defaults.get(role, -1)) for role, key in _ID_KEYS.items()}
    return {role: token_id for role, token_id in ids.items() if token_id not in _NO_TOKEN}


def _read_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {}
    for key in metadata:
        if key == _TEMPLATE or key.startswith(_TEMPLATE + "."):
            templates[key[len(_TEMPLATE) + 1 :] or "default"] = _read(metadata, key, str, "")
    return templates


def _check_kind(model: str, pre: str) -> None:
    if model in ("none", "no_vocab"):
        raise StartupError("the GGUF file has no tokenizer; choose one that has")
    if model not in _MODELS:
        raise StartupError(
            f"unsupported GGUF tokenizer: {_PREFIX}model = {model!r}; the supported ones are {', '.join(_MODELS)}"
        )
    if model == "gpt2" and pre == "default":
        raise StartupError(
            f"the GGUF file does not say in {_PREFIX}pre how its tokenizer splits words; choose a newer conversion"
        )
    if model == "gpt2" and pre not in PRE_TOKENIZERS:
        raise StartupError(
            f"unsupported GGUF tokenizer: {_PREFIX}pre = {pre!r}; serve the model's safetensors files instead"
        )


def _check_lists(header: TokenizerHeader) -> None:
    num_tokens = len(header.tokens)
    if not num_tokens:
        raise damaged(f"{_PREFIX}tokens is missing or empty")
    for key, values in (("token_type", header.types), ("scores", header.scores)):
        if len(values) != num_tokens:
            raise damaged(f"{_PREFIX}{key} has {len(values)} entries for {num_tokens} tokens")
    unknown_types = set(header.types) - set(TokenType)
    if unknown_types:
        raise damaged(f"{_PREFIX}token_type has the unknown type {min(unknown_types)}")
    for role, token_id in header.role_ids.items():
        if not 0 <= token_id < num_tokens:
            raise damaged(f"{_PREFIX}{_ID_KEYS[role]} is {token_id}, and there are {num_tokens} tokens")
    if len(set(header.tokens) - {""}) < num_tokens - header.tokens.count(""):
        [(text, count)] = collections.Counter(filter(None, header.tokens)).most_common(1)
        raise damaged(f"{_PREFIX}tokens has {text[:50]!r} {count} times")
