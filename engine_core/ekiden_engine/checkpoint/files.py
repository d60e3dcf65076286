"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import errno
import hashlib
import logging
import os
from pathlib import Path

from msgspec import Struct

from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.pooling import POOLING_FILES
from ekiden_engine.checkpoint.settings import read_json, read_optional
from ekiden_engine.host import cache_folder
from ekiden_transport.errors import StartupError, first_line

logger = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_HUB_TIMEOUT_S = 10
_CACHE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json"]
_SMALL_FILES += [_SHARD_INDEX, *TOKENIZER_FILES, *POOLING_FILES]


class _ShardIndex(Struct):
    """The file that says which shard holds each tensor."""

    weight_map: dict[str, str]


def locate_model(model: str, with_weights: bool = True) -> Path:
    """The folder of a supported model, given its path or its Hub id.

    A Hub model is downloaded if need be. One that is already downloaded is used without the network.
    """
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists():
            raise StartupError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise StartupError(f"there is no folder {model}; check the path, or give a Hub id such as owner/name")
        folder = _from_hub(model, with_weights)
    read_model_config(folder)
    if with_weights:
        for path in weight_files(folder):
            if not path.is_file():
                raise StartupError(f"{model} has no {path.name}; weights must be in the safetensors format")
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the model should have, whether or not they exist."""
    if (folder / _SINGLE_FILE).is_file() or not (folder / _SHARD_INDEX).is_file():
        return [folder / _SINGLE_FILE]
    index = read_json(folder / _SHARD_INDEX, _ShardIndex)
    return [folder / name for name in sorted(set(index.weight_map.values()))]


def read_weight_type(folder: Path) -> str:
    """The weights' type as config.json declares it, if it is one that is served, and otherwise bfloat16."""
    config = read_optional(folder / "config.json")
    declared = config.get("dtype") or config.get("torch_dtype")
    return str(declared) if declared in ("float16", "float32") else "bfloat16"


def weight_bytes(folder: Path, load_format: str) -> int:
    """The size of the model's weights. Dummy weights have no files, so theirs is estimated from the config."""
    if load_format == "dummy":
        return read_model_config(folder).num_weights * (4 if read_weight_type(folder) == "float32" else 2)
    return sum(path.stat().st_size for path in weight_files(folder))


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).is_file()}


def _from_hub(model: str, with_weights: bool) -> Path:
    cached = _cached_folder(model, with_weights)
    if cached is not None:
        mark = _completion_mark(cached)
        if mark is not None and os.access(mark, os.F_OK):
            return cached
    try:
        folder = _download(model, with_weights)
    except _HubError as error:
        if cached is None:
            raise StartupError(str(error)) from None
        logger.warning("Using the cached files of %s; the Hub could not confirm that they are all there", model)
        return cached
    mark = _completion_mark(folder)
    if mark is not None:
        with contextlib.suppress(OSError):  # The Hub is then asked again at the next start.
            mark.touch()
    return folder


def _cached_folder(model: str, with_weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # Slow to import, and a folder does not need it.

    try:
        config = try_to_load_from_cache(model, "config.json")
    except (OSError, UnicodeError) as error:
        raise StartupError(_describe_cache_error(model, error)) from None
    except ValueError:
        raise StartupError(f"{model!r} is neither a folder nor a Hub id such as owner/name") from None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    if with_weights and not all(path.is_file() for path in weight_files(folder)):
        return None
    return folder


def _completion_mark(folder: Path) -> Path | None:
    """The path of a marker file, which exists once we have downloaded this model in full.

    None if there is no cache folder. Being in the Hub's cache is not enough: another tool may have fetched only some of
    a model's files, and a missing one changes the answers silently.
    """
    present = [str(folder / name) for name in _SMALL_FILES if (folder / name).is_file()]
    marks = cache_folder("complete-models")
    if marks is None:
        return None
    return marks / hashlib.sha256(repr(present).encode()).hexdigest()


class _HubError(Exception):
    """The Hub could not be reached, or refused. A cached copy of the model may still serve."""


def _download(model: str, with_weights: bool) -> Path:
    """Download a model's files, and return their folder.

    They come one at a time, on this thread, so that Ctrl-C can interrupt.
    """
    from huggingface_hub import errors, hf_hub_download, model_info

    logger.info("Looking for %s on the Hugging Face Hub", model)
    try:
        listed = {file.rfilename for file in model_info(model, timeout=_HUB_TIMEOUT_S).siblings or ()}
        if "config.json" not in listed:
            raise StartupError(
                f"{model} has no config.json, so it is not a model in the transformers format; choose one that is"
            )
        folder = Path(hf_hub_download(model, "config.json")).parent
        for name in listed.intersection(_SMALL_FILES):
            hf_hub_download(model, name, revision=folder.name)
        read_model_config(folder)  # Refuse an unsupported model before fetching gigabytes.
        if with_weights:
            for path in weight_files(folder):
                if path.name in listed and not path.is_file():
                    logger.info("Downloading %s", path.name)
                    hf_hub_download(model, path.name, revision=folder.name)
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise _HubError(f"{model} is gated: accept its terms on the Hub, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise _HubError(
            f"{model} is neither a folder nor a model on the Hub that you can see; check it, or run `hf auth login`"
        ) from None
    except Exception as error:  # The Hub's client passes on the errors of whichever HTTP library it uses.
        if isinstance(error, OSError) and error.errno in _CACHE_ERRNOS:
            raise _HubError(_describe_cache_error(model, error)) from None
        reason = first_line(error.__cause__ or error)
        raise _HubError(
            f"{model} is not a folder and cannot be downloaded; check the name and the network ({reason})"
        ) from None
    return folder


def _describe_cache_error(model: str, error: Exception) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    return (
        f"cannot keep {model} in the Hugging Face folder {HF_HUB_CACHE} ({first_line(error)}); "
        "mend it or make room there, or set HF_HOME to another folder"
    )
