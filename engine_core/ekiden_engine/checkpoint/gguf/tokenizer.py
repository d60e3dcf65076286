"""Writes the tokenizer in a GGUF header as the files that the original model has, such as tokenizer.json."""

from collections.abc import Mapping
from typing import Any

import orjson
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ekiden_engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from ekiden_engine.checkpoint.gguf.tokenizer_header import TokenizerHeader, damaged, read_tokenizer_header
from ekiden_engine.checkpoint.gguf.tokenizer_vocabulary import (
    SPACE_MARK,
    added_tokens,
    find_end_ids,
    listed_merges,
    merges_from_scores,
    original_vocabulary,
)
from ekiden_transport.text.tokenizer_files import ROLES_ADD_NOTHING


def check_tokenizer(metadata: Mapping[str, Any]) -> None:
    """Raise `StartupError` if the tokenizer is of an unknown kind, or if its lists and ids do not fit together.

    It is quick, since it leaves the text of the merges for `tokenizer_files` to check.
    """
    read_tokenizer_header(metadata)


def end_token_ids(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    """The tokens that end an answer: those that the header names, and those that are known by their text."""
    return tuple(sorted(find_end_ids(read_tokenizer_header(metadata))))


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    """tokenizer.json and tokenizer_config.json, by name. The second holds the chat templates."""
    header = read_tokenizer_header(metadata)
    try:
        description = _describe_tokenizer(header)
        return {"tokenizer.json": orjson.dumps(description), "tokenizer_config.json": orjson.dumps(_settings(header))}
    except (orjson.JSONEncodeError, UnicodeEncodeError):
        raise damaged("a token or a chat template is not UTF-8") from None


def _describe_tokenizer(header: TokenizerHeader) -> dict[str, Any]:
    """The content of tokenizer.json.

    The library writes it for an empty vocabulary, which is then filled in. Giving it the real one would cost as much
    time as loading the tokenizer once more.
    """
    empty = _byte_level(header) if header.model == "gpt2" else _sentencepiece(header)
    empty.post_processor = _bos_and_eos(header)
    description: dict[str, Any] = orjson.loads(empty.to_str())
    vocabulary = original_vocabulary(header)
    description["added_tokens"] = added_tokens(header, vocabulary)
    model = description["model"]
    model["vocab"] = vocabulary
    model["merges"] = merges_from_scores(header) if header.model == "llama" else listed_merges(header, vocabulary)
    if header.model != "gpt2" and "unk_token" in header.role_ids:
        model["unk_token"] = header.tokens[header.role_ids["unk_token"]]
    return description


def _byte_level(header: TokenizerHeader) -> Any:
    family = PRE_TOKENIZERS[header.pre]
    tokenizer = Tokenizer(models.BPE(ignore_merges=family.ignores_merges))
    if header.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = family.build()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(header: TokenizerHeader) -> Any:
    """It merges characters over the whole text, and spells one that it lacks with tokens such as `<0xE2>`."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
    mark_spaces = normalizers.Replace(" ", SPACE_MARK)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), mark_spaces]) if header.composes else mark_spaces
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.adds_space_prefix:
        # As in transformers, a text gets a space at its start unless it has one, and none after a special token.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme="first", split=False)
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _bos_and_eos(header: TokenizerHeader) -> Any:
    """The step that puts special tokens around a text."""
    before = ["bos_token"] if header.adds_bos and "bos_token" in header.role_ids else []
    after = ["eos_token"] if header.adds_eos and "eos_token" in header.role_ids else []
    special_tokens = []
    for role in before + after:
        token_id = header.role_ids[role]
        special_tokens.append({"id": role, "ids": [token_id], "tokens": [header.tokens[token_id]]})
    return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=special_tokens)


def _settings(header: TokenizerHeader) -> dict[str, Any]:
    """The content of tokenizer_config.json."""
    settings: dict[str, Any] = {role: header.tokens[token_id] for role, token_id in header.role_ids.items()}
    settings[ROLES_ADD_NOTHING] = True  # The header gives each token's type, and an ordinary one may have a role.
    if list(header.templates) == ["default"]:
        settings["chat_template"] = header.templates["default"]
    elif header.templates:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in header.templates.items()]
    return settings
