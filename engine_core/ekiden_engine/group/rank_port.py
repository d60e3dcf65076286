"""One rank's own connections to ranks on other hosts. They are TCP links, under the cluster key."""

from typing import Any, NamedTuple

from ekiden_engine.group.kv_thread import start_kv_thread
from ekiden_engine.group.messages import OpenPort, StartFetch
from ekiden_transport.kv.link import Pull
from ekiden_transport.kv.peers import PeerSockets
from ekiden_transport.kv.pool import KvPool
from ekiden_transport.kv.tcp import TcpLink
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.net.keys import Keyring
from ekiden_transport.protocol.peer_messages import Blocks, Fetch

_BUSY_POLL_MS = 1


class _Fetching(NamedTuple):
    """A fetch that has been started."""

    pull: Pull
    outcome: list[bool]  # Empty until it has ended.


class RankPort:
    """Fetches this rank's share of blocks, and serves its own to others.

    Serving only reads the pool, and has a thread and sockets to itself. Fetched blocks are written only while rank 0
    asks about them, so none can land after it has ended their fetch.
    """

    def __init__(self, pool: KvPool, command: OpenPort) -> None:
        keys: Keyring = {"cluster": command.cluster_key}
        self.address = ""
        self._sockets = PeerSockets(keys, {})
        self._link = TcpLink(pool, self._sockets.send)
        self._fetches: dict[int, _Fetching] = {}
        if command.address is not None:
            listening = PeerSockets(keys, {"cluster": command.address})
            self.address = listening.addresses["cluster"]
            start_kv_thread(lambda: _serve(pool, listening))

    def start(self, command: StartFetch) -> None:
        outcome: list[bool] = []
        peer = Peer("cluster", command.address)
        pull = Pull(peer, command.address, command.source_block_ids, command.target_block_ids, outcome.append)
        self._fetches[command.fetch_id] = _Fetching(pull, outcome)
        self._link.start(pull)

    def outcomes(self, fetch_ids: list[int]) -> list[bool | None]:
        """For each fetch, whether all of its blocks have arrived, or None if it is too early to say."""
        self.poll()
        return [next(iter(self._fetches[each].outcome), None) for each in fetch_ids]

    def end(self, fetch_id: int) -> None:
        self._link.cancel(self._fetches.pop(fetch_id).pull)

    def poll(self) -> None:
        """Write the blocks that have come, and let go of the connections that have broken."""
        for peer, message in self._sockets.receive(dict(self._sockets.poller.poll(0))):
            if isinstance(message, Blocks):
                self._link.handle(peer, message)
            elif message is None:
                for each in self._fetches.values():
                    if each.pull.peer == peer:
                        each.outcome.append(False)
        self._link.poll()


def _serve(pool: KvPool, sockets: PeerSockets) -> None:
    """Answer fetches for as long as the process lives."""
    link = TcpLink(pool, sockets.send)
    while True:
        readable: dict[Any, int] = dict(sockets.poller.poll(_BUSY_POLL_MS if link.is_busy else None))
        for peer, message in sockets.receive(readable):
            if isinstance(message, Fetch):
                link.handle(peer, message)
        link.poll()
