"""How an embedding model turns its hidden states into one vector, as its sentence-transformers files declare."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from ekiden_engine.checkpoint.settings import Size, convert, read_json, read_optional
from ekiden_transport.errors import StartupError

Mode = Literal["cls", "mean", "max", "last"]

POOLING_FILES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
_MODES: dict[str, Mode] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}


class Pooling(Struct, frozen=True):
    """How hidden states become an embedding, and the longest input that the model declares."""

    mode: Mode
    normalizes: bool = True
    max_len: int | None = None


class _Module(Struct):
    """An entry of modules.json: one stage of a sentence-transformers pipeline."""

    type: str
    path: str = ""


def read_pooling(folder: Path, default: Mode | None) -> Pooling | None:
    """The model's pooling, or None if it generates. `default` is for an embedding model that declares nothing."""
    if not (folder / "modules.json").is_file():
        return Pooling(default) if default else None
    modules = {each.type.rpartition(".")[2]: each.path for each in read_json(folder / "modules.json", list[_Module])}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise StartupError(f"unsupported sentence-transformers module: {min(others)}; choose another model")
    settings = read_json(folder / modules.get("Pooling", "1_Pooling") / "config.json", dict[str, Any])
    names = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    if not isinstance(names, list):
        names = [names]
    if len(names) != 1 or str(names[0]) not in _MODES:
        raise StartupError(f"unsupported pooling: {names}; choose another model")
    path = folder / "sentence_bert_config.json"
    max_len = convert(read_optional(path).get("max_seq_length"), Size | None, path)
    return Pooling(_MODES[names[0]], "Normalize" in modules, max_len)
