"""Stands in for `torch.cuda`, on CPU tensors and Triton's interpreter.

Work on a side stream runs late, and within `FakeGpu.running_late`, so does the main stream's. As in torch, there are
only 32 side streams, which are handed out in turn. A graph runs nothing while it is captured, and then replays the very
same tensors and scalars. Fresh memory is filled with garbage.
"""

import contextlib
import ctypes
import inspect
import itertools
import os
import threading
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from ekiden_engine.backends.cuda.gpu import Gpu
from tests.support import fake_cupy, interpreter

_local = threading.local()
_lock = threading.RLock()
_handles = itertools.count(0x1000)
# torch keeps a freed buffer from other streams until its own has passed. This keeps it at least as long.
_recent_buffers = deque(maxlen=64)
_run_kernel = InterpretedFunction.run


def _run_or_queue(self, *args, **kwargs):
    if (queue := getattr(_local, "queue", None)) is None:
        with _lock:  # The interpreter patches globals as it runs.
            return _run_kernel(self, *args, **kwargs)
    return queue.append(lambda: _run_kernel(self, *args, **kwargs))


InterpretedFunction.run = _run_or_queue


class _Queueing(TorchDispatchMode):
    """`repeats_all` is for a stream that computes with torch too: each operation runs again when its turn comes."""

    def __init__(self, queue, is_capture, repeats_all):
        super().__init__()
        self._queue = queue
        self._is_capture = is_capture
        self._repeats_all = repeats_all

    @classmethod
    def _should_skip_dynamo(cls):
        """Otherwise torch imports its compiler, which takes seconds in each process, only to switch it off."""
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.name().removeprefix("aten::")
        assert not (self._is_capture and name in ("_local_scalar_dense", "lift_fresh")), "the host is used in a capture"
        if _local.queue is not self._queue:  # It is for a side stream, whose own mode has dealt with it.
            return op(*args, **kwargs)
        if name == "copy_":
            self._queue.append(lambda: op(*args, **kwargs))
            return args[0]
        result = op(*args, **kwargs)
        if self._repeats_all and not op.is_view and "empty" not in name and torch.is_tensor(result):
            self._queue.append(lambda: result.copy_(op(*args, **kwargs)))
        return result


@contextlib.contextmanager
def _queueing(queue, stream=None, is_main=False):
    before = getattr(_local, "queue", None), getattr(_local, "stream", None)
    _local.queue, _local.stream = queue, stream
    try:
        with _Queueing(queue, is_capture=stream is None, repeats_all=stream is None or is_main):
            yield
    finally:
        _local.queue, _local.stream = before


def _run_now(work):
    """Whatever this thread is in the middle of."""
    queue, _local.queue = getattr(_local, "queue", None), None
    with torch.utils._python_dispatch._disable_current_modes():
        outcome = work()
    _local.queue = queue
    return outcome


class Stream:
    def __init__(self):
        self.cuda_stream = next(_handles)
        self.error = None  # As after an illegal access, every wait then raises.
        self.queue = deque()  # Work that returns False is not finished, and blocks what follows it.
        fake_cupy.streams[self.cuda_stream] = self

    def advance(self):
        with _lock:
            while self.queue and _run_now(self.queue[0]) is not False:
                self.queue.popleft()

    def record_event(self):
        return Event(self)

    def synchronize(self):
        if self.error is not None:
            raise self.error
        Event(self).synchronize()


class Event:
    def __init__(self, stream):
        self._stream = stream
        self._is_done = self._was_asked = False
        stream.queue.append(lambda: setattr(self, "_is_done", True))

    def query(self):
        if self._was_asked:
            self._stream.advance()
        self._was_asked = True
        return self._is_done

    def synchronize(self):
        while not self.query():
            pass


class CUDAGraph:
    num_replays = 0

    def __init__(self):
        self.work = []

    def replay(self):
        CUDAGraph.num_replays += 1
        if (queue := getattr(_local, "queue", None)) is not None:
            queue.extend(self.work)
            return
        for each in self.work:
            each()


def queued(exchange):
    """One of torch.distributed's functions, which like NCCL's does nothing in a capture, and runs in each replay."""

    def call(*args, **kwargs):
        if (queue := getattr(_local, "queue", None)) is None:
            exchange(*args, **kwargs)
        else:
            queue.append(lambda: exchange(*args, **kwargs))

    return call


def _like_real(name, result):
    """The call must fit the real function's signature."""

    def call(*args, **kwargs):
        if name not in ("Stream", "CUDAGraph"):  # These take anything, and check it in C++.
            inspect.signature(getattr(torch.cuda, name)).bind(*args, **kwargs)
        return result(*args, **kwargs)

    assert hasattr(torch.cuda, name)
    return call


def fake_torch_cuda(free_bytes, total_bytes):
    main, side_streams = Stream(), itertools.cycle([Stream() for _ in range(32)])
    properties = SimpleNamespace(
        name="fake",
        uuid=f"fake-{os.getpid()}",
        major=9,
        minor=0,
        multi_processor_count=2,
        shared_memory_per_block_optin=227 << 10,
    )
    functions = {
        "is_available": lambda: True,
        "set_device": lambda index: None,
        "get_device_properties": lambda index: properties,
        "current_stream": lambda index: getattr(_local, "stream", None) or main,
        "Stream": lambda index, priority: next(side_streams),
        "stream": lambda stream: _queueing(stream.queue, stream),
        "CUDAGraph": CUDAGraph,
        "graph": lambda graph, pool, capture_error_mode: _queueing(graph.work),
        "graph_pool_handle": object,
        "empty_cache": lambda: None,
        "mem_get_info": lambda index: (free_bytes, total_bytes),
        "memory_reserved": lambda index: 1 << 30,
    }
    return SimpleNamespace(**{name: _like_real(name, result) for name, result in functions.items()})


class FakeGpu(Gpu):
    def __init__(self, index=0, free_bytes=8 << 30, total_bytes=16 << 30, rehearses=False):
        self._rehearses = rehearses
        fake_cupy.install()
        super().__init__(index, fake_torch_cuda(free_bytes, total_bytes), torch.device("cpu"))

    def running_late(self):
        """Nothing that this thread gives the main stream runs until the host has asked twice about an event."""
        main = self.cuda.current_stream(self.index)
        return _queueing(main.queue, main, is_main=True)

    def spare_bytes(self, share, rehearse):
        """The largest step is slow to interpret, and no memory is measured here, so its launches are dropped."""
        _local.queue = None if self._rehearses else []
        try:
            return super().spare_bytes(share, rehearse)
        finally:
            _local.queue = None

    def time(self, compute):
        compute()
        return 1.0

    def spoil_context(self):
        self.cuda.current_stream(self.index).error = RuntimeError(
            "CUDA error: an illegal memory access was encountered"
        )

    def empty(self, *shape, dtype):
        tensor = super().empty(*shape, dtype=dtype)
        ctypes.memset(tensor.data_ptr(), 0xFF, tensor.nbytes)
        if dtype == torch.uint8:
            interpreter.allow(tensor.data_ptr(), tensor.nbytes, tensor)
            _recent_buffers.append(tensor)
        return tensor

    def _wrap(self, memory):
        interface = memory.__cuda_array_interface__
        buffer = (ctypes.c_uint8 * interface["shape"][0]).from_address(interface["data"][0])
        buffer.owner = memory
        return torch.frombuffer(buffer, dtype=torch.uint8)

    def upload(self, values, target=None):
        """The copy into pinned memory is the host's own, so later changes to `values` must not show."""
        staged = _run_now(values.clone)
        return super().upload(staged, target)
