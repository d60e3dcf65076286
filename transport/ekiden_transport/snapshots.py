"""Keeps copies of the weights and adapters that are loaded at run time.

A trainer overwrites and deletes its folders, while every engine, and any that later replaces one, must read the same
bytes. So engines load only from a snapshot: a copy that the server owns, named by a digest of its contents.

Weights are copied over the files of the last ones that were released. In a virtual machine, finding new pages for a
file can take longer than all the rest of an update.
"""

import contextlib
import fcntl
import json
import os
import shutil
import stat
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import xxhash

from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError
from ekiden_transport.protocol.messages import Snapshot
from ekiden_transport.support.abandoned import remove_if_abandoned
from ekiden_transport.support.weight_files import INDEX_SUFFIX, NAMED_WEIGHTS, SHARD_INDEX, SINGLE_FILE, ShardIndex

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MAX_PATH_CHARS = 4096
MAX_SETTINGS_BYTES = 256 << 20  # Of a file that has no tensors.

_PREFIX = "ekiden-snapshots-"
_LOCK_FILE = "lock"  # $TMPDIR may be on a network, where only a file can be locked against other hosts.
_SETTINGS_SUFFIXES = (".json", ".jinja")
_BESIDE_WEIGHTS = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json")
_BYTES_AT_ONCE = 1 << 20  # They are hashed and written while they are in the core's cache.

T = TypeVar("T")


class SnapshotStore:
    """The snapshots of one server, in a private folder under `$TMPDIR`.

    Taking one blocks, and may be done on any thread. Each is kept until it has been released as often as it was taken.
    Bad input raises `InvalidRequestError`, and a full disk `EngineUnavailableError`.
    """

    def __init__(self) -> None:
        for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            remove_if_abandoned(other, _LOCK_FILE)
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._in_use = _lock_folder(self._folder)
        self._lock = threading.Lock()
        self._counts = Counter[str]()
        self._of_weights: set[str] = set()  # The digests that `take_weights` has given.
        self._spare = self._folder / "spare"  # The files of the last of those to be released, if they are still there.

    def take_weights(self, path: str | Path) -> Snapshot:
        """A model's safetensors files, with its config.json if it has one."""
        folder = _find_folder(path)
        names = [*_weight_file_names(folder), *_present(folder, _BESIDE_WEIGHTS)]
        snapshot = self._take(folder, names, self._reused_folder)
        self._of_weights.add(snapshot.digest)
        return snapshot

    def take_adapter(self, path: str | Path) -> Snapshot:
        """A LoRA adapter as PEFT saves it."""
        folder = _find_folder(path)
        for name in ADAPTER_FILES:
            if not _present(folder, [name]):
                raise InvalidRequestError(f"{folder} has no {name}; an adapter must be saved by PEFT, as safetensors")
        return self._take(folder, ADAPTER_FILES, self._empty_folder)

    def take_settings(self, path: str | Path) -> Snapshot:
        """All of a model but its weights. An engine can start from it, with `EngineConfig.weights_snapshot`."""
        folder = _find_folder(path)
        paths = [each.relative_to(folder) for pattern in ("*", "*/*") for each in folder.glob(pattern)]
        own = (each for each in paths if not each.parent.name.startswith("checkpoint-"))  # A trainer's other saves.
        names = [str(each) for each in own if each.suffix in _SETTINGS_SUFFIXES]
        return self._take(folder, _present(folder, names), self._empty_folder)

    def new_folder(self) -> Path:
        """An empty folder in which to write a snapshot, for `adopt`."""
        with self._lock:
            shutil.rmtree(self._spare, ignore_errors=True)  # It needs their room.
        return self._empty_folder()

    def adopt(self, folder: Path) -> Snapshot:
        """Make a snapshot of a folder from `new_folder`, which is moved."""
        hashes = {}
        for path in folder.iterdir():
            with path.open("rb", buffering=0) as file:
                hashes[path.name] = _read_through(file, lambda data: None)
        return self._keep(folder, hashes)

    def retain(self, snapshot: Snapshot) -> Snapshot:
        """Take a snapshot that is kept once more."""
        with self._lock:
            assert self._counts[snapshot.digest] > 0
            self._counts[snapshot.digest] += 1
        return snapshot

    def release(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._counts[snapshot.digest] -= 1
            if self._counts[snapshot.digest] <= 0:
                del self._counts[snapshot.digest]
                if snapshot.digest in self._of_weights:
                    self._of_weights.remove(snapshot.digest)
                    with contextlib.suppress(OSError):  # It fails if there are spare files already.
                        (self._folder / snapshot.digest).rename(self._spare)
                shutil.rmtree(self._folder / snapshot.digest, ignore_errors=True)

    def close(self) -> None:
        """Remove every snapshot. Those of a server that is killed are removed by the next store to be made."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._in_use.close()

    def _empty_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="new-", dir=self._folder))

    def _reused_folder(self) -> Path:
        """A new folder, which has any spare files."""
        folder = self._empty_folder()
        with self._lock, contextlib.suppress(FileNotFoundError):
            self._spare.replace(folder)
        return folder

    def _take(self, source: Path, names: Iterable[str], make_folder: Callable[[], Path]) -> Snapshot:
        paths = {name: source / name for name in names}
        with contextlib.ExitStack() as on_failure:
            try:
                before = [_version(path) for path in paths.values()]
                folder = make_folder()
                on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
                for name in {each.name for each in folder.iterdir()} - paths.keys():
                    (folder / name).unlink()
                hashes = {name: _copy(path, folder / name) for name, path in paths.items()}
                if before != [_version(path) for path in paths.values()]:
                    raise InvalidRequestError(f"{source} changed while it was being read; finish saving it first")
            except OSError as error:
                raise EngineUnavailableError(
                    f"cannot copy {source} to {self._folder.parent}: {error.strerror}; $TMPDIR chooses that folder"
                ) from None
            on_failure.pop_all()
        return self._keep(folder, hashes)

    def _keep(self, folder: Path, hashes: dict[str, bytes]) -> Snapshot:
        digest = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(sorted(hashes.items())))
        with self._lock:
            if self._counts[digest]:
                shutil.rmtree(folder, ignore_errors=True)
            else:
                folder.rename(self._folder / digest)
            self._counts[digest] += 1
        return Snapshot(digest, str(self._folder / digest))


def read_in_parts(snapshot: Snapshot, part_bytes: int) -> Iterator[tuple[str, bytes, bool]]:
    """Each file's name and bytes, a part at a time, and whether that part is the snapshot's last."""
    try:
        paths = sorted(Path(snapshot.folder).iterdir())
        for path in paths:
            starts = range(0, max(1, path.stat().st_size), part_bytes)
            with path.open("rb") as file:
                for start in starts:
                    yield path.name, file.read(part_bytes), (path, start) == (paths[-1], starts[-1])
    except OSError as error:
        raise InvalidRequestError(f"cannot read the snapshot {snapshot.folder}: {error.strerror}") from None


def _weight_file_names(folder: Path) -> list[str]:
    """The safetensors files of a model's folder, and their index if they have one."""
    config = folder / "config.json"
    named = _read_json(config, dict[str, Any]).get(NAMED_WEIGHTS) if _present(folder, [config.name]) else None
    if named is not None:
        named = str(named).removeprefix("./")
        _check_beside(config, named, ".safetensors", INDEX_SUFFIX)
    name = named or next(iter(_present(folder, [SINGLE_FILE, SHARD_INDEX])), None)
    if name is None:
        raise InvalidRequestError(f"{folder} has no {SINGLE_FILE} or {SHARD_INDEX}; weights must be safetensors")
    if not name.endswith(INDEX_SUFFIX):
        return [name]
    shards = sorted(set(_read_json(folder / name, ShardIndex).weight_map.values()))
    if not shards:
        raise InvalidRequestError(f"{folder / name} names no files")
    for shard in shards:
        _check_beside(folder / name, shard, ".safetensors")
    return [*shards, name]


def _check_beside(source: Path, name: str, *suffixes: str) -> None:
    """Raise unless the name that `source` gives is that of such a file in the same folder."""
    if Path(name).name != name or not name.endswith(suffixes) or not _present(source.parent, [name]):
        raise InvalidRequestError(f"{source} names {name[:200]!r}, no safetensors file beside it")


def _read_json(path: Path, kind: type[T]) -> T:
    with _open(path) as file:
        try:
            # Only Python's parser takes `Infinity`, which Mamba's configs have.
            return msgspec.convert(json.loads(file.read().decode("utf-8-sig")), kind)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InvalidRequestError(f"cannot read {path}: {error}") from None


def _find_folder(path: str | Path) -> Path:
    if len(str(path)) > MAX_PATH_CHARS:
        raise InvalidRequestError(f"the path has more than {MAX_PATH_CHARS} characters")
    with contextlib.suppress(ValueError):  # A name that no user can have.
        path = os.path.expanduser(path)  # noqa: PTH111 (it leaves an unknown user's as it is)
    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        raise InvalidRequestError(f"there is no folder {str(path)!r} on the server's host")
    return Path(path)


def _present(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if os.path.isfile(folder / name)]  # noqa: PTH113 (never raises)


def _version(path: Path) -> tuple[int, int, int] | None:
    """What changes when the file is written, replaced or removed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open(path: Path) -> Any:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequestError(f"{path} is not a plain file")
        if path.suffix != ".safetensors" and status.st_size > MAX_SETTINGS_BYTES:
            raise InvalidRequestError(f"{path} has more than {MAX_SETTINGS_BYTES} bytes")
        return path.open("rb", buffering=0)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None


def _copy(source: Path, target: Path) -> bytes:
    """Write over any file that is there, which keeps its pages, and return the hash of what was written."""
    target.parent.mkdir(exist_ok=True)
    with _open(source) as reader, target.open("r+b" if target.exists() else "wb") as writer:
        digest = _read_through(reader, writer.write)
        writer.truncate()
    return digest


def _read_through(file: Any, take: Callable[[memoryview], object]) -> bytes:
    """Pass a file's bytes to `take`, and return their hash."""
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_BYTES_AT_ONCE))
    while size := file.readinto(buffer):
        digest.update(buffer[:size])
        take(buffer[:size])
    return digest.digest()


def _lock_folder(folder: Path) -> IO[bytes]:
    """Mark a store as in use, for as long as the result is open. The file gets its name only once it is locked."""
    file = (folder / "locking").open("wb")
    fcntl.flock(file, fcntl.LOCK_EX)
    (folder / "locking").rename(folder / _LOCK_FILE)
    return file
