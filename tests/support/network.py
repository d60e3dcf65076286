"""An in-memory network between engines, with a clock, that can delay, lose, repeat and reorder messages."""

import random

from ekiden_transport.kv.tickets import Peer
from ekiden_transport.net.keys import Key
from ekiden_transport.protocol import codec

KEYS = {"host": Key(b"test")}


class Network:
    def __init__(self, seed=0, loss=0.0, repeats=0.0, max_delay_s=0.0):
        self.now_s = 0.0
        self.engines = {}
        self.in_flight = []
        self.faults = loss, repeats, max_delay_s
        self._rng = random.Random(seed)

    def peers(self, name):
        return _Peers(self, name)

    def send(self, sender, receiver, message):
        rng, (loss, repeats, max_delay_s) = self._rng, self.faults
        frames = [memoryview(bytes(frame)) for frame in codec.encode_for_peer(message)]
        for _ in range((rng.random() >= loss) + (rng.random() < repeats)):
            self.in_flight.append((self.now_s + rng.random() ** 6 * max_delay_s, sender, receiver, frames))

    def deliver(self, name):
        """Hand an engine the messages that are due."""
        due = [each for each in self.in_flight if each[2] == name and each[0] <= self.now_s]
        self.in_flight = [each for each in self.in_flight if each[2] != name or each[0] > self.now_s]
        for _, sender, _, frames in due:
            self.engines[name].handoffs.handle(Peer("host", sender), codec.decode_from_peer(frames))
        self.engines[name].handoffs.tick()


class _Peers:
    keys = KEYS

    def __init__(self, network, name):
        self.addresses = {"host": name}
        self._network = network

    def send(self, peer, message):
        self._network.send(self.addresses["host"], peer.address, message)
