"""The threads that run kernels. They work through a whole program of launches without returning to Python.

Each thread owns an even share of a launch's tasks and then takes what the others have left, because the frontend
competes for the same cores. Whoever finishes the last task opens the next launch, so none waits for an idle thread.
"""

import os
import struct
import threading
import weakref
from ctypes import CFUNCTYPE, c_int64, c_void_p
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ekiden_engine.backends.cpu.compiler import Floats, Kernel, Longs, compile_cached, helper
from ekiden_engine.backends.cpu.memory import allocate
from ekiden_engine.backends.cpu.target import INSTRUCTION_SET
from ekiden_engine.backends.cpu.vectors import I32, advance, emit_call, emitted

SCRATCH_FLOATS = 1 << 21

# Indexes into the shared state. Words that change while a program runs are two cache lines apart.
_NUM_THREADS, _WAKE_READ_FD, _WAKE_WRITE_FD = 0, 1, 2
_LINE = 16
_LAUNCH, _UNFINISHED, _SLEEPERS, _SHARES = (line * _LINE for line in range(1, 5))
# A launch is a header of three words and then its arguments. A share is one word: end << 32 | next task.
_FUNCTION, _NUM_TASKS, _NUM_WORDS, _ARGUMENTS = range(4)
_HEADER = struct.Struct("qqq")
_END_OF_PROGRAM = bytes(8)
_WORK_SIGNATURE = CFUNCTYPE(None, c_void_p, c_int64, c_void_p, c_void_p)
_TASK_MASK = (1 << 32) - 1

_SPINS_BEFORE_YIELD = 200
_SPINS_BEFORE_SLEEP = 1000

_I64 = ir.IntType(64)
_LONGS, _FLOATS = types.CPointer(types.int64), types.CPointer(types.float32)


@emitted(types.int64, _LONGS, types.int64)
def _read(b: Any, state: Any, index: Any) -> Any:
    return b.load_atomic(b.gep(state, [index]), "acquire", 8)


@emitted(types.void, _LONGS, types.int64, types.int64)
def _write(b: Any, state: Any, index: Any, value: Any) -> None:
    b.store_atomic(value, b.gep(state, [index]), "release", 8)


@emitted(types.int64, _LONGS, types.int64, types.int64)
def _fetch_add(b: Any, state: Any, index: Any, value: Any) -> Any:
    return b.atomic_rmw("add", b.gep(state, [index]), value, "acq_rel")


@emitted(_LONGS, types.int64)
def _words_at(b: Any, address: Any) -> Any:
    return b.inttoptr(address, _I64.as_pointer())


@emitted(types.void, types.int64, _LONGS, types.int64, _FLOATS)
def _call_kernel(b: Any, address: Any, *values: Any) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(ir.VoidType(), [each.type for each in values]).as_pointer()), values)


@emitted(types.void, types.boolean)
def _relax(b: Any, give_way: Any) -> None:
    """Pause within a spin loop. With `give_way`, first offer the core to another thread."""
    with b.if_then(give_way):
        emit_call(b, "sched_yield", I32)
    if INSTRUCTION_SET == "neon":
        emit_call(b, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # yield
    else:
        emit_call(b, "llvm.x86.sse2.pause", ir.VoidType())


_read_pipe = types.ExternalFunction("read", types.int64(types.int32, _FLOATS, types.int64))
_write_pipe = types.ExternalFunction("write", types.int64(types.int32, _LONGS, types.int64))


@helper
def _open(state: Longs, address: int) -> None:
    """Hand out the tasks of the launch at `address`, or mark the program as done."""
    launch, num_threads = _words_at(address), state[_NUM_THREADS]
    if launch[_FUNCTION] == 0:
        _write(state, _LAUNCH, 0)
        return
    num_tasks = launch[_NUM_TASKS]
    _write(state, _UNFINISHED, num_tasks)
    _write(state, _LAUNCH, address)
    num_sleepers = _read(state, _SLEEPERS)
    if num_sleepers > 0 and num_tasks > 1:
        _fetch_add(state, _SLEEPERS, -num_sleepers)
        _write_pipe(state[_WAKE_WRITE_FD], state, num_sleepers)
    # The launch can finish once its last task is handed out. That is in the last share, which is never empty.
    for thread in range(num_threads):
        first, end = thread * num_tasks // num_threads, (thread + 1) * num_tasks // num_threads
        _write(state, _SHARES + thread * _LINE, end << 32 | first)


@helper
def _has_task(share: int) -> bool:
    return share & _TASK_MASK < share >> 32


@helper
def _do_tasks(state: Longs, me: int, scratch: Floats) -> bool:
    """Run this thread's share of the tasks, and then what is left of the others'. Return whether it ran any.

    A claimed task keeps its launch open, so the launch that is read after a claim is always the task's own.
    """
    num_done, address = 0, 0
    for offset in range(state[_NUM_THREADS]):
        index = _SHARES + (me + offset) % state[_NUM_THREADS] * _LINE
        while _has_task(_read(state, index)):
            share = _fetch_add(state, index, 1)
            if _has_task(share):
                address = _read(state, _LAUNCH)
                launch = _words_at(address)
                _call_kernel(launch[_FUNCTION], advance(launch, _ARGUMENTS), share & _TASK_MASK, scratch)
                num_done += 1
    if num_done > 0 and _fetch_add(state, _UNFINISHED, -num_done) == num_done:
        _open(state, address + 8 * _words_at(address)[_NUM_WORDS])
    return num_done > 0


def _work(state: Longs, me: int, scratch: Floats, program: int) -> None:
    """The loop of every thread in the team: run tasks, and spin or sleep while there are none.

    Thread 0 starts `program` and returns at its end. The others return when the wake-up pipe is closed.
    """
    if me == 0:
        _open(state, program)
    spins = 0
    while me != 0 or _read(state, _LAUNCH) != 0:
        spins = 0 if _do_tasks(state, me, scratch) else spins + 1
        if me != 0 and spins > _SPINS_BEFORE_SLEEP:
            _fetch_add(state, _SLEEPERS, 1)
            if _read_pipe(state[_WAKE_READ_FD], scratch, 1) == 0:
                return
            spins = 0
        elif spins > 0:
            _relax(spins > _SPINS_BEFORE_YIELD)


def encode_launch(kernel: Kernel, num_tasks: int, arguments: tuple[Any, ...]) -> bytes:
    """One launch as the bytes that `Team.run` takes. Launches joined end to end make a program."""
    if num_tasks == 0:
        return b""
    packed = kernel.pack(arguments)
    return _HEADER.pack(kernel.address, num_tasks, _ARGUMENTS + len(packed) // 8) + packed


class Team:
    """A pool of threads that run kernels.

    Only one thread may call `run`. It works as the team's first member, and counts towards `num_threads`.
    """

    def __init__(self, num_threads: int) -> None:
        self._compiled = compile_cached(_work, types.void(_LONGS, types.int64, _FLOATS, types.int64))
        self._work = _WORK_SIGNATURE(self._compiled.address)
        state = allocate(8 * (_SHARES + num_threads * _LINE)).view(np.int64)
        read_fd, write_fd = os.pipe()
        state[[_NUM_THREADS, _WAKE_READ_FD, _WAKE_WRITE_FD]] = num_threads, read_fd, write_fd
        members = [
            (state.ctypes.data_as(c_void_p), me, allocate(4 * SCRATCH_FLOATS).ctypes.data_as(c_void_p))
            for me in range(num_threads)
        ]
        self._first = members[0]
        others = [threading.Thread(target=self._work, args=(*member, None), daemon=True) for member in members[1:]]
        for thread in others:
            thread.start()
        weakref.finalize(self, _stop_threads, others, read_fd, write_fd)

    def run(self, launches: bytes) -> None:
        """Run encoded launches, in order."""
        self._work(*self._first, launches + _END_OF_PROGRAM)


def _stop_threads(threads: list[threading.Thread], read_fd: int, write_fd: int) -> None:
    os.close(write_fd)
    for thread in threads:
        thread.join()
    os.close(read_fd)
