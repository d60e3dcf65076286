"""A few helper processes that start on first use, and the queue for them."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ekiden_frontend.helpers.frames import read_message, write_message

NUM_HELPERS = 2  # So that one slow job does not hold up the others.
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),  # glibc then gives large blocks back to the system as they are freed.
}

Helper = subprocess.Popen[bytes]


class OutOfTimeError(Exception):
    """A job used up its CPU time."""


class CrashError(Exception):
    """A job crashed its helper, as native code does when it runs out of stack or memory."""


class HelperPool:
    """Runs jobs in processes of one module, which calls `serve` in `helpers/process.py`.

    `setup`, if any, is the first message that each of them gets. They end with `close`, or with the pool.
    """

    def __init__(self, module: str, setup: Sequence[bytes] = ()) -> None:
        self._module = module
        self._setup = setup
        self._turns = asyncio.Semaphore(NUM_HELPERS)
        self._threads = ThreadPoolExecutor(NUM_HELPERS, "helper")  # They wait on the pipes.
        self._lock = threading.Lock()
        self._helpers: set[Helper] = set()
        self._idle: list[Helper] = []
        self._kill_all = weakref.finalize(self, _kill, self._helpers)

    async def ask(self, *frames: bytes) -> list[bytes]:
        """Send a helper one message, and return its answer. A job that is cancelled while it waits never runs."""
        await self._turns.acquire()
        job = asyncio.get_running_loop().run_in_executor(self._threads, self._ask, frames)
        job.add_done_callback(self._end_turn)
        return await asyncio.shield(job)

    def close(self) -> None:
        with self._lock:
            self._kill_all()

    def _end_turn(self, job: asyncio.Future[list[bytes]]) -> None:
        self._turns.release()
        job.exception()  # Its caller may have gone, and asyncio logs an error that nobody has looked at.

    def _ask(self, frames: Sequence[bytes]) -> list[bytes]:
        """If a helper ends for a reason other than the job, try another. One may have exited while it was idle."""
        for _ in range(NUM_HELPERS + 1):
            helper, is_new = self._take()
            assert helper.stdin is not None
            assert helper.stdout is not None
            try:
                if is_new and self._setup:
                    write_message(helper.stdin, self._setup)
                write_message(helper.stdin, frames)
                answer = read_message(helper.stdout)
            except (EOFError, BrokenPipeError):
                status = self._remove(helper)
            else:
                self._idle.append(helper)
                return answer
            if status == -signal.SIGPROF:
                raise OutOfTimeError
            if status in (-signal.SIGSEGV, -signal.SIGABRT):
                raise CrashError
        raise RuntimeError(f"{self._module} exited with status {status}")

    def _take(self) -> tuple[Helper, bool]:
        """An idle helper or else a new one, and whether it is new."""
        with self._lock:
            if not self._kill_all.alive:
                raise RuntimeError(f"{self._module} has been stopped")
            if self._idle:
                return self._idle.pop(), False
            helper = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                env=os.environ | _ENVIRONMENT,
            )
            self._helpers.add(helper)
            return helper, True

    def _remove(self, helper: Helper) -> int:
        """Forget a helper that has closed its pipes, and return its exit status."""
        with self._lock:
            self._helpers.discard(helper)
        return _reap(helper)


def _kill(helpers: set[Helper]) -> None:
    for helper in helpers:
        helper.kill()
        _reap(helper)


def _reap(helper: Helper) -> int:
    with contextlib.suppress(BrokenPipeError), helper:  # Leaving the block closes the pipes.
        pass
    return helper.wait()
