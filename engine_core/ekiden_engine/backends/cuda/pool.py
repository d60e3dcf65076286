"""The KV pool on a GPU, as its links see it, with the kernel that gathers and scatters its blocks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.launcher import launch
from ekiden_transport.kv.pool import Completion, Region

_WORDS_PER_PROGRAM = 2048


class PlaneSizes(NamedTuple):
    """How a block is spread over a region, which is [planes, blocks, bytes]."""

    num_planes: int
    plane_bytes: int


@triton.jit(do_not_specialize=["source_blocks", "target_blocks"])
def copy_blocks(
    plan: tl.tensor, source_blocks: tl.tensor, target_blocks: tl.tensor, words: tl.constexpr, block: tl.constexpr
) -> None:
    """Copy KV blocks from one region of GPU memory to another. The grid is (pairs, planes, parts of a block).

    `plan` holds the source's and the target's address, and then pairs of block ids. The addresses come as data, since
    the source may be another process's memory, which no tensor wraps.
    """
    source = tl.multiple_of(tl.load(plan).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(plan + 1).to(tl.pointer_type(tl.int32)), 16)
    pair, plane = plan + 2 + 2 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    index = tl.program_id(2) * block + tl.arange(0, block)
    values = tl.load(source + (plane * source_blocks + tl.load(pair)) * words + index, index < words)
    tl.store(target + (plane * target_blocks + tl.load(pair + 1)) * words + index, values, index < words)


def queue_copy(gpu: Gpu, source: Region, target: Region, pairs: Sequence[tuple[int, int]], sizes: PlaneSizes) -> None:
    """Copy (source, target) pairs of blocks in one launch on the current stream, in no order."""
    plan = gpu.upload(torch.from_numpy(np.array([(source.address, target.address), *pairs], np.int64)))
    words = sizes.plane_bytes // 4
    grid = len(pairs), sizes.num_planes, triton.cdiv(words, _WORDS_PER_PROGRAM)
    launch(copy_blocks, grid, plan, source.num_blocks, target.num_blocks, words, _WORDS_PER_PROGRAM)


def copy_in_order(gpu: Gpu, blocks: Tensor, pairs: Sequence[tuple[int, int]]) -> None:
    """Copy each (source, target) pair of a pool's `blocks`, which is [planes, blocks, bytes], on the current stream."""
    num_planes, num_blocks, plane_bytes = blocks.shape
    region = Region(blocks.data_ptr(), num_blocks, blocks)
    for wave in in_waves(pairs):
        queue_copy(gpu, region, region, wave, PlaneSizes(num_planes, plane_bytes))


def in_waves(pairs: Sequence[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Sort copies within one pool into the fewest waves that have the effect of making them one by one.

    A copy goes after any earlier one that writes its source, or that reads or writes its target.
    """
    waves: list[list[tuple[int, int]]] = []
    readable_from: dict[int, int] = {}
    writable_from: dict[int, int] = {}
    for source, target in pairs:
        wave = max(readable_from.get(source, 0), writable_from.get(target, 0))
        if wave == len(waves):
            waves.append([])
        waves[wave].append((source, target))
        writable_from[source] = max(writable_from.get(source, 0), wave + 1)
        readable_from[target] = writable_from[target] = wave + 1
    return waves


class CudaLane:
    """A `Lane`: a CUDA stream of its own, on which KV blocks are copied beside the engine's steps."""

    def __init__(self, gpu: Gpu, sizes: PlaneSizes) -> None:
        self._gpu = gpu
        self._stream = gpu.borrow_stream(self)
        self._sizes = sizes
        self.stream: int = self._stream.cuda_stream

    def copy(self, source: Region, source_ids: list[int], target: Region, target_ids: list[int]) -> None:
        with self._gpu.on(self._stream):
            queue_copy(self._gpu, source, target, list(zip(source_ids, target_ids, strict=True)), self._sizes)

    def allocate(self, num_blocks: int) -> Region:
        """Allocate staging memory for some blocks.

        It belongs to this stream, so torch reuses it only after the work queued here.
        """
        with self._gpu.on(self._stream):
            memory = self._gpu.empty(num_blocks * self._sizes.num_planes * self._sizes.plane_bytes, dtype=torch.uint8)
        return Region(memory.data_ptr(), num_blocks, memory)

    def mark(self) -> Completion:
        return self._gpu.mark(self._stream)

    def to_host(self, region: Region) -> tuple[memoryview, Completion]:
        with self._gpu.on(self._stream):
            (host,), copied = self._gpu.download([region.owner])
        return host.numpy().data, copied

    def from_host(self, data: memoryview, region: Region) -> None:
        values = np.frombuffer(data, np.uint8)
        with self._gpu.on(self._stream):
            self._gpu.upload(torch.from_numpy(values if values.flags.writeable else values.copy()), region.owner)


class CudaPool:
    """A `GpuPool`: the KV cache's memory on one GPU, which CUDA IPC can share if `is_exportable`."""

    def __init__(self, gpu: Gpu, num_planes: int, num_blocks: int, plane_block_bytes: int) -> None:
        self.device_index, self.device_uuid = gpu.index, gpu.uuid
        self.num_blocks, self.block_bytes = num_blocks, num_planes * plane_block_bytes
        exportable = gpu.exportable_bytes(num_blocks * self.block_bytes)
        self.is_exportable = exportable is not None
        if exportable is None:
            self.memory = gpu.empty(num_blocks * self.block_bytes, dtype=torch.uint8)
        else:
            self.memory = exportable
        self.memory.zero_()  # A handoff sends whole blocks, whose unwritten ends must not be another program's data.
        gpu.synchronize()
        self.region = Region(self.memory.data_ptr(), num_blocks, self.memory)
        self._gpu, self._sizes = gpu, PlaneSizes(num_planes, plane_block_bytes)
        self._lane = self.open_lane()

    def open_lane(self) -> CudaLane:
        return CudaLane(self._gpu, self._sizes)

    def read(self, block_ids: list[int]) -> tuple[memoryview, Completion]:
        staging = self._lane.allocate(len(block_ids))
        self._lane.copy(self.region, block_ids, staging, list(range(len(block_ids))))
        return self._lane.to_host(staging)

    def write(self, block_ids: list[int], data: memoryview) -> Completion:
        staging = self._lane.allocate(len(block_ids))
        self._lane.from_host(data, staging)
        self._lane.copy(staging, list(range(len(block_ids))), self.region, block_ids)
        return self._lane.mark()

    def make_resident(self, block_ids: list[int]) -> bool:
        return False
