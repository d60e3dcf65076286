"""Recovers the original vocabulary from a GGUF header: its tokens, the added and end tokens, and its merges."""

import re
from typing import Any

import numpy as np

from ekiden_engine.checkpoint.gguf.tokenizer_header import TokenizerHeader, TokenType, damaged

SPACE_MARK = "▁"  # How SentencePiece writes a space.

_PADDING = re.compile(r"\[PAD\d+\]")
_MARKER = re.compile(r"<.+>|\[.+\]")
_END_TEXTS = frozenset(
    {
        "<|endoftext|>",
        "<|im_end|>",
        "<|end_of_text|>",  # Llama 3
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",  # Llama 4
        "<|eom|>",
        "<|end|>",  # Phi
        "<end_of_turn>",  # Gemma 3
        "<turn|>",  # Gemma 4
        "<|tool_response>",
        "<|return|>",  # gpt-oss
        "<|call|>",
        "<end_of_utterance>",  # SmolVLM
        "<\uff5cend▁of▁sentence\uff5c>",  # DeepSeek
        "[e~[",  # MiniMax
    }
)
# These may be plain text. To Gemma and Qwen, `</s>` is only a tag of HTML.
_END_TEXTS_IF_CONTROL = frozenset({"</s>", "<eos>", "<EOT>", "[EOS]", "[EOT]"})
# These are special in the original. The converter makes them user-defined, so that llama.cpp prints them.
_GEMMA4_MARKS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'}
)
_PHI_UNSTRIPPED = frozenset({"<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"})


def find_end_ids(header: TokenizerHeader) -> set[int]:
    """The tokens that end an answer. GGUF has no generation config, so most are known only by their text."""
    texts = _END_TEXTS | _END_TEXTS_IF_CONTROL
    found = {text: token_id for token_id, text in enumerate(header.tokens) if text in texts}
    if "<|return|>" in found and "<|call|>" in found:
        found.pop("<|end|>", None)  # In gpt-oss it ends one message of several, such as a thought.
    by_text = {id for text, id in found.items() if text in _END_TEXTS or header.types[id] == TokenType.CONTROL}
    return by_text | {id for role, id in header.role_ids.items() if role in ("eos_token", "eot_token", "eom_token")}


def original_vocabulary(header: TokenizerHeader) -> dict[str, int]:
    """The id of each token, undoing the converter's two changes.

    It pads the list to the embedding's size with tokens such as `[PAD151669]`. And in a SentencePiece vocabulary, it
    writes the user-defined tokens with real spaces.
    """
    vocabulary = dict(zip(header.tokens, range(len(header.tokens)), strict=True))
    vocabulary.pop("", None)
    for token_id in _ids_that_are_not_normal(header):
        text = header.tokens[token_id]
        if _PADDING.fullmatch(text) and token_id not in header.role_ids.values():
            del vocabulary[text]
        elif header.model != "gpt2" and header.types[token_id] == TokenType.USER_DEFINED and " " in text:
            marked = text.replace(" ", SPACE_MARK)
            if marked not in vocabulary:
                vocabulary[marked] = vocabulary.pop(text)
    return vocabulary


def added_tokens(header: TokenizerHeader, vocabulary: dict[str, int]) -> list[dict[str, Any]]:
    """The tokens that are found in a text before it is split into words, as tokenizer.json lists them."""
    special_ids = _special_ids(header)
    user_defined = {id for id in _ids_that_are_not_normal(header) if header.types[id] == TokenType.USER_DEFINED}
    added_ids = special_ids | user_defined
    texts = {token_id: text for text, token_id in vocabulary.items() if token_id in added_ids}
    return [
        {
            "id": token_id,
            "content": text,
            "special": token_id in special_ids,
            "normalized": header.model != "gpt2" and token_id not in special_ids and SPACE_MARK in text,
            "single_word": False,
            **_stripping(header, text),
        }
        for token_id, text in sorted(texts.items())
    ]


def listed_merges(header: TokenizerHeader, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """The file's own merges, as pairs."""
    known = set(vocabulary)  # A set is quicker to search, and there may be half a million merges.
    merges = []
    for merge in header.merges:
        left, _, right = merge.partition(" ")
        if left not in known or right not in known or left + right not in known:
            raise damaged(f"the merge {merge[:50]!r} does not join two of its tokens into a third")
        merges.append((left, right))
    return merges


def merges_from_scores(header: TokenizerHeader) -> list[tuple[str, str]]:
    """Merges that do what SentencePiece does: join the two neighbours that make the token with the highest score.

    Among equal scores it takes the leftmost pair, so that in a run of spaces one token keeps growing. Ranking the
    longer token first has that effect.
    """
    normal_ids = np.flatnonzero(np.array(header.types) == TokenType.NORMAL.value)
    tokens = [header.tokens[token_id] for token_id in normal_ids.tolist()]
    scores = np.array(header.scores)[normal_ids]
    if np.all(scores == scores[:1]):
        scores = np.array(_scores_from_order(tokens))
    lengths = np.array(list(map(len, tokens)))
    best_first = np.lexsort((-lengths, -scores)).tolist()
    known = set(tokens)
    return [
        (text[:cut], text[cut:])
        for text in map(tokens.__getitem__, best_first)
        for cut in range(len(text) - 1, 0, -1)
        if text[cut:] in known and text[:cut] in known
    ]


def _scores_from_order(tokens: list[str]) -> list[int]:
    """Scores for a file that was converted without tokenizer.model, and so has the same one for every token.

    Tokens are numbered in the order in which they were learned. Llama 2 and Mistral then put runs of spaces last.
    """
    return [-index if text.strip(SPACE_MARK) else -len(tokens) for index, text in enumerate(tokens)]


def _stripping(header: TokenizerHeader, text: str) -> dict[str, bool]:
    """Whether an added token takes the white space on its left and right. Phi's do, and GGUF has no way to say so."""
    if header.architecture != "phi3":
        return {"lstrip": False, "rstrip": False}
    if header.pre == "dbrx":  # Phi-4, but not Phi-4-mini.
        return {"lstrip": True, "rstrip": True}
    return {"lstrip": False, "rstrip": text not in _PHI_UNSTRIPPED}


def _special_ids(header: TokenizerHeader) -> set[int]:
    special_ids = set()
    for token_id in _ids_that_are_not_normal(header):
        is_gemma4_mark = header.model == "gemma4" and header.tokens[token_id] in _GEMMA4_MARKS
        if header.types[token_id] in (TokenType.CONTROL, TokenType.UNKNOWN) or is_gemma4_mark:
            special_ids.add(token_id)
    # Older converters left some of these unmarked. But they also gave roles to plain tokens, such as a comma.
    candidates = find_end_ids(header) | {id for role, id in header.role_ids.items() if role == "bos_token"}
    return special_ids | {id for id in candidates if _MARKER.fullmatch(header.tokens[id])}


def _ids_that_are_not_normal(header: TokenizerHeader) -> list[int]:
    normal = TokenType.NORMAL.value  # Reading it for each token would be slow.
    return [token_id for token_id, kind in enumerate(header.types) if kind != normal]
