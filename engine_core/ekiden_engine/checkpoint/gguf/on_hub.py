"""Finds a GGUF model in a repository on the Hub, or in the Hub's cache, without downloading its weights."""

import contextlib
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from ekiden_engine.checkpoint.found import FoundModel
from ekiden_engine.checkpoint.gguf.choice import choose_model
from ekiden_engine.checkpoint.gguf.model import GgufModel, part_names, part_paths, read_parts
from ekiden_engine.checkpoint.hub import DEFAULT_BRANCH, RemoteFile, Repository, cached_commit, cached_snapshots
from ekiden_engine.host import cache_folder
from ekiden_transport.errors import StartupError

logger = logging.getLogger(__name__)


def recall(model: str, revision: str | None, with_weights: bool) -> Path | None:
    """The file that `model` stood for at an earlier start, if it is still there. It needs no network.

    The Hub's cache alone cannot say: it may hold another quantization than the one that the name would choose.
    """
    link = _note(model, revision, "link")
    with contextlib.suppress(OSError):
        if link is not None and _is_whole(path := link.readlink()):
            snapshots = cached_snapshots(model.partition(":")[0], revision)  # HF_HOME may have changed.
            if any(path.is_relative_to(each) for each in snapshots):
                return path
    summary = _note(model, cached_commit(model.partition(":")[0], revision), "summary")
    return summary if summary is not None and not with_weights and summary.is_file() else None


def find_in_cache(repository: str, quant: str | None, revision: str | None) -> Path | None:
    """The best match in the Hub's cache, whichever tool put it there. It is for when the Hub cannot be asked."""
    paths: dict[str, Path] = {}
    for snapshot in reversed(cached_snapshots(repository, revision)):
        paths |= {str(path.relative_to(snapshot)): path for path in snapshot.rglob("*") if _is_whole(path)}
    try:
        return paths[choose_model(repository, paths, quant)]
    except StartupError:
        return None


def find_on_hub(model: str, repository: Repository, quant: str | None, revision: str | None) -> FoundModel:
    """Choose the model's files, and read their headers by range requests."""
    files = part_names(choose_model(repository.name, repository.listed, quant))
    if lacking := [file for file in files if file not in repository.listed]:
        raise StartupError(f"{repository.name} lacks {lacking[0]}, a part of {files[0]}; choose another")
    snapshots = [each for each in cached_snapshots(repository.name) if each.name == repository.commit]
    pending = [file for file in files if not any((each / file).is_file() for each in snapshots)]
    weight_bytes = sum(map(repository.size_of, files))

    def remember(path: Path) -> Path:
        for each in {revision, repository.commit}:
            _remember(model, each, path)
        return path

    def download() -> Path:
        paths = []
        for file in files:
            logger.info("Downloading %s", file)
            paths.append(repository.download(file))
        return remember(paths[0])

    repository.note_as(revision)
    if not pending:
        return FoundModel(model, remember(snapshots[0] / files[0]), weight_bytes, commit=repository.commit)
    summary = _keep_summary(model, repository.commit, read_parts([RemoteFile(repository, file) for file in files]))
    download_bytes = sum(map(repository.size_of, pending))
    return FoundModel(model, summary, weight_bytes, (), download_bytes, download, repository.commit)


def _is_whole(path: Path) -> bool:
    return all(each.is_file() for each in part_paths(path))


def _note(model: str, revision: str | None, kind: str) -> Path | None:
    """Where something is kept about this name at this revision, or None if there is no cache folder."""
    folder = cache_folder("gguf-models-1")
    key = model if revision in (None, DEFAULT_BRANCH) else f"{model}@{revision}"
    return folder and folder / f"{hashlib.sha256(key.encode(errors='replace')).hexdigest()}.{kind}"


def _remember(model: str, revision: str | None, path: Path) -> None:
    link = _note(model, revision, "link")
    if link is not None:
        with contextlib.suppress(OSError):  # The Hub is then asked again at the next start.
            link.unlink(missing_ok=True)
            link.symlink_to(path.absolute())


def _keep_summary(model: str, commit: str | None, gguf: GgufModel) -> Path:
    """Write the summary where this user's other processes can read it: in the cache, or failing that in memory."""
    data = gguf.summarize()
    if (path := _note(model, commit, "summary")) is not None:
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(data)
            return draft.replace(path)
    path = Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('ekiden-gguf')}")  # It lasts as long as this process.
    path.write_bytes(data)
    return path
