"""Stands in for CuPy's runtime and NCCL, across real processes: IPC over unnamed files, NCCL over sockets.

Each call to CuPy first goes to the real function, which checks its arguments and only then fails for want of a driver.
The traps of the real thing are enforced. `fake_driver.c` checks the arguments of the calls that bypass CuPy.
"""

import contextlib
import ctypes
import mmap
import os
import socket
import struct
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from cupy.cuda import nccl, runtime

from ekiden_transport.kv import cuda_ipc as ipc_link
from ekiden_transport.kv import nccl as nccl_link
from ekiden_transport.support import cuda_driver
from tests.support import interpreter

streams = {}
allocations = {}
mappings = {}
_HANDLE = struct.Struct("qq48x")
may_map = threading.Event()  # Mapping a large pool is slow, and clearing this makes it so.
may_map.set()


def _checked(real, error=runtime.CUDARuntimeError):
    def decorate(fake):
        def call(*args):
            with pytest.raises(error):
                real(*args)
            return fake(*args)

        return call

    return decorate


def _map(descriptor):
    memory = mmap.mmap(descriptor, 0)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    interpreter.allow(address, len(memory), memory)
    return address, memory


def malloc(size):
    assert size % (2 << 20) == 0
    os.ftruncate(descriptor := os.memfd_create("fake-gpu"), size)
    address, memory = _map(descriptor)
    allocations[address] = descriptor, memory
    return address


def free(address):
    os.close(allocations.pop(address)[0])


def get_handle(address):
    return _HANDLE.pack(os.getpid(), allocations[address][0])  # Only a whole allocation has one.


def open_handle(handle):
    assert threading.current_thread() is not threading.main_thread(), "mapping a pool would block the engine"
    may_map.wait()
    pid, descriptor = _HANDLE.unpack(handle)
    if pid == os.getpid():
        raise cuda_driver.DriverError("a process cannot open its own handle")
    try:
        with Path(f"/proc/{pid}/fd/{descriptor}").open("r+b") as file:
            address, mappings[address] = _map(file.fileno())
    except OSError:
        raise cuda_driver.DriverError("the exporter has gone") from None
    return address


class Communicator:
    """Creating one blocks until the peer does, or for ever. A transfer occupies its stream until it is matched."""

    def __init__(self, num_ranks, unique_id, rank):
        with pytest.raises(nccl.NcclError):
            nccl.NcclCommunicator(num_ranks, unique_id, rank)
        self._real, self._rank, self._is_aborted = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator), rank, False
        path = f"{tempfile.gettempdir()}/fake-nccl-{unique_id[:8].hex()}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as own:
            if rank == 0:
                own.bind(path)
                own.listen()
                self._socket = own.accept()[0]
                Path(path).unlink()
            else:
                while own.connect_ex(path):
                    time.sleep(0.01)
                self._socket = own.dup()
        self._socket.setblocking(False)

    def send(self, address, *rest):
        self._queue(self._real.send, address, *rest, lambda count: self._socket.send(ctypes.string_at(address, count)))

    def recv(self, address, *rest):
        def receive(count):
            data = self._socket.recv(count + 1)
            assert len(data) in (0, count), "the two ends disagree on the count"
            return bool(data) and ctypes.memmove(address, data, count)  # A dead peer goes unnoticed.

        self._queue(self._real.recv, address, *rest, receive)

    def check_async_error(self):
        pass

    def abort(self):
        self._is_aborted = True
        self._socket.close()

    def _queue(self, real, address, count, datatype, peer, stream, move):
        with pytest.raises(nccl.NcclError):
            real(address, count, datatype, peer, stream)
        assert (datatype, peer) == (nccl.NCCL_UINT8, 1 - self._rank)

        def work():
            with contextlib.suppress(OSError):
                return self._is_aborted or bool(move(count))
            return False

        streams[stream].queue.append(work)


def install():
    functions = {
        "setDevice": lambda index: None,
        "malloc": malloc,
        "free": free,
        "ipcGetMemHandle": get_handle,
    }
    ipc_link.runtime = nccl_link.runtime = SimpleNamespace(
        CUDARuntimeError=runtime.CUDARuntimeError,
        **{name: _checked(getattr(runtime, name))(fake) for name, fake in functions.items()},
    )
    ipc_link.cuda_driver = SimpleNamespace(
        DriverError=cuda_driver.DriverError, open_ipc_handle=open_handle, close_ipc_handle=mappings.pop
    )
    nccl_link.nccl = SimpleNamespace(
        available=nccl.available,
        NCCL_UINT8=nccl.NCCL_UINT8,
        get_unique_id=lambda: os.urandom(8) + nccl.get_unique_id()[8:],
        NcclCommunicator=Communicator,
    )
