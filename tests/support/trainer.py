"""A trainer's end of a Gloo group, with the two functions that TRL takes from vLLM, which need CUDA there."""

import datetime

import torch
from torch import distributed


class GlooEndpoint:
    """Rank 0 of what `init_process_group("gloo", init_method="tcp://...")` makes, but with no global state."""

    def __init__(self, host, port, world_size=2):
        timeout = datetime.timedelta(seconds=120)
        self.group = self  # TRL drops `group.store` to close it.
        self.store = distributed.TCPStore(host, port, world_size, is_master=True, timeout=timeout)
        options = distributed.ProcessGroupGloo._Options()
        options._devices, options._timeout = [distributed.ProcessGroupGloo.create_device(hostname=host)], timeout
        store = self.store
        for prefix in ("default_pg", "0/", "cpu/"):
            store = distributed.PrefixStore(prefix, store)
        self._gloo = distributed.ProcessGroupGloo(store, 0, world_size, options)

    def broadcast(self, tensor, src=0):
        self._gloo.broadcast(tensor.contiguous(), src).wait()


def open_trainer_endpoint(init_info):
    return GlooEndpoint(init_info["master_address"], init_info["master_port"], init_info["world_size"])


def packed_buffers(tensors, buffer_size_bytes):
    """Fill one buffer after another. Each tensor starts at a multiple of 16, and may run on into the next buffers."""
    capacity, buffer = buffer_size_bytes // 16 * 16, bytearray()
    for tensor in tensors:
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        while data:
            buffer += bytes(-len(buffer) % 16)
            room = capacity - len(buffer)
            buffer, data = buffer + data[:room], data[room:]
            if len(buffer) > capacity - 16:
                yield torch.frombuffer(buffer, dtype=torch.uint8)
                buffer = bytearray()
    if buffer:
        yield torch.frombuffer(buffer, dtype=torch.uint8)


def packed_broadcast_producer(iterator, group, src, post_iter_func, buffer_size_bytes=1 << 30):
    for buffer in packed_buffers(map(post_iter_func, iterator), buffer_size_bytes):
        group.broadcast(buffer, src)
