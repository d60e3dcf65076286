"""The contract of a KV link, over real sockets."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_transport import codec
from ekiden_transport.keys import Key
from ekiden_transport.kv.link import Pull
from ekiden_transport.kv.messages import Close
from ekiden_transport.kv.pool import HostPool
from ekiden_transport.kv.shm import ShmLink
from ekiden_transport.kv.tcp import TcpLink
from ekiden_transport.peers import PeerSockets
from ekiden_transport.tickets import Peer
from tests.support.processes import wait_until

KEYS = {"cluster": Key(b"ours")}
LINKS = {"shm": lambda pool, peers: ShmLink(pool), "tcp": lambda pool, peers: TcpLink(pool, peers.send)}


def open_sockets(keys=KEYS):
    return PeerSockets(keys, {"cluster": "tcp://127.0.0.1:0"})


def received(peers):
    return list(peers.receive(dict(peers.poller.poll(0))))


class End:
    def __init__(self, make_link, peers, num_blocks):
        self.pool, self.peers = HostPool(3, num_blocks, 64), peers
        self.pool.blocks[:] = np.random.default_rng(num_blocks).integers(256, size=self.pool.blocks.shape)
        self.link = make_link(self.pool, peers)


class Ends:
    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver

    def start(self, sources, targets):
        results, source = [], self.sender.link.source
        assert self.receiver.link.reaches(source)
        pull = Pull(Peer("cluster", self.sender.peers.addresses["cluster"]), source, sources, targets, results.append)
        self.receiver.link.start(pull)
        return pull, results

    def pull(self, sources, targets):
        _, results = self.start(sources, targets)

        def pump():
            for end in (self.sender, self.receiver):
                for peer, message in received(end.peers):
                    end.link.handle(peer, message)
            return results

        return wait_until(pump)


@pytest.fixture(scope="module", params=LINKS)
def ends(request):
    with open_sockets() as first, open_sockets() as second:
        yield Ends(End(LINKS[request.param], first, 12), End(LINKS[request.param], second, 9))


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 8)), min_size=1, unique_by=lambda pair: pair[1]).map(sorted)
)
def test_a_pull_copies_its_blocks_and_touches_no_others(ends, pairs):
    sources, targets = map(list, zip(*pairs, strict=True))
    theirs, expected = ends.sender.pool.blocks.copy(), ends.receiver.pool.blocks.copy()
    expected[:, targets] = theirs[:, sources]
    assert ends.pull(sources, targets) == [True]
    assert np.array_equal(ends.receiver.pool.blocks, expected)
    assert np.array_equal(ends.sender.pool.blocks, theirs)


@pytest.mark.parametrize("bad", [-1, 12])
def test_a_pull_outside_the_pool_fails_and_writes_nothing(ends, bad):
    before = ends.receiver.pool.blocks.copy()
    assert ends.pull([0, bad], [0, 1]) == [False]
    assert np.array_equal(ends.receiver.pool.blocks, before)


def test_late_data_never_lands_after_a_cancel(ends):
    pull, results = ends.start([3], [0])
    ends.receiver.link.cancel(pull)
    ends.receiver.pool.blocks[:, 0], results_so_far = 7, results.copy()
    ends.pull([4], [1])
    assert (ends.receiver.pool.blocks[:, 0] == 7).all()
    assert results == results_so_far


def test_shared_memory_crosses_processes_and_is_let_go_with_its_owner():
    program = """
from ekiden_transport.kv.pool import HostPool
pool = HostPool(1, 2, 8)
pool.blocks[:, 1] = 5
print(pool.handle, flush=True)
input()
"""
    link = ShmLink(pool := HostPool(1, 1, 8))
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        source = owner.stdout.readline().strip()
        assert not link.reaches(source.replace("ekiden-kv-", "ekiden-kv-0"))
        link.start(Pull(Peer("host"), source, [1], [0], lambda has_arrived: None))
        owner.kill()
    assert (pool.blocks == 5).all()
    link.tidy()
    assert not link.reaches(source)


def test_tcp_admits_only_holders_of_the_key():
    with open_sockets() as server, open_sockets() as friend, contextlib.ExitStack() as stack:
        peer, (public, _) = Peer("cluster", server.addresses["cluster"]), KEYS["cluster"].curve_pair()
        stranger = stack.enter_context(open_sockets({"cluster": Key(b"theirs")}))
        stranger.send(peer, Close("stranger", ""))
        assert wait_until(lambda: received(stranger)) == [(peer, None)]

        # Knowing the public half is not enough.
        socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        socket.linger, socket.curve_serverkey = 0, public
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        monitor = stack.enter_context(socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH))
        socket.connect(peer.address)
        socket.send_multipart(codec.encode_for_peer(Close("half", "")))
        assert monitor.poll(30000)
        socket.disable_monitor()

        friend.send(peer, Close("friend", ""))
        assert [message for _, message in wait_until(lambda: received(server))] == [Close("friend", "")]
