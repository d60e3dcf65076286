"""All that the headers say of a GGUF model, which may be split over several files."""

import functools
import re
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ekiden_engine.checkpoint.gguf.header import MAX_TENSORS, File, StoredTensor, damaged, read_header
from ekiden_engine.checkpoint.gguf.tensor_types import SUPPORTED_TYPES
from ekiden_transport.errors import StartupError

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_MAX_ROPE_FACTORS = 4096
_MAX_PARTS = 1024
_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_SUMMARY_MAGIC = b"Ekiden's summary of a GGUF model, version 1\n"


class GgufModel(Struct, frozen=True, dict=True):
    """A model's metadata and its table of tensors.

    The tokenizer's module is imported only when it is used. It brings numpy, which would slow every command, and which
    an engine must not import before it has limited numpy's threads.
    """

    name: str  # What messages call it.
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    rope_factors: dict[str, tuple[float, ...]]  # The values of those ROPE_TENSORS that it has. They are settings.

    @property
    def has_tokenizer(self) -> bool:
        return self.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")

    @property
    def type_names(self) -> list[str]:
        """The types of its matrices, starting with the one that holds the most values."""
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            if len(tensor.shape) > 1:
                counts[tensor.type.name] += tensor.num_values
        return [name for name, _ in counts.most_common()]

    @functools.cached_property
    def tokenizer_files(self) -> dict[str, bytes]:
        """The tokenizer as the files of a folder would have it."""
        from ekiden_engine.checkpoint.gguf.tokenizer import tokenizer_files

        return tokenizer_files(self.metadata) if self.has_tokenizer else {}

    @functools.cached_property
    def end_token_ids(self) -> tuple[int, ...]:
        from ekiden_engine.checkpoint.gguf.tokenizer import end_token_ids

        try:
            return end_token_ids(self.metadata)
        except StartupError:  # With no tokenizer that can be read, it can still be served in token ids.
            declared = (self.metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom"))
            return tuple(sorted({each for each in declared if isinstance(each, int)}))

    def check_tokenizer(self) -> None:
        """Raise `StartupError` if it has a tokenizer that is damaged or not supported."""
        from ekiden_engine.checkpoint.gguf.tokenizer import check_tokenizer

        if self.has_tokenizer:
            check_tokenizer(self.metadata)

    def check_types(self) -> None:
        """Raise `StartupError` if any tensor has a type that cannot be read."""
        others = sorted({each.type.name for each in self.tensors.values() if each.type_id not in SUPPORTED_TYPES})
        if others:
            supported = ", ".join(each.name for each in SUPPORTED_TYPES.values())
            raise StartupError(
                f"unsupported GGUF tensor type {', '.join(others[:10])} in {self.name}; "
                f"the supported types are {supported}"
            )

    def summarize(self) -> bytes:
        """The contents of a file that `read_gguf` takes in place of the model's own, where no weights are needed."""
        return _SUMMARY_MAGIC + msgspec.msgpack.encode(self)


class _LocalFile:
    """A `File` on this host."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.num_bytes = path.stat().st_size
        self._path = path

    def read(self, start: int, stop: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


def is_gguf(path: Path) -> bool:
    """Whether a model's path is that of a GGUF model. Any other model is a folder."""
    return path.is_file()


def part_names(name: str) -> list[str]:
    """The names of all of a model's files, given that of any one."""
    match = _PART_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]) <= _MAX_PARTS:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def part_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def read_gguf(path: Path) -> GgufModel:
    """The model that has this file. A start asks many times, so it is parsed again only if its files have changed."""
    try:
        statuses = [each.stat() for each in part_paths(path)]
        return _read_local(path, tuple((each.st_ino, each.st_size, each.st_mtime_ns) for each in statuses))
    except OSError as error:
        name = error.filename or path
        raise StartupError(f"cannot read {name}: {error.strerror}; check it, or download it again") from None


def forget_headers() -> None:
    """Free what `read_gguf` remembers, which for a large vocabulary is tens of megabytes."""
    _read_local.cache_clear()


@functools.lru_cache(maxsize=3)  # A model, its draft and an embedding model.
def _read_local(path: Path, versions: object) -> GgufModel:
    files = [_LocalFile(each) for each in part_paths(path)]
    if files[0].read(0, len(_SUMMARY_MAGIC)) != _SUMMARY_MAGIC:
        return read_parts(files)
    try:
        return msgspec.msgpack.decode(files[0].read(len(_SUMMARY_MAGIC), files[0].num_bytes), type=GgufModel)
    except (msgspec.DecodeError, UnicodeError):
        raise StartupError(f"{path} is damaged; delete it") from None


def read_parts(files: Sequence[File]) -> GgufModel:
    """Read the headers of a model's files. The first has the metadata, and each has some of the tensors."""
    name = files[0].name
    metadata: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}
    for part, file in enumerate(files):
        header = read_header(file, part)
        metadata = metadata or header.metadata
        if (header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1) != (part, len(files)):
            problem = "is part of a split model" if len(files) == 1 else f"is not part {part + 1} of {len(files)}"
            raise StartupError(
                f"{file.name} {problem}, by its header; "
                "keep a split model's files together, under names that end as in -00001-of-00003.gguf"
            )
        if repeated := tensors.keys() & header.tensors.keys():
            raise damaged(file.name, f"tensor {min(repeated)} is also in an earlier part")
        tensors |= header.tensors
        if len(tensors) > MAX_TENSORS:
            raise damaged(name, f"its parts have more than {MAX_TENSORS} tensors")
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise damaged(name, f"its parts have {len(tensors)} tensors, which is not its split.tensors.count")
    factors = {each: _read_factors(files, each, tensors[each]) for each in ROPE_TENSORS if each in tensors}
    return GgufModel(name, metadata, tensors, factors)


def _read_factors(files: Sequence[File], name: str, tensor: StoredTensor) -> tuple[float, ...]:
    file = files[tensor.part]
    if tensor.type.name != "F32" or tensor.num_values > _MAX_ROPE_FACTORS:
        raise damaged(file.name, f"tensor {name} is not up to {_MAX_ROPE_FACTORS} values of type F32")
    return struct.unpack(f"<{tensor.num_values}f", file.read(tensor.start, tensor.start + tensor.num_bytes))
