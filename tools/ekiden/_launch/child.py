"""Both ends of a process that a launcher starts.

The child reads its `Launch` from standard input and answers with one `_Report` on standard output. It exits when its
standard input closes, which also happens if the launcher is killed outright.
"""

import asyncio
import contextlib
import ctypes
import functools
import io
import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NoReturn, Protocol, Self, TypeVar

import msgspec
from msgspec.structs import replace

from ekiden_engine.backends.cuda.fallbacks import RestartNeededError, format_fallbacks
from ekiden_engine.config import EngineConfig
from ekiden_frontend.config import FrontendConfig
from ekiden_transport.errors import EkidenError, StartupError
from ekiden_transport.net.runtime_folder import remove_leftovers, runtime_folder
from ekiden_transport.protocol.messages import EngineInfo
from ekiden_transport.support.logs import LogOptions, child_log, log_options, start_logging

logger = logging.getLogger("ekiden")

_STOP_TIMEOUT_S = 3
_SET_PARENT_DEATH_SIGNAL = 1
_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


class Launch(msgspec.Struct):
    """All that a child is told: what to run, and where."""

    config: EngineConfig
    folder: str
    label: str = ""  # Starts its log lines.
    cores: list[int] | None = None
    engines_on_host: int = 1
    address: str | None = None
    http_address: tuple[str, int] | None = None  # These two are for an endpoint.
    frontend: FrontendConfig | None = None
    log: LogOptions = msgspec.field(default_factory=log_options)  # The launcher's own.

    def start_logging(self) -> None:
        """Have this process log as the launcher does, under the launch's label."""
        start_logging(replace(self.log, label=self.label))

    def with_config(self, **changes: object) -> Self:
        """The same launch, with some of the engine's options changed."""
        return replace(self, config=replace(self.config, **changes))

    def to_replace(self, info: EngineInfo) -> Self:
        """The launch of an engine that can take the place of the one described."""
        return self.with_config(
            # With less free memory it would choose a smaller pool, which might not hold the requests that are waiting.
            kv_tokens=info.kv_tokens,
            # It can pair only if it does without the same variants, even those that would pass its own self-test.
            gpu_fallbacks=info.fingerprint["gpu_fallbacks"],
        )


class _Report(msgspec.Struct):
    """A child's one answer: its address, or else why it could not start."""

    address: str | None = None
    error: str | None = None
    gpu_fallbacks: str | None = None  # With which a new process may get past the error.


class Supervised(Protocol):
    """A process that the launcher can watch and stop, on this host or on another."""

    pid: int
    name: str

    async def wait_until_ready(self) -> str: ...

    async def wait_for_exit(self) -> None: ...

    async def describe_exit(self) -> str: ...

    def kill(self) -> None: ...

    async def stop(self) -> object: ...


C = TypeVar("C", bound=Supervised)


class Child:
    """A `Supervised` process on this host."""

    def __init__(self, module: str, launch: Launch, process: asyncio.subprocess.Process) -> None:
        self.pid = process.pid
        self.name = launch.label or "the engine"
        self._module = module
        self._launch = launch
        self._process = process

    @classmethod
    async def start(cls, module: str, launch: Launch) -> "Child":
        return cls(module, launch, await _spawn(module, launch))

    async def wait_until_ready(self) -> str:
        """Return the address that the child has bound. One that needs other GPU fallbacks is started again."""
        report = await self._read_report()
        while report.gpu_fallbacks is not None:
            logger.warning(
                "Starting %s again with --gpu-fallbacks %s: %s", self.name, report.gpu_fallbacks, report.error
            )
            await self.stop()
            self._process = await _spawn(self._module, self._launch.with_config(gpu_fallbacks=report.gpu_fallbacks))
            self.pid = self._process.pid
            report = await self._read_report()
        if report.address is None:
            raise StartupError(report.error)
        return report.address

    async def _read_report(self) -> _Report:
        assert self._process.stdout is not None
        line = await self._process.stdout.readline()
        if not line:
            ending = await self.describe_exit()
            is_killed = self._process.returncode == -signal.SIGKILL
            advice = "memory may be short, so try a smaller model or --kv-tokens" if is_killed else "see its log above"
            raise StartupError(f"{ending} while it was starting; {advice}")
        return msgspec.json.decode(line, type=_Report)

    async def wait_for_exit(self) -> None:
        await self._process.wait()

    async def describe_exit(self) -> str:
        code = await self.stop()
        if code < 0:
            return f"{self.name} was ended by {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
        return f"{self.name} exited with status {code}"

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def stop(self) -> int:
        """Ask it to exit, kill it if it takes too long, and return its exit code."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        # This may run in a cancelled task, where the `asyncio.timeout` of Python 3.11.2 raises the wrong error.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _STOP_TIMEOUT_S + 1)
        self.kill()
        code = await self._process.wait()
        if code != 0:
            remove_leftovers(_children_folder())
        return code


# A script may fork, as `multiprocessing` does. Were its copies of these left open, no child would see its input end.
_inputs: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inputs() -> None:
    for pipe in _inputs:
        pipe.close()


os.register_at_fork(after_in_child=_close_inputs)


@functools.cache
def _children_folder() -> Path:
    """The runtime folder of every child. A replacement must have the others' key, even if a full folder has emptied."""
    return runtime_folder()


async def _spawn(module: str, launch: Launch) -> asyncio.subprocess.Process:
    environment = os.environ | {"XDG_RUNTIME_DIR": str(_children_folder().parent)}
    with child_log(launch.label) as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,  # Ctrl-C goes to the launcher alone, which then stops things in order.
        )
    assert process.stdin is not None
    if isinstance(pipe := process.stdin.get_extra_info("pipe"), io.FileIO):  # Not under uvloop, which no script has.
        _inputs.add(pipe)
    if not process.stdin.is_closing():
        process.stdin.write(msgspec.json.encode(launch) + b"\n")
    await asyncio.sleep(0)  # uvloop writes at the end of its iteration, and the caller may not yield soon.
    return process


@contextlib.asynccontextmanager
async def start_children(start: Callable[[Launch], Awaitable[C]], launches: list[Launch]) -> AsyncIterator[list[C]]:
    """Start a child for each launch. At the end, stop those that are in the list then, replacements included."""
    children: list[C] = []
    try:
        for launch in launches:
            children.append(await start(launch))
        yield children
    finally:
        await asyncio.gather(*(child.stop() for child in children))


def run_as_child(run: Callable[[Launch, Callable[[str], None]], None]) -> NoReturn:
    """Be a child. `run` calls its second argument with its address once it is ready, and returns after SIGTERM."""
    line = sys.stdin.buffer.readline()
    if not line:  # The launcher has already gone.
        sys.exit(1)
    launch = msgspec.json.decode(line, type=Launch)
    launch.start_logging()
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCONT)  # A stopped child would never see its input end.
    if launch.cores is not None:
        os.sched_setaffinity(0, launch.cores)  # Before any thread starts, so that all of them inherit it.
    reports = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library's stray print must not pass for a report.
    threading.Thread(target=_exit_with_launcher, daemon=True).start()

    def report(message: _Report) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(reports, msgspec.json.encode(message) + b"\n")

    try:
        run(launch, lambda address: report(_Report(address)))
    except RestartNeededError as error:
        report(_Report(error=error.reason, gpu_fallbacks=format_fallbacks(error.fallbacks)))
        os._exit(1)
    except EkidenError as error:
        report(_Report(error=str(error)))
        os._exit(1)
    os._exit(0)  # The sockets are gone, and nothing else is worth the time that unloading torch takes.


def _exit_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_STOP_TIMEOUT_S)
    os._exit(1)
