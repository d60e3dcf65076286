"""Finds a model's files: in a folder, as a GGUF file, or on the Hugging Face Hub."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

from msgspec import Struct

from ekiden_engine.checkpoint import hub
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.found import FoundModel
from ekiden_engine.checkpoint.gguf import on_hub
from ekiden_engine.checkpoint.gguf.choice import list_models
from ekiden_engine.checkpoint.gguf.model import is_gguf, read_gguf
from ekiden_engine.checkpoint.pooling import POOLING_FILES
from ekiden_engine.checkpoint.quantized.settings import SIDE_FILES
from ekiden_engine.checkpoint.settings import read_json, read_optional
from ekiden_engine.host import cache_folder
from ekiden_transport.errors import StartupError

logger = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"]
_SMALL_FILES += [_SHARD_INDEX, *TOKENIZER_FILES, *POOLING_FILES, *SIDE_FILES]


class _ShardIndex(Struct):
    """The file that says which shard holds each tensor."""

    weight_map: dict[str, str]


def locate_model(model: str, with_weights: bool = True) -> Path:
    """The folder or the GGUF file of a supported model, given its path or its name on the Hub.

    A Hub model is downloaded if need be. One that is already downloaded is used without the network.
    """
    found = find_model(model, with_weights)
    read_model_config(found.path)  # Refuse an unsupported model before fetching gigabytes.
    if not with_weights:
        return found.path
    check_weight_files(found)
    if found.download_bytes:
        hub.check_room(found.download_bytes)
    return found.with_weights()


def find_model(model: str, with_weights: bool = True) -> FoundModel:
    """Find a model, supported or not, and download all but its weights.

    Without `with_weights`, a cached copy that has no weights will do, and the sizes of the weights mean nothing.
    """
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (never raises)
    if os.path.isdir(path) or os.path.isfile(path):  # noqa: PTH112, PTH113 (nor do these, for a name that is too long)
        return find_local_model(_only_gguf_in(path) or path, model)
    repository, _, quant = model.partition(":")
    is_file_name = not quant and model.lower().endswith(".gguf")
    if model.startswith((".", "/", "~")) or repository.count("/") > 1 or is_file_name:
        raise StartupError(f"there is no folder or file {model}; check the path, or give a Hub id such as owner/name")
    hub.check_name(repository)
    return _find_on_hub(model, repository, quant or None, with_weights)


def find_local_model(path: Path, name: str | None = None) -> FoundModel:
    name = name or str(path)
    if is_gguf(path):
        return FoundModel(name, path, sum(each.num_bytes for each in read_gguf(path).tensors.values()))
    files = weight_files(path)
    weight_bytes = sum(each.stat().st_size for each in files if each.is_file())
    return FoundModel(name, path, weight_bytes, tuple(each.name for each in files if not each.is_file()))


def check_weight_files(found: FoundModel) -> None:
    if found.lacking:
        raise StartupError(f"{found.name} has no {found.lacking[0]}; weights must be in the safetensors or GGUF format")


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the model should have, whether or not they exist."""
    if (folder / _SINGLE_FILE).is_file() or not (folder / _SHARD_INDEX).is_file():
        return [folder / _SINGLE_FILE]
    index = read_json(folder / _SHARD_INDEX, _ShardIndex)
    return [folder / name for name in sorted(set(index.weight_map.values()))]


def read_weight_type(path: Path) -> str:
    """The weights' type as config.json declares it, if it is one that is served, and otherwise bfloat16."""
    config = read_optional(path / "config.json")
    declared = config.get("dtype") or config.get("torch_dtype")
    return str(declared) if declared in ("float16", "float32") else "bfloat16"


def read_tokenizer_files(path: Path) -> dict[str, bytes]:
    if is_gguf(path):
        return dict(read_gguf(path).tokenizer_files)
    return {name: (path / name).read_bytes() for name in TOKENIZER_FILES if (path / name).is_file()}


def _only_gguf_in(folder: Path) -> Path | None:
    """The GGUF model in a folder that has no safetensors weights, if it has one.

    Unlike a repository's, a folder's files may be of unrelated models, so none is chosen from several.
    """
    if any(os.path.isfile(folder / name) for name in (_SINGLE_FILE, _SHARD_INDEX)):  # noqa: PTH113 (never raises)
        return None
    models = list_models(each.name for each in folder.glob("*"))
    if len(models) > 1:
        raise StartupError(f"{folder} holds {len(models)} GGUF models; name one, such as {folder / models[0]}")
    return folder / models[0] if models and os.path.isfile(folder / models[0]) else None  # noqa: PTH113


def _find_on_hub(model: str, name: str, quant: str | None, with_weights: bool) -> FoundModel:
    folder = None if quant else _cached_folder(name, with_weights)
    if folder is not None and _is_marked_complete(folder):
        return find_local_model(folder, model)
    if path := on_hub.recall(model, with_weights):
        return find_local_model(path, model)
    try:
        repository = hub.list_repository(name)
        has_safetensors = any(file in repository.listed for file in (_SINGLE_FILE, _SHARD_INDEX))
        if quant or (list_models(repository.listed) and not (has_safetensors and "config.json" in repository.listed)):
            return on_hub.find_on_hub(model, repository, quant)
        return _download_small_files(repository)
    except hub.HubError:
        path = folder or on_hub.find_in_cache(name, quant)
        if path is None:
            raise
        logger.warning("Using the cached files of %s; the Hub could not confirm that they are all there", model)
        return find_local_model(path, model)


def _cached_folder(name: str, with_weights: bool) -> Path | None:
    snapshots = hub.cached_snapshots(name)
    if not snapshots or not (snapshots[0] / "config.json").is_file():
        return None
    if with_weights and not all(path.is_file() for path in weight_files(snapshots[0])):
        return None
    return snapshots[0]


def _download_small_files(repository: hub.Repository) -> FoundModel:
    if "config.json" not in repository.listed:
        raise StartupError(
            f"{repository.name} has no config.json and no GGUF file, so it is not a model that can be served; "
            "choose one that is"
        )
    folder = repository.download("config.json").parent
    for file in _SMALL_FILES:
        if file in repository.listed:
            repository.download(file, beside=folder)
    if (mark := _completion_mark(folder)) is not None:
        with contextlib.suppress(OSError):  # The Hub is then asked again at the next start.
            mark.touch()
    here = find_local_model(folder, repository.name)
    pending = [file for file in here.lacking if file in repository.listed]

    def download() -> Path:
        for file in pending:
            logger.info("Downloading %s", file)
            repository.download(file, beside=folder)
        return folder

    download_bytes = sum(map(repository.size_of, pending))
    lacking = tuple(file for file in here.lacking if file not in pending)
    return FoundModel(repository.name, folder, here.weight_bytes + download_bytes, lacking, download_bytes, download)


def _is_marked_complete(folder: Path) -> bool:
    mark = _completion_mark(folder)
    return mark is not None and os.access(mark, os.F_OK)


def _completion_mark(folder: Path) -> Path | None:
    """The path of a marker file, which exists once we have downloaded all of this model's small files.

    None if there is no cache folder. Being in the Hub's cache is not enough: another tool may have fetched only some of
    a model's files, and a missing one changes the answers silently.
    """
    present = [str(folder / name) for name in _SMALL_FILES if (folder / name).is_file()]
    marks = cache_folder("complete-models")
    if marks is None:
        return None
    return marks / hashlib.sha256(repr(present).encode()).hexdigest()
