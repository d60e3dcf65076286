"""Reads a model's tokenizer files the way transformers does, which is not always as they are written."""

import json
from typing import Any

import orjson
import tokenizers

from ekiden_transport.errors import StartupError
from ekiden_transport.text.embedding_input import read_embedding_input

ROLES_ADD_NOTHING = "ekiden_roles_add_nothing"  # In a config, it keeps a token with a role from becoming special.
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# The keys of tokenizer_config.json that override BERT's normalizer, and its own name for each.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def read_json(files: dict[str, bytes], name: str) -> dict[str, Any]:
    """The object in one of the tokenizer's JSON files, or an empty one if the model lacks that file."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise StartupError(f"cannot read {name}: {error}; download the model again") from None


def read_tokenizer_config(files: dict[str, bytes]) -> dict[str, Any]:
    """tokenizer_config.json. One that does not list its added tokens is older, and special_tokens_map.json wins."""
    settings = read_json(files, "tokenizer_config.json")
    return settings if "added_tokens_decoder" in settings else settings | read_json(files, "special_tokens_map.json")


def load_backend(files: dict[str, bytes]) -> Any:
    """Build the `tokenizers.Tokenizer` that transformers would build from these files."""
    settings = read_tokenizer_config(files)
    older_tokens = {} if "added_tokens_decoder" in settings else read_json(files, "added_tokens.json")
    try:
        backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"].removeprefix(b"\xef\xbb\xbf"))
        _override_steps(backend, settings)
        _add_tokens(backend, settings, older_tokens)
    except Exception as error:  # The library raises nothing more specific.
        raise StartupError(f"cannot read the tokenizer: {error}; download the model again") from None
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    is_llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and "Prepend" in step_types(backend.normalizer):
        # These older files put a space after every special token, which the models were not trained on.
        if settings.get("add_prefix_space") is False:
            scheme = "never"
        elif settings.get("legacy"):
            scheme = "always"
        else:
            scheme = "first"
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    pipeline = read_embedding_input(files)
    if pipeline and pipeline.lowercases and "Lowercase" not in step_types(backend.normalizer):
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *own])
    return backend


def step_types(component: Any) -> set[str]:
    """The kinds of step in a normalizer or a decoder."""

    def walk(step: dict[str, Any]) -> set[str]:
        return {step["type"]}.union(*map(walk, step.get("decoders") or step.get("normalizers") or ()))

    return set() if component is None else walk(orjson.loads(component.__getstate__()))


def _override_steps(backend: Any, settings: dict[str, Any]) -> None:
    """Apply the options that the classes of BERT and RoBERTa take from the config, whatever tokenizer.json says."""
    kind = str(settings.get("tokenizer_class") or "")  # With none, transformers goes by the model's family.
    if isinstance(backend.normalizer, tokenizers.normalizers.BertNormalizer) and kind[:4] in ("", "Bert"):
        for key, name in _BERT_OPTIONS.items():
            if key in settings:
                setattr(backend.normalizer, name, settings[key])
    if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel) and kind.startswith("Roberta"):
        backend.pre_tokenizer.add_prefix_space = bool(settings.get("add_prefix_space"))


def _add_tokens(backend: Any, settings: dict[str, Any], older_tokens: dict[str, int]) -> None:
    """Add the tokens that the other files name and tokenizer.json lacks: those with ids first, in their order."""
    special = {} if settings.get(ROLES_ADD_NOTHING) else _special_tokens(settings)
    listed = {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
    listed |= {id: special.get(text, {"content": text}) for text, id in older_tokens.items()}
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    # A special token that is in no vocabulary would get an id that the model has no embedding for.
    trained = [token for text, token in special.items() if backend.token_to_id(text) is not None]
    for token in [*(listed[id] for id in sorted(listed)), *trained]:
        if token["content"] not in known:
            known.add(token["content"])
            flags = {name: token[name] for name in _TOKEN_FLAGS if name in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])


def _special_tokens(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The tokens that the config gives a role or calls special, by their text."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [*(settings.get(role) for role in _ROLES), *(extra.values() if isinstance(extra, dict) else extra)]
    tokens = [each if isinstance(each, dict) else {"content": each} for each in named if each]
    return {token["content"]: {"normalized": False} | token | {"special": True} for token in tokens}
