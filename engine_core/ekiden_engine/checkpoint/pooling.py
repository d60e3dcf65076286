"""How an embedding model prepares a text and pools its hidden states, as its sentence-transformers files declare."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ekiden_engine.checkpoint.folder import is_inside
from ekiden_engine.checkpoint.settings import Size, convert, read_json, read_optional, refuse_unsupported
from ekiden_transport.errors import StartupError
from ekiden_transport.text.embedding_input import EMBEDDING_INPUT_FILE, EmbeddingInput

Mode = Literal["cls", "mean", "max", "last"]

_MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
# Early versions named this file after the family. The first that is there counts.
_TRANSFORMER_FILES = tuple(f"sentence_{each}_config.json" for each in ("bert", "roberta", "xlm-roberta"))
_STAGES: tuple[str, ...] = ("Transformer", "Pooling", "Normalize")
_TRANSFORMER_OPTIONS: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction",),
    "module_output_name": ("token_embeddings",),
    "tokenizer_name_or_path": (),
    "query_expansion": (False,),
    **dict.fromkeys(("config_args", "config_kwargs", "processing_kwargs"), ({},)),
}
_TEXT_MODALITY = {"method": "forward", "method_output_name": "last_hidden_state"}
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
    size: int | None = None  # How many leading values of the vector are kept.


class _Module(Struct):
    """An entry of modules.json: one stage of a sentence-transformers pipeline."""

    type: str
    path: str = ""


class _ModelFile(Struct):
    """The part of config_sentence_transformers.json that changes a vector."""

    model_type: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None


def pipeline_files(folder: Path) -> Iterator[str]:
    """The files that describe the pipeline. The first says which the others are, so it must be there by then."""
    yield _MODULES_FILE
    if (folder / _MODULES_FILE).is_file():
        yield from (_MODEL_FILE, *_TRANSFORMER_FILES)
        modules = read_json(folder / _MODULES_FILE, list[_Module])
        yield from (str(Path(each.path, "config.json")) for each in modules if each.path and is_inside(each.path))


def read_pooling(folder: Path, default: Mode | None) -> Pooling | None:
    """The model's pooling, or None if it generates. `default` is for an embedding model that declares nothing."""
    if not (folder / _MODULES_FILE).is_file():
        return Pooling(default) if default else None
    model = _read_model_file(folder)
    if model.model_type not in (None, "SentenceTransformer"):
        raise StartupError(f"unsupported sentence-transformers model: {model.model_type}; choose another model")
    paths = _read_stages(folder)
    settings = read_json(folder / paths.get("Pooling", "1_Pooling") / "config.json", dict[str, Any])
    if _default_prompt(folder):
        refuse_unsupported(settings, {"include_prompt": (True,)})
    return Pooling(_read_mode(settings), "Normalize" in paths, _read_max_len(folder), model.truncate_dim)


def read_input_files(folder: Path) -> dict[str, bytes]:
    """What the pipeline does to a text, as a file to go with the tokenizer's. Empty for a model with no pipeline."""
    if not (folder / _MODULES_FILE).is_file():
        return {}
    lowercases = bool(_read_transformer_file(folder)[0].get("do_lower_case"))
    return {EMBEDDING_INPUT_FILE: msgspec.json.encode(EmbeddingInput(_default_prompt(folder), lowercases))}


def _read_stages(folder: Path) -> dict[str, str]:
    """The folder of each stage of the pipeline, which must be the library's own and in the usual order."""
    paths: dict[str, str] = {}
    allowed = _STAGES
    for module in read_json(folder / _MODULES_FILE, list[_Module]):
        stage = module.type.rpartition(".")[2]
        is_elsewhere = not is_inside(module.path) or (stage == "Transformer" and Path(module.path) != Path())
        if stage not in allowed or not module.type.startswith("sentence_transformers.") or is_elsewhere:
            raise StartupError(
                f"unsupported sentence-transformers module: {module.type} in {module.path!r}; choose another model"
            )
        paths[stage] = module.path
        allowed = allowed[allowed.index(stage) + 1 :]
    return paths


def _read_mode(settings: dict[str, Any]) -> Mode:
    names = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    if not isinstance(names, list):
        names = [names]
    if len(names) != 1 or str(names[0]) not in _MODES:
        raise StartupError(f"unsupported pooling: {names}; choose another model")
    return _MODES[names[0]]


def _read_max_len(folder: Path) -> int | None:
    """Newer versions keep the length in the tokenizer's config, where a huge number stands for no limit."""
    settings, path = _read_transformer_file(folder)
    for_tokenizer = convert(settings.get("processor_kwargs") or settings.get("tokenizer_args") or {}, dict, path)
    declared = for_tokenizer.get("model_max_length") or settings.get("max_seq_length")
    if declared is not None:
        max_len: int = convert(declared, Size, path)
        return max_len
    limit = read_optional(folder / "tokenizer_config.json").get("model_max_length")
    return int(limit) if isinstance(limit, int | float) and 1 <= limit < 2**31 else None


def _read_transformer_file(folder: Path) -> tuple[dict[str, Any], Path]:
    paths = [folder / name for name in _TRANSFORMER_FILES]
    path = next((each for each in paths if each.is_file()), paths[0])
    settings = read_optional(path)
    refuse_unsupported(settings, _TRANSFORMER_OPTIONS)
    modalities = convert(settings.get("modality_config") or {}, dict[str, Any], path)
    # With `message`, even a plain text goes through the chat template.
    refuse_unsupported(
        {f"modality_config.{name}": value for name, value in modalities.items()},
        {"modality_config.text": (_TEXT_MODALITY,), "modality_config.message": ()},
    )
    return settings, path


def _read_model_file(folder: Path) -> _ModelFile:
    return read_json(folder / _MODEL_FILE, _ModelFile) if (folder / _MODEL_FILE).is_file() else _ModelFile()


def _default_prompt(folder: Path) -> str:
    model = _read_model_file(folder)
    prompts = {"query": "", "document": ""} | (model.prompts or {})  # The library always has these two.
    if model.default_prompt_name is None:
        return ""
    if model.default_prompt_name not in prompts:
        raise StartupError(f"{folder / _MODEL_FILE} has a default_prompt_name that is not among its prompts; fix it")
    return prompts[model.default_prompt_name] or ""
