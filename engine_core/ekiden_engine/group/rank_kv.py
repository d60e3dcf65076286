"""One rank's part in moving KV."""

import logging
import time

from ekiden_engine.group.messages import KvOrder, PullBlocks, Read, Tidy
from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.pool import HostPool, KvPool
from ekiden_transport.kv.shm import ShmLink
from ekiden_transport.kv.tickets import Peer

logger = logging.getLogger(__name__)

_POLL_S = 0.0001


class RankKv:
    def __init__(self, pool: KvPool) -> None:
        self.pool = pool
        self.link = _link_within_host(pool)

    @property
    def source(self) -> str | None:
        return self.link.source if self.link else None

    def carry_out(self, order: KvOrder) -> bytes | bool:
        if isinstance(order, PullBlocks):
            return self._pull(order)
        if isinstance(order, Tidy):
            if self.link is not None:
                self.link.tidy()
            return True
        if isinstance(order, Read):
            data, copy = self.pool.read(order.block_ids)
            copy.synchronize()
            return bytes(data)
        self.pool.write(order.block_ids, memoryview(order.data)).synchronize()
        return True

    def _pull(self, order: PullBlocks) -> bool:
        if self.link is None:
            return False
        if not order.source_block_ids:
            return self.link.reaches(order.source)
        outcome: list[bool] = []
        self.link.start(
            Pull(Peer("host"), order.source, order.source_block_ids, order.target_block_ids, outcome.append)
        )
        while not outcome:
            time.sleep(_POLL_S)
            self.link.poll()
        return outcome[0]


def _link_within_host(pool: KvPool) -> KvLink | None:
    if isinstance(pool, HostPool):
        return ShmLink(pool)
    try:
        from ekiden_transport.kv.cuda_ipc import CudaIpcLink

        return CudaIpcLink(pool) if getattr(pool, "is_exportable", False) else None  # type: ignore[arg-type]
    except (ImportError, RuntimeError) as error:
        logger.warning("The KV link cuda-ipc is not available: %r", error)
        return None
