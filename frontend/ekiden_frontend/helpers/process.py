"""The inside of a helper process. It answers one message with another until its input ends."""

import contextlib
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator

import psutil

from ekiden_frontend.helpers.frames import read_message, write_message

_STACK_BYTES = 8 << 20
_MAX_KEPT_BYTES = 64 << 20


def receive() -> list[bytes]:
    """The next message. If the input has ended, the process exits."""
    try:
        return read_message(sys.stdin.buffer)
    except EOFError:
        os._exit(0)


def serve(answer: Callable[..., list[bytes]]) -> None:
    """Call `answer` with the frames of each message as its arguments, and send back those that it returns."""
    serve_messages(lambda frames: answer(*frames))


def serve_messages(answer: Callable[[list[bytes]], list[bytes]]) -> None:
    """Like `serve`, but `answer` gets the only list of the frames, and so can free a large one before it is done.

    A helper that has grown and kept the memory exits, and its pool starts another when it needs one.
    """
    _lower_limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)
    process = psutil.Process()
    max_bytes = process.memory_info().rss + _MAX_KEPT_BYTES
    while process.memory_info().rss <= max_bytes:
        write_message(sys.stdout.buffer, answer(receive()))


@contextlib.contextmanager
def limited(cpu_s: float, num_bytes: int) -> Iterator[None]:
    """Within the block, allocations beyond `num_bytes` more fail, and the process ends after `cpu_s` of CPU time."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    _lower_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + num_bytes)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)  # It sends SIGPROF.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def _lower_limit(kind: int, value: int) -> None:
    """Lower a soft resource limit to `value`, unless it is already lower."""
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if soft == resource.RLIM_INFINITY else min(soft, value), hard))
