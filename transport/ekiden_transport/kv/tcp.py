"""The link that always reaches: blocks travel as messages, on the connection that carries the handoff itself.

A GPU's blocks are staged through pinned host memory.
"""

import itertools
import secrets
from collections.abc import Callable

from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.pool import KvPool
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.protocol.peer_messages import Blocks, Fetch, LinkMessage


class TcpLink(KvLink):
    """Pulls blocks with a `Fetch` message, and answers other engines' fetches with `Blocks`."""

    name = "tcp"

    def __init__(self, pool: KvPool, send: Callable[[Peer, LinkMessage], None]) -> None:
        super().__init__()
        self._pool = pool
        self._send = send
        self._source = secrets.token_hex(8)  # It only tells senders apart.
        self._ids = itertools.count()
        self._pulls: dict[int, Pull] = {}

    @property
    def source(self) -> str:
        return self._source

    def reaches(self, source: str) -> bool:
        return True

    def start(self, pull: Pull) -> None:
        pull_id = next(self._ids)
        self._pulls[pull_id] = pull
        self._send(pull.peer, Fetch(pull_id, pull.source_block_ids))

    def cancel(self, pull: Pull) -> None:
        super().cancel(pull)
        self._pulls = {pull_id: other for pull_id, other in self._pulls.items() if other is not pull}

    def handle(self, peer: Peer, message: LinkMessage) -> None:
        if isinstance(message, Fetch):
            self._serve(peer, message)
        elif isinstance(message, Blocks):
            self._receive(peer, message)

    def _receive(self, peer: Peer, blocks: Blocks) -> None:
        pull = self._pulls.get(blocks.pull_id)
        if pull is None or pull.peer != peer:
            return
        del self._pulls[blocks.pull_id]
        if len(blocks.data) == len(pull.target_block_ids) * self._pool.block_bytes:
            self._after(self._pool.write(pull.target_block_ids, blocks.data), lambda: pull.on_done(True), pull)
        else:
            pull.on_done(False)

    def _serve(self, peer: Peer, fetch: Fetch) -> None:
        """Answer a fetch with a copy of its blocks, which may be reused meanwhile. A bad fetch gets no data."""
        if self._can_serve(fetch.block_ids, self._pool):
            data, copy = self._pool.read(fetch.block_ids)
            self._after(copy, lambda: self._send(peer, Blocks(fetch.pull_id, data)))
        else:
            self._send(peer, Blocks(fetch.pull_id, b""))
