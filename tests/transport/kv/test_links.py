"""The contract of a KV link, between two processes. The GPU links use a real GPU if there is one."""

import contextlib
import ipaddress
import os
import subprocess
import sys
import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_transport.kv.link import Pull
from ekiden_transport.kv.peers import PeerSockets
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.net.keys import Key
from ekiden_transport.protocol import codec
from ekiden_transport.protocol.peer_messages import Close, NcclFetch
from gpu_checks.links import check_kill_in_mid_pull, check_pull, gpu_end, linked, pattern, read_block, write_block
from tests.support.gpu import only_without_gpu, open_gpu
from tests.support.link_ends import NUM_BLOCKS, SHAPE, host_end
from tests.support.processes import wait_until

KEYS = {"cluster": Key(b"ours")}
ENDS = {
    "shm": partial(host_end, "shm"),
    "tcp": partial(host_end, "tcp"),
    **{f"{name} on a GPU": partial(gpu_end, open_gpu, name, SHAPE, 30) for name in ("cuda-ipc", "nccl", "tcp")},
}


def open_sockets(keys=KEYS):
    return PeerSockets(keys, {"cluster": "tcp://127.0.0.1:0"})


def received(peers):
    return list(peers.receive(dict(peers.poller.poll(0))))


def contents(receiver):
    return np.stack([read_block(receiver.pool, block_id) for block_id in range(NUM_BLOCKS)])


@pytest.fixture(scope="module", autouse=True)
def _keep_the_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module", params=ENDS)
def receiver(request):
    with linked(ENDS[request.param], NUM_BLOCKS) as end:
        yield end


block_ids = st.integers(0, NUM_BLOCKS - 1)


@settings(max_examples=15)
@given(st.lists(st.tuples(block_ids, block_ids), min_size=1, unique_by=lambda pair: pair[1]).map(sorted))
def test_a_pull_copies_its_blocks_and_touches_no_others(receiver, pairs):
    check_pull(receiver, *map(list, zip(*pairs, strict=True)), NUM_BLOCKS)


@pytest.mark.parametrize("bad", [-1, NUM_BLOCKS])
def test_a_pull_outside_the_pool_fails_and_writes_nothing(receiver, bad):
    before = contents(receiver)
    assert not receiver.pull([0, bad], [0, 1])
    assert np.array_equal(contents(receiver), before)


def test_pulls_may_overlap(receiver):
    results = [receiver.start([5 - target], [target])[1] for target in range(4)]
    wait_until(lambda: receiver.pump() or all(results))
    assert results == [[True]] * 4
    assert np.array_equal(contents(receiver)[:4], [pattern(receiver.pool, 5 - target) for target in range(4)])


@pytest.mark.parametrize("stage", ["at once", "in its last copy"])
def test_late_data_never_lands_after_a_cancel(receiver, stage):
    pull, results = receiver.start([3], [0])
    while stage != "at once" and not (results or receiver.link._copies):
        receiver.pump()
    receiver.link.cancel(pull)
    results_so_far = results.copy()
    write_block(receiver.pool, 0, np.full(receiver.pool.block_bytes, 7, np.uint8))
    check_pull(receiver, [4], [1], 2)
    assert (read_block(receiver.pool, 0) == 7).all()
    assert results == results_so_far


@pytest.mark.parametrize("name", ["shm", "cuda-ipc on a GPU"])
def test_a_dead_senders_memory_is_let_go(name):
    with linked(ENDS[name], 1) as receiver:
        check_pull(receiver, [0], [0], 1)
    receiver.link.tidy()
    assert not receiver.link.reaches(receiver.source)
    assert not receiver.link._mapped
    assert not receiver.pull([0], [0])


@pytest.mark.parametrize("is_connected", [False, True])
def test_nccl_gives_up_on_a_dead_sender_and_steps_aside(is_connected):
    with linked(ENDS["nccl on a GPU"], 1) as receiver:
        if is_connected:
            check_pull(receiver, [0], [0], 1)
        receiver.sender.kill()
        receiver.sender.join()
        for each in (receiver.link, *(inbound.channel for inbound in receiver.link._inbound.values())):
            each._timeout_s = 0.2
        before, (_, queued) = contents(receiver), receiver.start([1], [1])
        assert (receiver.pull([0], [2]), queued) == (False, [False])
        assert np.array_equal(contents(receiver), before)
        assert not receiver.link.reaches(receiver.source)


@only_without_gpu
def test_ipc_maps_a_pool_without_holding_up_its_engine_and_unmaps_it_after_a_kill():
    from tests.support import fake_cupy

    with linked(ENDS["cuda-ipc on a GPU"], 2) as receiver:
        known = set(fake_cupy.mappings)
        fake_cupy.may_map.clear()
        (_, results), (cancelled, ignored) = receiver.start([1], [0]), receiver.start([0], [1])
        receiver.pump()
        receiver.link.cancel(cancelled)
        assert (results, receiver.link.is_busy) == ([], True)
        fake_cupy.may_map.set()
        assert (receiver.finish(results), ignored) == (True, [])
        assert np.array_equal(contents(receiver)[:2], [pattern(receiver.pool, 1), np.zeros(receiver.pool.block_bytes)])
        assert set(fake_cupy.mappings) - known
        assert "outlived" in check_kill_in_mid_pull(receiver, 2)
        wait_until(lambda: set(fake_cupy.mappings) <= known)


@only_without_gpu
def test_a_peer_that_never_connects_costs_nccl_one_thread_and_no_gpu_memory(monkeypatch):
    from ekiden_transport.kv import nccl

    monkeypatch.setattr(nccl, "_RETRY_AFTER_S", 0)
    pool, _ = ENDS["tcp on a GPU"](False, None)
    pool.open_lane, peer, results = mock.Mock(), Peer("host", "silent"), []
    link, before = nccl.NcclLink(pool, lambda *_: None, 0.01, crosses_hosts=False), set(threading.enumerate())
    source = link.source.replace(pool.device_uuid, "another")
    link.start(Pull(peer, source, [0], [0], results.append))
    wait_until(lambda: link.poll() or results)
    link.tidy()
    assert (results, link.reaches(source)) == ([False], False)
    for _ in range(3):
        link.handle(peer, NcclFetch(nccl.nccl.get_unique_id(), 0, [0]))
    assert len(set(threading.enumerate()) - before) == 2  # One as the receiver, and one as the sender.
    assert not pool.open_lane.called


LISTENERS = """
import psutil
from unittest import mock
from ekiden_transport.kv import nccl
nccl.NcclLink(mock.Mock(), None, 1, crosses_hosts=False)
nccl.nccl.get_unique_id()
print(*(each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"))
"""


def test_the_real_nccl_listens_only_on_loopback_unless_it_may_cross_hosts():
    env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    addresses = subprocess.check_output([sys.executable, "-c", LISTENERS], env=env, text=True).split()
    assert addresses
    assert all(ipaddress.ip_address(each).is_loopback for each in addresses)


@only_without_gpu
def test_nccl_needs_another_gpu_and_crosses_hosts_only_if_told_to():
    from ekiden_transport.kv.nccl import NcclLink

    pool, _ = ENDS["tcp on a GPU"](False, None)
    local, opted_in = (NcclLink(pool, None, 1, crosses_hosts) for crosses_hosts in (False, True))
    beside = local.source.replace(pool.device_uuid, "another")
    abroad = beside + "-elsewhere"
    assert [local.reaches(each) for each in (local.source, beside, abroad)] == [False, True, False]
    assert opted_in.reaches(abroad)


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
