"""Reads a model's tokenizer files the way transformers does, which is not always as they are written."""

import json
from typing import Any

import orjson
import tokenizers

from ekiden_transport.errors import StartupError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_json(files: dict[str, bytes], name: str) -> dict[str, Any]:
    """The object in one of the tokenizer's JSON files, or an empty one if the model lacks that file."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise StartupError(f"cannot read {name}: {error}; download the model again") from None


def load_backend(files: dict[str, bytes]) -> Any:
    """Build the `tokenizers.Tokenizer` that transformers would build from these files."""
    settings = read_json(files, "tokenizer_config.json")
    try:
        backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"].removeprefix(b"\xef\xbb\xbf"))
        _add_listed_tokens(backend, settings.get("added_tokens_decoder") or {})
    except Exception as error:  # The library raises nothing more specific.
        raise StartupError(f"cannot read the tokenizer: {error}; download the model again") from None
    backend.no_truncation()
    backend.no_padding()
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
    return backend


def step_types(component: Any) -> set[str]:
    """The kinds of step in a normalizer or a decoder."""

    def walk(step: dict[str, Any]) -> set[str]:
        return {step["type"]}.union(*map(walk, step.get("decoders") or step.get("normalizers") or ()))

    return set() if component is None else walk(orjson.loads(component.__getstate__()))


def _add_listed_tokens(backend: Any, listed: dict[str, dict[str, Any]]) -> None:
    """Add the tokens that tokenizer_config.json lists and tokenizer.json lacks, in the order of their ids."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in (listed[id] for id in sorted(listed, key=int)):
        if token["content"] not in known:
            flags = {name: token[name] for name in _TOKEN_FLAGS if name in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
