"""Runs an engine in this process: for `ekiden engine`, or as a child of the launcher."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from ekiden._engine_process import STOP_TIMEOUT_S, Launch, Report
from ekiden._logs import configure_logging
from ekiden_engine.config import EngineConfig
from ekiden_engine.models.files import read_tokenizer_files
from ekiden_engine.server import EngineServer
from ekiden_engine.startup import create_engine
from ekiden_transport.errors import StartupError
from ekiden_transport.sockets import listen


def run_engine(
    config: EngineConfig, find_folder: Callable[[], Path], address: str | None, on_ready: Callable[[str], None]
) -> None:
    """Serve until SIGINT or SIGTERM. The address is bound first, so that a bad one fails before anything loads."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), listen(address) as (router, bound):
        folder = find_folder()
        gc.disable()  # Start-up makes many objects that all survive; scanning them is wasted time, then and later.
        server = EngineServer(create_engine(config, folder), router, read_tokenizer_files(folder))
        gc.freeze()
        gc.enable()
        on_ready(bound)
        server.run()


def _exit_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(STOP_TIMEOUT_S)
    os._exit(1)


def _main() -> None:
    configure_logging()
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    reports = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library's stray print must not pass for a report.
    threading.Thread(target=_exit_with_launcher, daemon=True).start()

    def report(message: Report) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(reports, msgspec.json.encode(message) + b"\n")

    try:
        run_engine(launch.config, lambda: Path(launch.folder), None, lambda address: report(Report(address)))
    except StartupError as error:
        report(Report(error=str(error)))
    os._exit(0)  # The socket is gone, and nothing else is worth the time that unloading torch takes.


if __name__ == "__main__":
    _main()
