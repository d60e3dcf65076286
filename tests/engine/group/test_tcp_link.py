"""The link from rank to rank between hosts, over loopback. The ranks are in this process."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from ekiden_engine.group import rank_port, tcp_link
from ekiden_engine.group.group_kv import GroupPool
from ekiden_engine.group.messages import OpenPort, PollFetches
from ekiden_engine.group.rank_kv import RankKv
from ekiden_engine.group.tcp_link import RankToRankTcpLink
from ekiden_transport.kv.link import Pull
from ekiden_transport.kv.peers import PeerSockets
from ekiden_transport.kv.pool import HostPool
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.net.keys import Key
from tests.support.processes import wait_until


@pytest.fixture(autouse=True)
def _close_fetching_sockets(monkeypatch):
    """A port lasts as long as its process. Left to the garbage collector, its context can wait for ever to end."""

    def open_sockets(keys, addresses):
        sockets = PeerSockets(keys, addresses)
        return sockets if addresses else stack.enter_context(sockets)  # A listener stays with its thread.

    monkeypatch.setattr(rank_port, "PeerSockets", open_sockets)
    with contextlib.ExitStack() as stack:
        yield


def open_group(key="a", address="tcp://127.0.0.1:0", timeout_s=30):
    """A link, and the random blocks of its two ranks."""
    pools = [HostPool(2, 4, 64) for _ in range(2)]
    for pool in pools:
        pool.blocks[:] = np.random.default_rng().integers(256, size=pool.blocks.shape)
    follower = RankKv(pools[1])
    group = SimpleNamespace(
        size=2,
        allocate=lambda num_blocks: [follower.source],
        move_kv=lambda commands, own: [own(commands[0]), follower.carry_out(commands[1])],
    )
    link = RankToRankTcpLink(GroupPool(group, pools[0], 2, 2), OpenPort(Key(key.encode() * 32), address), timeout_s)
    return link, [pool.blocks for pool in pools]


def start(link, source, source_ids, target_ids):
    outcome = []
    link.start(pull := Pull(Peer("cluster"), source, source_ids, target_ids, outcome.append))
    return pull, outcome


def pull(link, *arguments):
    _, outcome = start(link, *arguments)
    wait_until(lambda: link.poll() or outcome)
    return outcome[0]


def test_each_rank_gets_its_share_and_a_cancelled_pull_writes_nothing():
    (sender, sent), (receiver, held) = open_group(), open_group(address=None)
    expected = np.stack(held)
    expected[:, :, [0, 2]] = np.stack(sent)[:, :, [3, 1]]
    cancelled, outcome = start(receiver, sender.source, [0], [3])
    receiver.cancel(cancelled)
    assert pull(receiver, sender.source, [3, 1], [0, 2])
    assert np.array_equal(held, expected)
    assert (outcome, receiver.is_busy, receiver.source) == ([], False, None)


@pytest.mark.parametrize("fault", ["another key", "a silent port", "a closed port", "no such block"])
def test_a_sender_that_fails_is_left_to_the_next_link(fault):
    sender, _ = open_group("b" if fault == "another key" else "a")
    receiver, _ = open_group(timeout_s=600 if fault == "a closed port" else 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        source = sender.source
        if "port" in fault:
            source = f"{source.split()[0]}\ntcp://127.0.0.1:{silent.getsockname()[1]}"
        if fault == "a closed port":  # As a dead rank's is. That is noticed without waiting for the timeout.
            silent.shutdown(socket.SHUT_RD)
        assert receiver.reaches(source)
        assert not pull(receiver, source, [4 if fault == "no such block" else 0], [0])
    assert not receiver.reaches(source)


def test_a_rank_serves_from_its_own_gpu(monkeypatch):
    devices = {}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: devices.update({threading.get_ident(): index}))
    (sender, _), (receiver, _) = open_group(), open_group(address=None)
    assert pull(receiver, sender.source, [0], [0])
    assert list(devices.values()) == [3, 3]


def test_one_poll_asks_each_rank_once_however_many_pulls_are_running():
    (sender, _), (receiver, _) = open_group(), open_group(address=None)
    outcomes = [start(receiver, sender.source, [block], [block])[1] for block in range(4)]
    with mock.patch.object(RankKv, "carry_out", autospec=True, side_effect=RankKv.carry_out) as carry_out:
        receiver.poll()
    assert sum(isinstance(call.args[1], PollFetches) for call in carry_out.call_args_list) == 2
    wait_until(lambda: receiver.poll() or outcomes == [[True]] * 4)


@pytest.mark.parametrize("has_delivered", [False, True])
def test_only_a_sender_that_has_delivered_is_tried_again(has_delivered, monkeypatch):
    (sender, _), (receiver, _) = open_group(), open_group(address=None)
    if has_delivered:
        assert pull(receiver, sender.source, [0], [0])
    assert not pull(receiver, sender.source, [4], [0])
    assert not receiver.reaches(sender.source)
    monkeypatch.setattr(tcp_link, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 61))
    assert receiver.reaches(sender.source) == has_delivered
