"""KV blocks in host memory, which the user's other processes on this host can map."""

import mmap
import os
import secrets
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


class HostPool:
    """`blocks` is [planes, blocks, bytes], where a plane is one KV head of one layer.

    The memory is an unnamed file. It is resident once touched, and goes with the last process that has it open, so
    nothing is left behind after a kill, and the size of /dev/shm does not matter.
    """

    def __init__(self, num_planes: int, num_blocks: int, plane_block_bytes: int) -> None:
        self.block_bytes = num_planes * plane_block_bytes
        self.handle: str | None = None
        descriptor = -1
        if hasattr(os, "memfd_create"):
            name = f"ekiden-kv-{secrets.token_hex(16)}"
            descriptor = os.memfd_create(name)
            weakref.finalize(self, os.close, descriptor)
            os.ftruncate(descriptor, num_blocks * self.block_bytes)
            self.handle = f"{name}@/proc/{os.getpid()}/fd/{descriptor}"
        memory = mmap.mmap(descriptor, num_blocks * self.block_bytes)
        self.blocks = np.frombuffer(memory, np.uint8).reshape(num_planes, num_blocks, plane_block_bytes)

    def make_resident(self, block_ids: list[int]) -> None:
        """The first touch of a page costs several times what filling it does."""
        self.blocks[:, block_ids, :: mmap.PAGESIZE].any()

    def map_alike(self, handle: str) -> NDArray[np.uint8] | None:
        """Map, read-only, another pool with blocks of the same shape. None if it is not alive on this host."""
        name, _, path = handle.partition("@")
        if not is_alive(handle):
            return None
        try:
            with Path(path).open("rb") as file:
                if not is_alive(f"{name}@/proc/self/fd/{file.fileno()}"):  # The process id may have been reused.
                    return None
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError:
            return None
        num_planes, _, plane_block_bytes = self.blocks.shape
        return np.frombuffer(memory, np.uint8).reshape(num_planes, -1, plane_block_bytes)


def is_alive(handle: str) -> bool:
    name, _, path = handle.partition("@")
    try:
        return Path(path).readlink().name.startswith(f"memfd:{name} ")
    except OSError:
        return False
