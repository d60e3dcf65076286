"""One rank's part in moving KV."""

import logging
import time

from ekiden_engine.group.messages import (
    EndFetch,
    KvAnswer,
    KvCommand,
    OpenPort,
    PollFetches,
    PullBlocks,
    Read,
    StartFetch,
    Tidy,
    Write,
)
from ekiden_engine.group.rank_port import RankPort
from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.pool import HostPool, KvPool
from ekiden_transport.kv.shm import ShmLink
from ekiden_transport.kv.tickets import Peer

logger = logging.getLogger(__name__)

_POLL_S = 0.0001


class RankKv:
    """Carries out KV commands on one rank's pool."""

    def __init__(self, pool: KvPool) -> None:
        self.pool = pool
        self.link = _link_within_host(pool)
        self._port: RankPort | None = None

    @property
    def source(self) -> str | None:
        """How another process on this host reaches the pool, if one can."""
        return self.link.source if self.link else None

    def carry_out(self, command: KvCommand) -> KvAnswer:
        """Return the answer that the command describes, or else whether it succeeded."""
        match command:
            case PullBlocks():
                return self._pull(command)
            case Tidy():
                if self.link is not None:
                    self.link.tidy()
                if self._port is not None:
                    self._port.poll()
            case Read(block_ids):
                data, copy = self.pool.read(block_ids)
                copy.synchronize()
                return bytes(data)
            case Write(block_ids, contents):
                self.pool.write(block_ids, memoryview(contents)).synchronize()
            case OpenPort():
                self._port = RankPort(self.pool, command)
                return self._port.address.encode()
            case StartFetch():
                self._open_port.start(command)
            case PollFetches(fetch_ids):
                return self._open_port.outcomes(fetch_ids)
            case EndFetch(fetch_id):
                self._open_port.end(fetch_id)
        return True

    @property
    def _open_port(self) -> RankPort:
        assert self._port is not None, "a fetch comes after `OpenPort`"
        return self._port

    def _pull(self, command: PullBlocks) -> bool:
        if self.link is None:
            return False
        if not command.source_block_ids:
            return self.link.reaches(command.source)
        outcome: list[bool] = []
        self.link.start(
            Pull(Peer("host"), command.source, command.source_block_ids, command.target_block_ids, outcome.append)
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
