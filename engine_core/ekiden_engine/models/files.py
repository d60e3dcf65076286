"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import logging
from pathlib import Path

from msgspec import Struct

from ekiden_engine.models.config import read_json, read_model_config
from ekiden_transport.errors import StartupError

logger = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", _SHARD_INDEX, *TOKENIZER_FILES]


class _ShardIndex(Struct):
    weight_map: dict[str, str]


def locate_model(model: str) -> Path:
    """Return a folder that holds a supported model. One that is already downloaded is used without the network."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists():
            raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise StartupError(f"there is no folder {model}")
        folder = _cached_folder(model) or _download(model)
    read_model_config(folder)
    for path in weight_files(folder):
        if not path.is_file():
            raise StartupError(f"{model} has no {path.name}; weights must be in the safetensors format")
    return folder


def weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE_FILE).is_file() or not (folder / _SHARD_INDEX).is_file():
        return [folder / _SINGLE_FILE]
    return [folder / name for name in sorted(set(read_json(folder / _SHARD_INDEX, _ShardIndex).weight_map.values()))]


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).is_file()}


def _cached_folder(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and a folder does not need it.

    try:
        config = try_to_load_from_cache(model, "config.json")
    except ValueError:
        raise StartupError(f"{model!r} is neither a folder nor a Hub id such as owner/name") from None
    if not isinstance(config, str):
        return None
    # Weights are fetched last. Another tool may have fetched them without the tokenizer, though.
    folder = Path(config).parent
    needed = [folder / "tokenizer.json", folder / "tokenizer_config.json", *weight_files(folder)]
    return folder if all(path.is_file() for path in needed) else None


def _download(model: str) -> Path:
    logger.info("Looking for %s on the Hugging Face Hub", model)
    folder = _fetch(model, _SMALL_FILES)
    read_model_config(folder)  # Refuse an unsupported model before fetching gigabytes.
    logger.info("Downloading the weights")
    return _fetch(model, [path.name for path in weight_files(folder)], revision=folder.name)


def _fetch(model: str, names: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=names))
    except errors.GatedRepoError:
        raise StartupError(f"{model} is gated: accept its terms on the Hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise StartupError(f"{model} is neither a folder nor a model on the Hub that you can see") from None
    except Exception as error:  # The Hub's client passes on the errors of whichever HTTP library it uses.
        reason = next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)
        raise StartupError(
            f"{model} is not a folder and cannot be downloaded; check the name and the network ({reason})"
        ) from None
