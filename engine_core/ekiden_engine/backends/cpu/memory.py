"""Memory for the CPU kernels: zeroed, aligned, and resident only once it is touched."""

import contextlib
import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ekiden_engine.backends.cpu.target import LANES, PANEL
from ekiden_engine.rounding import round_up

_HUGE_PAGE_BYTES = 2 << 20
_WEIGHT_CHUNK_BYTES = 256 << 20


def allocate(num_bytes: int, huge_pages: bool = False) -> NDArray[np.uint8]:
    """Map zeroed, page-aligned memory. Huge pages are a hint, which the system may ignore."""
    region = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


class WeightArena:
    """Lays weights end to end in huge pages, which small separate allocations would waste."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._to_reuse: list[Tensor] | None = None

    @contextlib.contextmanager
    def reusing(self, tensors: list[Tensor]) -> Iterator[None]:
        """Meanwhile, `take` gives these again in turn, and ordinary memory in place of any that does not fit."""
        self._to_reuse = tensors.copy()
        try:
            yield
        finally:
            self._to_reuse = None

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A new tensor that starts on a cache line."""
        if self._to_reuse is not None:
            old = self._to_reuse.pop(0) if self._to_reuse else torch.empty(0)
            return old if (old.shape, old.dtype) == (shape, dtype) else torch.zeros(shape, dtype=dtype)
        num_bytes = int(np.prod(shape)) * dtype.itemsize
        if num_bytes > len(self._rest):
            chunk = torch.from_numpy(allocate(max(num_bytes, _WEIGHT_CHUNK_BYTES) + _HUGE_PAGE_BYTES, huge_pages=True))
            self._rest = chunk[-chunk.data_ptr() % _HUGE_PAGE_BYTES :]
        taken, self._rest = self._rest[:num_bytes], self._rest[round_up(num_bytes, 64) :]
        return taken.view(dtype).view(shape)


class ActivationPool:
    """Hands out float32 matrices, and takes each back when Python drops it, so that layers reuse warm memory.

    Kernels may read and write a row up to the end of its last panel, and read one panel further.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def take(self, num_rows: int, width: int) -> Tensor:
        # An odd number of vectors, because rows a power of two apart would fight for the same cache sets.
        stride = round_up(width, PANEL) + LANES
        size_class = (4 * (num_rows * stride + PANEL) - 1).bit_length()
        free = self._free[size_class]
        buffer = free.pop() if free else allocate(1 << size_class, huge_pages=True)
        matrix: NDArray[np.float32] = np.ndarray((num_rows, width), np.float32, buffer, strides=(4 * stride, 4))
        weakref.finalize(matrix, free.append, buffer)
        return torch.from_numpy(matrix)
