"""The link between GPUs of one host: the receiver maps the sender's pool, and copies with a kernel of its own.

Blocks are offered only after the host has seen their step end, so no event has to cross between the processes.
"""

import contextlib
import logging
import os
import weakref

import psutil
from cupy.cuda import runtime

from ekiden_transport.kv.link import KvLink, Pull, host_id
from ekiden_transport.kv.pool import GpuPool, Region, are_within

logger = logging.getLogger(__name__)

_ALLOCATION_UNIT = 2 << 20
_LAZY_PEER_ACCESS = 1


class ExportableMemory:
    """One whole allocation, because a handle cannot name a part of one. torch wraps it through the array interface."""

    def __init__(self, device_index: int, num_bytes: int) -> None:
        runtime.setDevice(device_index)
        self.address: int = runtime.malloc(num_bytes + -num_bytes % _ALLOCATION_UNIT)
        weakref.finalize(self, runtime.free, self.address).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }


class CudaIpcLink(KvLink):
    """Raises if the pool cannot be exported. It must be an `ExportableMemory`."""

    name = "cuda-ipc"
    max_pull_bytes = 1 << 30  # Nothing is buffered, and the receiver goes on decoding.

    def __init__(self, pool: GpuPool) -> None:
        super().__init__()
        runtime.setDevice(pool.device_index)
        handle = runtime.ipcGetMemHandle(pool.region.address)
        self._source = f"{os.getpid()} {pool.num_blocks} {handle.hex()} {host_id()}"
        self._pool = pool
        self._lane = pool.open_lane()
        self._mapped: dict[str, Region | None] = {}

    @property
    def source(self) -> str:
        return self._source

    def reaches(self, source: str) -> bool:
        return self._region(source) is not None

    def start(self, pull: Pull) -> None:
        region = self._region(pull.source)
        if region is None or not are_within(pull.source_block_ids, region.num_blocks):
            pull.on_done(False)
            return
        self._lane.copy(region, pull.source_block_ids, self._pool.region, pull.target_block_ids)
        self._after(self._lane.mark(), lambda: pull.on_done(True), pull)

    def tidy(self) -> None:
        # A mapping would keep a dead engine's memory from its replacement.
        for source, region in [] if self.is_busy else list(self._mapped.items()):
            if region is not None and not psutil.pid_exists(int(source.split()[0])):
                del self._mapped[source]
                with contextlib.suppress(runtime.CUDARuntimeError):
                    runtime.ipcCloseMemHandle(region.address)

    def _region(self, source: str) -> Region | None:
        if source == self._source:  # A process cannot open its own handle.
            return self._pool.region
        if source not in self._mapped:
            self._mapped[source] = _open(source)
        return self._mapped[source]


def _open(source: str) -> Region | None:
    """Peer access cannot be queried for a GPU that is hidden from this process, so opening is the probe."""
    pid, num_blocks, handle, host = source.split(" ", 3)
    if host != host_id() or not psutil.pid_exists(int(pid)):
        return None
    try:
        return Region(runtime.ipcOpenMemHandle(bytes.fromhex(handle), _LAZY_PEER_ACCESS), int(num_blocks))
    except runtime.CUDARuntimeError as error:
        logger.warning("CUDA IPC does not reach the engine in process %s, so the next link is used: %s", pid, error)
        return None
