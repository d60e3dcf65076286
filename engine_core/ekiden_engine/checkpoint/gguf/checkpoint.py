"""Reads a GGUF model's tensors, under their names and in their order of rows in transformers."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from ekiden_engine.checkpoint.gguf.blocks import UNPACKERS, Bytes
from ekiden_engine.checkpoint.gguf.config import translate_config
from ekiden_engine.checkpoint.gguf.header import StoredTensor, damaged
from ekiden_engine.checkpoint.gguf.model import part_paths, read_gguf
from ekiden_engine.checkpoint.gguf.names import Names, Place
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.weight import Groups, Weight
from ekiden_transport.errors import StartupError

_DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A tensor is read, hashed and unpacked in pieces that stay in a core's cache. A second thread was slower.
_VALUES_AT_ONCE = 1 << 20


class GgufCheckpoint(Checkpoint):
    """The tensors of a GGUF model that `read_model_config` has checked.

    They are read and not mapped, so none of the files' pages become this process's.
    """

    def __init__(self, path: Path) -> None:
        super().__init__([])
        model = read_gguf(path)
        self._parts = part_paths(path)
        self._tensors = model.tensors
        self._names = Names(model, translate_config(model))

    def has(self, name: str) -> bool:
        return self._names.find(name) is not None

    def matrix(self, name: str, num_outputs: int, num_inputs: int) -> Weight:
        place = self._find(name)
        weight = self._read_values(name, place.tensor, place.first_row * num_inputs, num_outputs * num_inputs)
        return weight.rearrange(lambda tensor: _in_order(tensor.view(num_outputs, -1), place))

    def vector(self, name: str, width: int) -> Tensor:
        place = self._find(name)
        values = self._read_values(name, place.tensor, 0, self._tensors[place.tensor].num_values).expand()
        return _in_order(values.view(-1, 1)[place.first_row : place.first_row + width], place).flatten()

    def _find(self, name: str) -> Place:
        place = self._names.find(name)
        if place is None:
            raise damaged(str(self._parts[0]), f"it has no tensor for {name}")
        return place

    def _read_values(self, name: str, stored_name: str, first: int, count: int) -> Weight:
        """A run of a stored tensor's values, with a row for each block. Its hash is kept under `name`."""
        tensor = self._tensors[stored_name]
        kind = tensor.type
        first_block, num_blocks = first // kind.block_len, count // kind.block_len
        codes = np.empty((num_blocks, kind.block_bytes if kind.is_dense else kind.block_len), np.uint8)
        step = _VALUES_AT_ONCE // kind.block_len
        buffer = np.empty((min(step, num_blocks), kind.block_bytes), np.uint8)
        digest, pieces = xxhash.xxh3_128(), []
        for start in range(0, num_blocks, step):
            own_codes = codes[start : start + step]
            blocks = own_codes if kind.is_dense else buffer[: len(own_codes)]
            self._fill(blocks, tensor, first_block + start)
            digest.update(blocks.data)
            if not kind.is_dense:
                pieces.append(UNPACKERS[kind.name](blocks, own_codes))
        self._hashes[name] = kind.name.encode() + digest.digest()
        if kind.is_dense:
            return Weight(torch.from_numpy(codes).view(_DENSE_TYPES[kind.name]))
        form = pieces[0]
        return replace(
            form,
            codes=torch.from_numpy(codes).view(form.codes.dtype),
            scales=_join_groups([each.scales for each in pieces]),
            minimums=_join_groups([each.minimums for each in pieces]),
        )

    def _fill(self, blocks: Bytes, tensor: StoredTensor, first_block: int) -> None:
        path = self._parts[tensor.part]
        try:
            with path.open("rb") as file:
                file.seek(tensor.start + first_block * tensor.type.block_bytes)
                num_read = file.readinto(blocks.data)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}; check it, or download it again") from None
        if num_read < blocks.nbytes:
            raise damaged(str(path), "it was cut short while it was being read")


def _join_groups(by_piece: list[tuple[Groups, ...]]) -> tuple[Groups, ...]:
    """numpy joins them. torch would wake its threads for each piece, which on busy cores costs more than unpacking."""
    joined = []
    for kind in zip(*by_piece, strict=True):
        data = np.concatenate([each.values.view(torch.uint8).numpy() for each in kind])
        joined.append(Groups(torch.from_numpy(data).view(kind[0].values.dtype), kind[0].size))
    return tuple(joined)


def _in_order(rows: Tensor, place: Place) -> Tensor:
    """Undo any interleaving: the first row of each pair goes to its head's first half, and the other to its second."""
    if place.interleaved_head_dim is None:
        return rows
    pairs = rows.view(-1, place.interleaved_head_dim // 2, 2, rows.shape[-1])
    return pairs.transpose(1, 2).reshape(rows.shape)
