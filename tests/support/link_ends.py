"""In a module of its own, so that the sender's process can import it."""

from ekiden_transport.kv.pool import HostPool
from ekiden_transport.kv.shm import ShmLink
from ekiden_transport.kv.tcp import TcpLink

NUM_BLOCKS = 6
SHAPE = 3, NUM_BLOCKS, 64


def host_end(name, is_sender, send):
    pool = HostPool(*SHAPE)
    return pool, ShmLink(pool) if name == "shm" else TcpLink(pool, send)
