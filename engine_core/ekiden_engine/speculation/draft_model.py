"""Finds a draft model, and checks that its token ids mean what the target's do."""

from pathlib import Path
from typing import Any

from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.files import locate_model
from ekiden_engine.checkpoint.settings import read_optional
from ekiden_engine.config import EngineConfig
from ekiden_transport.errors import StartupError


def locate_draft_model(config: EngineConfig, folder: Path) -> Path | None:
    """The folder of the draft model, if `--speculative` names one. Raises `StartupError` if it cannot draft."""
    if config.speculative is None:
        return None
    target = read_model_config(folder)
    if target.pooling:
        raise StartupError(f"--speculative is for models that generate, and {config.model} gives embeddings")
    if config.speculative == "ngram":
        return None
    draft_folder = locate_model(config.speculative, config.reads_weights)
    draft = read_model_config(draft_folder)
    if draft.pooling:
        raise StartupError(f"--speculative {config.speculative} gives embeddings, so it cannot draft")
    ours, theirs = _tokens(folder), _tokens(draft_folder)
    # Models that share a tokenizer may pad their vocabularies differently, so sizes count only if one has none.
    has_tokenizers = bool(ours and theirs)
    is_same = (ours == theirs) if has_tokenizers else (target.vocab_size == draft.vocab_size)
    if not is_same:
        raise StartupError(f"--speculative {config.speculative} has another vocabulary than {config.model}")
    return draft_folder


def _tokens(folder: Path) -> Any:
    return (read_optional(folder / "tokenizer.json").get("model") or {}).get("vocab")
