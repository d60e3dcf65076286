"""Reads a checkpoint's tensors one at a time, checking each against the shape that the config implies."""

from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ekiden_engine.weight import Weight
from ekiden_transport.errors import StartupError

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Checkpoint:
    """The tensors in a model's safetensors files. Each is hashed as it is read, for the engine's fingerprint."""

    def __init__(self, paths: list[Path]) -> None:
        self._hashes: dict[str, bytes] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}; download it again ({error})") from None

    def read(self, name: str, *shape: int) -> Tensor:
        """Read the tensor `name`, which must have this shape.

        The tensor maps its file, whose pages stay resident until it is dropped: copy it, and let it go.
        """
        tensor = self._load(name, shape)
        self._hashes[name] = str(tensor.dtype).encode() + xxhash.xxh3_128_digest(tensor.view(torch.uint8).numpy().data)
        return tensor

    def matrix(self, name: str, num_outputs: int, num_inputs: int) -> Weight:
        """Read the matrix that an unquantized checkpoint calls `name`, as `read` does. Formats override this."""
        return Weight(self.read(name, num_outputs, num_inputs))

    def has(self, name: str) -> bool:
        return name in self._paths

    def find_prefix(self, name: str, *prefixes: str) -> str:
        """The first of `prefixes` under which the tensor is stored, or the first of all if it is under none."""
        return next((prefix for prefix in prefixes if self.has(prefix + name)), prefixes[0])

    def vector(self, name: str, width: int) -> Tensor:
        """A float32 copy of a one-dimensional tensor."""
        return self.read(name, width).to(torch.float32, copy=True)

    def has_own(self, name: str, original: str, *shape: int) -> bool:
        """Whether a tensor is stored, and is more than a copy of `original`."""
        if not self.has(name):
            return False
        is_copy = torch.equal(self.read(name, *shape), self.read(original, *shape))
        if is_copy:
            del self._hashes[name]  # A copy is not used, so it must not change the fingerprint.
        return not is_copy

    def contents(self) -> list[tuple[str, bytes]]:
        """A hash of every tensor that has been read, whichever shard it was in."""
        return sorted(self._hashes.items())

    def _load(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self._paths:
            raise StartupError(f"the checkpoint has no tensor {name}, which config.json calls for; download it again")
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"tensor {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}; download both again"
            )
        if tensor.dtype not in _DTYPES:
            raise StartupError(f"tensor {name} has the unsupported type {tensor.dtype}; use an unquantized checkpoint")
        return tensor
