"""The link between hosts: blocks travel as messages, on the encrypted connection that carries the handoff itself."""

import itertools
from collections.abc import Callable

import numpy as np

from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.messages import Blocks, Fetch, LinkMessage
from ekiden_transport.kv.pool import HostPool
from ekiden_transport.tickets import Peer


class TcpLink(KvLink):
    name = "tcp"
    source = ""

    def __init__(self, pool: HostPool, send: Callable[[Peer, LinkMessage], None]) -> None:
        self._pool = pool
        self._send = send
        self._ids = itertools.count()
        self._pulls: dict[int, Pull] = {}

    def reaches(self, source: str) -> bool:
        return True

    def start(self, pull: Pull) -> None:
        self._pulls[pull_id := next(self._ids)] = pull
        self._send(pull.peer, Fetch(pull_id, pull.source_block_ids))

    def cancel(self, pull: Pull) -> None:
        self._pulls = {pull_id: other for pull_id, other in self._pulls.items() if other is not pull}

    def handle(self, peer: Peer, message: LinkMessage) -> None:
        if isinstance(message, Fetch):
            self._send(peer, Blocks(message.pull_id, self._gather(message.block_ids)))
        elif (pull := self._pulls.get(message.pull_id)) and pull.peer == peer:
            del self._pulls[message.pull_id]
            data, blocks, count = np.frombuffer(message.data, np.uint8), self._pool.blocks, len(pull.target_block_ids)
            if is_whole := len(data) == count * self._pool.block_bytes:
                blocks[:, pull.target_block_ids] = data.reshape(len(blocks), count, -1)
            pull.on_done(is_whole)

    def _gather(self, block_ids: list[int]) -> memoryview:
        """A copy, since the blocks may be reused while it is being sent. Empty if the request makes no sense."""
        blocks = self._pool.blocks
        is_small = (len(block_ids) - 1) * self._pool.block_bytes < self.max_pull_bytes
        if not (is_small and all(0 <= block_id < blocks.shape[1] for block_id in block_ids)):
            return memoryview(b"")
        return blocks.take(block_ids, axis=1).reshape(-1).data
