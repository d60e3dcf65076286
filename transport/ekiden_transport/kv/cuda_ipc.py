"""The link between GPUs of one host: the receiver maps the sender's pool, and copies with a kernel of its own.

Blocks are offered only after the host has seen their step end, so no event has to cross between the processes.
"""

import contextlib
import logging
import os
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import psutil
from cupy.cuda import runtime

from ekiden_transport.kv.link import KvLink, Pull, host_id
from ekiden_transport.kv.pool import GpuPool, Region, are_within
from ekiden_transport.support import cuda_driver

logger = logging.getLogger(__name__)

_ALLOCATION_UNIT = 2 << 20


class ExportableMemory:
    """GPU memory that another process can map through CUDA IPC.

    It is one whole allocation, because a handle cannot name a part of one. torch wraps it through the array interface.
    """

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
    """Pulls blocks straight out of another engine's GPU memory.

    The pool's memory must be an `ExportableMemory`. The constructor raises if it cannot be exported.
    """

    name = "cuda-ipc"
    max_pull_bytes = 1 << 30  # Nothing is buffered, and the receiver goes on decoding.

    def __init__(self, pool: GpuPool) -> None:
        super().__init__()
        runtime.setDevice(pool.device_index)
        handle = runtime.ipcGetMemHandle(pool.region.address)
        self._source = f"{os.getpid()} {pool.num_blocks} {handle.hex()} {host_id()}"
        self._pool = pool
        self._lane = pool.open_lane()
        # Mapping or unmapping tens of gigabytes takes long, and the engine's streams must not wait for it.
        self._mapper = ThreadPoolExecutor(1, "ekiden-ipc", runtime.setDevice, (pool.device_index,))
        self._mapped: dict[str, Future[Region | None]] = {}
        self._waiting: list[Pull] = []  # These wait for their sender's pool to be mapped.

    @property
    def source(self) -> str:
        return self._source

    @property
    def is_busy(self) -> bool:
        return super().is_busy or bool(self._waiting)

    def reaches(self, source: str) -> bool:
        """Start mapping the pool at `source` if need be, and return True unless that is known to fail.

        Peer access cannot be queried for a GPU that is hidden from this process, so the only test is to try.
        """
        if source == self._source:
            return True
        if source.split(" ", 3)[3] != host_id() or not _is_alive(source):
            return False
        if source not in self._mapped:
            self._mapped[source] = self._mapper.submit(_open, source)
        return not self._mapped[source].done() or self._mapped[source].result() is not None

    def start(self, pull: Pull) -> None:
        # CUDA leaves a dead exporter's memory undefined, so no copy is started from one.
        if not self.reaches(pull.source):
            pull.on_done(False)
        elif pull.source == self._source:  # A process cannot open its own handle.
            self._copy(pull, self._pool.region)
        elif self._mapped[pull.source].done():
            self._copy(pull, self._mapped[pull.source].result())
        else:
            self._waiting.append(pull)

    def cancel(self, pull: Pull) -> None:
        super().cancel(pull)
        self._waiting = [other for other in self._waiting if other is not pull]

    def poll(self) -> None:
        super().poll()
        # The search starts afresh each time, because a callback may cancel or start other pulls.
        while pull := next((each for each in self._waiting if self._mapped[each.source].done()), None):
            self._waiting.remove(pull)
            self.start(pull)

    def tidy(self) -> None:
        # A mapping would keep a dead engine's memory from its replacement.
        in_use = {pull.source for pull in self._waiting} | {copy.pull.source for copy in self._copies if copy.pull}
        for source in [each for each in self._mapped if each not in in_use and not _is_alive(each)]:
            self._mapper.submit(_close, self._mapped.pop(source))

    def _copy(self, pull: Pull, region: Region | None) -> None:
        if region is None or not are_within(pull.source_block_ids, region.num_blocks):
            pull.on_done(False)
            return
        self._lane.copy(region, pull.source_block_ids, self._pool.region, pull.target_block_ids)
        self._after(self._lane.mark(), lambda: pull.on_done(True), pull)


def _is_alive(source: str) -> bool:
    try:
        return bool(psutil.Process(int(source.split()[0])).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _open(source: str) -> Region | None:
    pid, num_blocks, handle, _ = source.split(" ", 3)
    try:
        return Region(cuda_driver.open_ipc_handle(bytes.fromhex(handle)), int(num_blocks))
    except cuda_driver.DriverError as error:
        logger.warning("CUDA IPC does not reach the engine in process %s, so the next link is used: %s", pid, error)
        return None


def _close(mapping: Future[Region | None]) -> None:
    region = mapping.result()
    if region is not None:
        with contextlib.suppress(cuda_driver.DriverError):
            cuda_driver.close_ipc_handle(region.address)
