"""An engine's sockets to other engines. Whoever holds a ticket calls the engine that issued it."""

import contextlib
import secrets
from collections.abc import Iterator
from typing import Any, Protocol

import zmq

from ekiden_transport.kv.tickets import Peer
from ekiden_transport.net.keys import Keyring, Scope
from ekiden_transport.net.sockets import MAX_MESSAGE_BYTES, authenticate, listen
from ekiden_transport.protocol import codec
from ekiden_transport.protocol.peer_messages import PeerMessage

_MESSAGES_PER_READ = 1024
_LOST = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED

Socket = zmq.Socket[bytes]


class Peers(Protocol):
    """What a handoff needs of the network: this engine's keys and addresses, and a way to send to other engines."""

    keys: Keyring
    addresses: dict[Scope, str]

    def send(self, peer: Peer, message: PeerMessage) -> None:
        """Send a message to another engine. This never waits and never fails, but the message may be lost."""


class PeerSockets(contextlib.AbstractContextManager["PeerSockets"]):
    """`Peers` over ZeroMQ: a ROUTER socket for each scope, and a DEALER for each engine that this one calls."""

    def __init__(self, keys: Keyring, addresses: dict[Scope, str | None]) -> None:
        """Listen on an address for each scope; None is a new private socket. Everything over TCP uses CURVE."""
        self.keys = keys
        self.addresses: dict[Scope, str] = {}
        self.poller = zmq.Poller()
        self.num_malformed = 0
        self._routers: dict[Scope, Socket] = {}
        self._dealers: dict[Peer, tuple[Socket, Socket]] = {}  # Each with its monitor.
        self._lost: list[Peer] = []
        with contextlib.ExitStack() as stack:
            self._context = stack.enter_context(zmq.Context())
            for scope, address in addresses.items():
                key = keys[scope] if address else None
                router, self.addresses[scope] = stack.enter_context(listen(address, key))
                self._routers[scope] = router
                self.poller.register(router, zmq.POLLIN)
            self._stack = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        for peer in list(self._dealers):
            self._disconnect(peer)
        self._stack.close()

    def send(self, peer: Peer, message: PeerMessage) -> None:
        frames = codec.encode_for_peer(message)
        try:
            if peer.identity:
                self._routers[peer.scope].send_multipart([peer.identity, *frames], zmq.NOBLOCK, copy=False)
            else:
                self._dealer(peer).send_multipart(frames, zmq.NOBLOCK, copy=False)
        except zmq.ZMQError:
            self._lost.append(peer)

    def receive(self, readable: dict[Any, int]) -> Iterator[tuple[Peer, PeerMessage | None]]:
        """Yield the messages on the sockets that `poller` has found readable, and None for each peer that is lost."""
        for scope, router in self._routers.items():
            if router in readable:
                yield from self._read(router, Peer(scope))
        for peer, (dealer, monitor) in list(self._dealers.items()):
            if dealer in readable or monitor in readable:
                yield from self._read(dealer, peer)
            if monitor in readable:
                self._disconnect(peer)
                self._lost.append(peer)
        while self._lost:
            yield self._lost.pop(), None

    def _read(self, socket: Socket, peer: Peer) -> Iterator[tuple[Peer, PeerMessage]]:
        for _ in range(_MESSAGES_PER_READ):
            try:
                frames = [frame.buffer for frame in socket.recv_multipart(zmq.NOBLOCK, copy=False)]
                sender = peer if peer.address else peer._replace(identity=bytes(frames.pop(0)))
                message = codec.decode_from_peer(frames)
            except zmq.Again:
                return
            except codec.MalformedMessageError:
                self.num_malformed += 1
            else:
                yield sender, message

    def _dealer(self, peer: Peer) -> Socket:
        """The socket to a peer that this engine calls, which is connected on first use."""
        if peer not in self._dealers:
            dealer = self._context.socket(zmq.DEALER)
            dealer.sndhwm = 0
            dealer.linger = 0
            dealer.maxmsgsize = MAX_MESSAGE_BYTES
            dealer.ipv6 = "[" in peer.address
            if peer.address.startswith("tcp://"):
                authenticate(dealer, self.keys[peer.scope])
            self._dealers[peer] = dealer, dealer.get_monitor_socket(_LOST, f"inproc://monitor-{secrets.token_hex(8)}")
            for socket in self._dealers[peer]:
                self.poller.register(socket, zmq.POLLIN)
            dealer.connect(peer.address)
        return self._dealers[peer][0]

    def _disconnect(self, peer: Peer) -> None:
        dealer, monitor = self._dealers.pop(peer)
        dealer.disable_monitor()
        for socket in (dealer, monitor):
            self.poller.unregister(socket)
            socket.close(linger=0)
