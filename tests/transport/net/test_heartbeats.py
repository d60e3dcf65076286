"""A socket with heartbeats goes on reading while its owner does not, or libzmq would abort the process."""

import subprocess
import sys

import pytest

# The writer sends far more than libzmq's default limit, and the reader then waits for several heartbeat timeouts.
BLOCKED_READER = """
import sys, zmq
from ekiden_transport.net import sockets
from ekiden_transport.net.keys import Key

COUNT = 5000
sockets._PING_MS, sockets._PING_TIMEOUT_MS = 50, 700
key = Key.generate()
with sockets.listen("tcp://127.0.0.1:0", key) as (router, address), router.context.socket(zmq.DEALER) as dealer:
    dealer.sndhwm = dealer.linger = 0
    sockets.authenticate(dealer, key)
    lost = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    dealer.connect(address)
    dealer.send(b"hello")
    identity, _ = router.recv_multipart()
    writer, reader, head = (router, dealer, [identity]) if sys.argv[1] == "client" else (dealer, router, [])
    for number in range(COUNT):
        writer.send_multipart([*head, b"%d" % number])
    was_lost = lost.poll(1500)
    lost.close()
    reader.rcvtimeo = 10_000
    assert [int(reader.recv_multipart()[-1]) for _ in range(COUNT)] == list(range(COUNT))
    assert not was_lost
"""


@pytest.mark.parametrize("reader", ["client", "engine"])
def test_a_reader_that_blocks_keeps_its_connection_and_gets_every_message(reader):
    result = subprocess.run([sys.executable, "-c", BLOCKED_READER, reader], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
