"""Writes the tensors that a trainer sends, and the current ones that it does not, as a model's safetensors files."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save_file
from torch import Tensor

from ekiden_engine.checkpoint.files import weight_files
from ekiden_engine.checkpoint.settings import read_optional
from ekiden_engine.checkpoint.weights import DENSE_TYPES, map_tensors
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.support.weight_files import NAMED_WEIGHTS, SHARD_INDEX, ShardIndex

_SHARD_BYTES = 256 << 20
HEAD = "lm_head.weight"
EMBEDDINGS = ("embed_tokens.weight", "backbone.embeddings.weight")
# In memory, transformers has one tensor for all of a layer's experts. Most files have a matrix for each.
_PARTS_OF_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class NewWeights:
    """One update, on its way into `folder`. `base` has the current weights, if they are known."""

    def __init__(self, folder: Path, base: Path | None) -> None:
        self._folder = folder
        self._base = base
        self._current = dict(map_tensors(weight_files(base))) if base else {}
        self._embeddings = next((name for name in self._current if name.endswith(EMBEDDINGS)), None)
        self._shard_of: dict[str, str] = {}
        self._unwritten: dict[str, Tensor] = {}
        self._num_unwritten_bytes = self._num_shards = 0

    def add(self, name: str, tensor: Tensor) -> None:
        """Take a tensor, or raise `InvalidRequestError` if the model has no place for it."""
        experts, _, module = name.rpartition(".")
        parts = _PARTS_OF_STACKED.get(module, ())
        if not (parts and tensor.dim() == 3 and f"{experts}.0.{parts[0]}.weight" in self._current):
            self._add_one(name, tensor)
            return
        if f"{experts}.{len(tensor)}.{parts[0]}.weight" in self._current:
            raise InvalidRequestError(f"tensor {name} has {len(tensor)} experts, and the served model has more")
        for index in range(len(tensor)):
            for part, rows in zip(parts, tensor[index].tensor_split(len(parts)), strict=True):
                self._add_one(f"{experts}.{index}.{part}.weight", rows.clone())

    def finish(self, note_progress: Callable[[], None]) -> None:
        sent = {*self._shard_of, *self._unwritten}
        if not sent:
            raise InvalidRequestError("no tensor was sent since the update was started")
        for name, tensor in self._current.items():
            if name not in sent and not self._is_tied_copy(name):
                self._add_one(name, tensor.clone())
                note_progress()
        self._write_shard()
        (self._folder / SHARD_INDEX).write_bytes(msgspec.json.encode(ShardIndex(self._shard_of)))
        for path in self._base.glob("*config.json") if self._base else ():
            shutil.copy(path, self._folder)
        config = read_optional(self._folder / "config.json")
        if config.pop(NAMED_WEIGHTS, None):  # That was a file of the base.
            (self._folder / "config.json").write_text(json.dumps(config))

    def _add_one(self, name: str, tensor: Tensor) -> None:
        """Take one tensor under its name in the files. A trainer's float32 copy is rounded to the served type."""
        if self._base is not None:
            current = self._counterpart(name)
            if current is None:  # An engine would pass over it.
                raise InvalidRequestError(f"the served model's files have no tensor {name!r}")
            if tensor.shape != current.shape:
                raise InvalidRequestError(f"tensor {name} has shape {tuple(tensor.shape)}, not {tuple(current.shape)}")
            if tensor.dtype != current.dtype and not (tensor.dtype in DENSE_TYPES and current.dtype in DENSE_TYPES):
                raise InvalidRequestError(f"tensor {name} is {tensor.dtype}, and the served one {current.dtype}")
            tensor = tensor.to(current.dtype)
        self._unwritten[name] = tensor
        self._num_unwritten_bytes += tensor.nbytes
        if self._num_unwritten_bytes >= _SHARD_BYTES:
            self._write_shard()

    def _counterpart(self, name: str) -> Tensor | None:
        """The current tensor whose shape and type it must have. A tied head is often sent, but seldom stored."""
        if name not in self._current and name.endswith(HEAD) and self._embeddings:
            return self._current[self._embeddings]
        return self._current.get(name)

    def _is_tied_copy(self, name: str) -> bool:
        """Whether it is a head that is stored although it is tied. Left as it is, it would part from the embeddings."""
        if not (name.endswith(HEAD) and self._embeddings and self._base):
            return False
        may_be_tied = read_optional(self._base / "config.json").get("tie_word_embeddings", True)
        return bool(may_be_tied) and torch.equal(self._current[name], self._current[self._embeddings])

    def _write_shard(self) -> None:
        """Write the unwritten tensors. One that is sent twice is in two shards, and is read from the later one."""
        if self._unwritten:
            shard = f"model-{self._num_shards:06}.safetensors"
            save_file(self._unwritten, self._folder / shard)
            self._shard_of |= dict.fromkeys(self._unwritten, shard)
            self._unwritten, self._num_unwritten_bytes = {}, 0
            self._num_shards += 1
