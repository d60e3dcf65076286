"""The link between GPUs that CUDA IPC cannot join.

NCCL is two-sided, so a pull is a message and then a matched send and receive. Both use a staging buffer: data that
comes late lands there, never in the pool. Each sender and receiver have a communicator of their own, which carries one
pull at a time, and is abandoned after any fault.
"""

import logging
import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cupy.cuda import nccl, runtime

from ekiden_transport.kv.link import KvLink, Pull, host_id
from ekiden_transport.kv.pool import GpuPool, Lane, Region, are_within
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.protocol.peer_messages import LinkMessage, NcclFetch

logger = logging.getLogger(__name__)

_RECEIVER, _SENDER = 0, 1
_POLL_S = 0.0001
_TIMEOUTS_TO_CONNECT = 3  # The first transfer includes setting up the communicator.
_RETRY_AFTER_S = 60
_IDLE_TIMEOUT_S = 3600  # A receiver drops an idle communicator after this, and a sender after twice as long.


class _Channel:
    """One NCCL communicator between a sender and a receiver, with the thread that drives it.

    Its calls can block for ever, so they are made on a thread that can be left behind. Creating it cannot even be
    aborted, so it takes a stream and a staging buffer only once the peer has joined.
    """

    lane: Lane

    def __init__(self, pool: GpuPool, unique_id: bytes, rank: int, num_blocks: int, timeout_s: float) -> None:
        self.unique_id = unique_id
        self.is_connecting = True
        self.num_started = self.num_finished = 0
        self.started_s = time.monotonic()
        self._pool = pool
        self._rank = rank
        self._num_blocks = num_blocks
        self._timeout_s = timeout_s
        self._is_closed = False
        self._transfers: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="ekiden-nccl", daemon=True).start()

    @property
    def is_transferring(self) -> bool:
        return self.num_finished < self.num_started

    @property
    def has_failed(self) -> bool:
        return self._is_closed or (self.is_transferring and self._is_overdue())

    def staging(self, num_blocks: int) -> tuple[Region, list[int]]:
        """The staging buffer, laid out for this many blocks, and their ids within it."""
        return self._staging._replace(num_blocks=num_blocks), list(range(num_blocks))

    def transfer(self, source_block_ids: list[int]) -> None:
        """Queue one send or receive. A receiver uses only the number of the blocks."""
        self.started_s = time.monotonic()
        self.num_started += 1
        self._transfers.put(source_block_ids)

    def close(self) -> None:
        self._is_closed = True
        self._transfers.put([])  # Wakes the thread, which then ends.

    def _is_overdue(self) -> bool:
        num_timeouts = 1 if self.num_finished else _TIMEOUTS_TO_CONNECT
        return time.monotonic() > self.started_s + self._timeout_s * num_timeouts

    def _run(self) -> None:
        communicator = lane = None
        try:
            runtime.setDevice(self._pool.device_index)
            communicator = nccl.NcclCommunicator(2, self.unique_id, self._rank)
            self.is_connecting = False
            lane = self.lane = self._pool.open_lane()
            self._staging = lane.allocate(self._num_blocks)
            while (block_ids := self._transfers.get()) and not self._is_closed:
                self._move(communicator, block_ids)
                self.num_finished += 1
        except Exception as error:
            logger.warning("Abandoned an NCCL communicator: %r", error)
        self._is_closed = True
        self.is_connecting = False
        if communicator is not None:
            communicator.abort()
        if lane is not None:
            lane.mark().synchronize()  # Only now may the staging buffer and the stream go.

    def _move(self, communicator: Any, block_ids: list[int]) -> None:
        if self._rank == _SENDER:
            self.lane.copy(self._pool.region, block_ids, *self.staging(len(block_ids)))
        move = communicator.send if self._rank == _SENDER else communicator.recv
        num_bytes = len(block_ids) * self._pool.block_bytes
        move(self._staging.address, num_bytes, nccl.NCCL_UINT8, 1 - self._rank, self.lane.stream)
        moved = self.lane.mark()
        while not moved.query():
            communicator.check_async_error()  # It can miss a dead peer, hence the deadline.
            if self._is_closed or self._is_overdue():
                raise TimeoutError("the transfer did not finish in time")
            time.sleep(_POLL_S)


@dataclass
class _Inbound:
    """A receiver's channel to one sender, with the pulls that wait their turn on it."""

    channel: _Channel
    pulls: deque[Pull] = field(default_factory=deque)
    active: Pull | None = None  # None during a transfer if its pull was cancelled.


class NcclLink(KvLink):
    """Pulls blocks from another engine's GPU through NCCL, and serves other engines' pulls.

    NCCL has no authentication, so the link crosses hosts only if told to. The constructor raises if NCCL is not
    installed.
    """

    name = "nccl"
    max_pull_bytes = 64 << 20

    def __init__(
        self, pool: GpuPool, send: Callable[[Peer, LinkMessage], None], timeout_s: float, crosses_hosts: bool
    ) -> None:
        super().__init__()
        if not nccl.available:
            raise RuntimeError("CuPy found no NCCL library")
        if not crosses_hosts:  # NCCL would listen on the outward interface.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._pool = pool
        self._send = send
        self._timeout_s = timeout_s
        self._crosses_hosts = crosses_hosts
        self._host = host_id()
        self._source = f"{secrets.token_hex(8)} {pool.num_blocks} {pool.device_uuid} {self._host}"
        self._inbound: dict[str, _Inbound] = {}
        self._outbound: dict[bytes, _Channel] = {}
        self._failed_s: dict[str, float] = {}
        # Each peer gets one try at a time, since one that never ends keeps its thread and its sockets.
        self._connecting: dict[str | Peer, _Channel] = {}

    @property
    def source(self) -> str:
        return self._source

    @property
    def is_busy(self) -> bool:
        return super().is_busy or any(each.active or each.pulls for each in self._inbound.values())

    def reaches(self, source: str) -> bool:
        _, _, gpu, host = source.split(" ", 3)
        is_other_gpu = gpu != self._pool.device_uuid  # Two ranks cannot share a GPU.
        is_allowed = is_other_gpu if host == self._host else self._crosses_hosts
        is_stuck = source not in self._inbound and self._is_connecting(source)
        return is_allowed and not is_stuck and source not in self._failed_s

    def start(self, pull: Pull) -> None:
        if not are_within(pull.source_block_ids, int(pull.source.split()[1])):
            pull.on_done(False)
            return
        if pull.source not in self._inbound:
            try:
                self._inbound[pull.source] = _Inbound(self._open(pull.source, nccl.get_unique_id(), _RECEIVER))
            except RuntimeError as error:
                logger.warning("Cannot open an NCCL communicator: %r", error)
                self._failed_s[pull.source] = time.monotonic()
                pull.on_done(False)
                return
        self._inbound[pull.source].pulls.append(pull)
        self._advance(pull.source)

    def cancel(self, pull: Pull) -> None:
        super().cancel(pull)
        if inbound := self._inbound.get(pull.source):
            inbound.pulls = deque(other for other in inbound.pulls if other is not pull)
            if inbound.active is pull:
                inbound.active = None

    def poll(self) -> None:
        super().poll()
        for source in list(self._inbound):
            self._advance(source)

    def handle(self, peer: Peer, message: LinkMessage) -> None:
        if not isinstance(message, NcclFetch) or not (peer.scope == "host" or self._crosses_hosts):
            return
        if message.serial == 0 and message.unique_id not in self._outbound and not self._is_connecting(peer):
            self._outbound[message.unique_id] = self._open(peer, message.unique_id, _SENDER)
        channel = self._outbound.get(message.unique_id)
        if channel and message.serial == channel.num_started and self._can_serve(message.block_ids, self._pool):
            channel.transfer(message.block_ids)

    def tidy(self) -> None:
        now_s = time.monotonic()
        self._failed_s = {source: at for source, at in self._failed_s.items() if now_s < at + _RETRY_AFTER_S}
        self._connecting = {peer: each for peer, each in self._connecting.items() if each.is_connecting}
        for unique_id, channel in list(self._outbound.items()):
            if channel.has_failed or now_s > channel.started_s + 2 * _IDLE_TIMEOUT_S:
                self._outbound.pop(unique_id).close()
        for source, inbound in list(self._inbound.items()):
            if now_s > inbound.channel.started_s + _IDLE_TIMEOUT_S:
                self._inbound.pop(source).channel.close()

    def _open(self, peer: str | Peer, unique_id: bytes, rank: int) -> _Channel:
        channel = _Channel(self._pool, unique_id, rank, self.blocks_per_pull(self._pool), self._timeout_s)
        self._connecting[peer] = channel
        return channel

    def _is_connecting(self, peer: str | Peer) -> bool:
        return peer in self._connecting and self._connecting[peer].is_connecting

    def _advance(self, source: str) -> None:
        """Move one sender's pulls along: fail them all, or finish the one that has arrived and start the next."""
        inbound = self._inbound[source]
        channel = inbound.channel
        if channel.has_failed:
            self._inbound.pop(source).channel.close()
            self._failed_s[source] = time.monotonic()
            for failed in filter(None, (inbound.active, *inbound.pulls)):
                failed.on_done(False)
            return
        if channel.is_transferring:
            return
        if arrived := inbound.active:
            inbound.active = None
            channel.lane.copy(
                *channel.staging(len(arrived.target_block_ids)), self._pool.region, arrived.target_block_ids
            )
            self._after(channel.lane.mark(), lambda: arrived.on_done(True), arrived)
        if inbound.pulls and not channel.is_transferring:  # The next receive follows that copy on the same stream.
            pull = inbound.active = inbound.pulls.popleft()
            self._send(pull.peer, NcclFetch(channel.unique_id, channel.num_started, pull.source_block_ids))
            channel.transfer(pull.source_block_ids)
