"""The launcher's handle on an engine process.

The child reads its `Launch` from standard input and answers with one `Report` on standard output. It exits when its
standard input closes, which also happens if the launcher is killed outright.
"""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from ekiden_engine.config import EngineConfig
from ekiden_transport.errors import StartupError

STOP_TIMEOUT_S = 3


class Launch(msgspec.Struct):
    config: EngineConfig
    folder: str


class Report(msgspec.Struct):
    address: str | None = None
    error: str | None = None


class EngineProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    async def wait_until_ready(self) -> str:
        """Return the address that the engine has bound."""
        assert self._process.stdout is not None
        line = await self._process.stdout.readline()
        if not line:
            raise StartupError(f"the engine {await self.describe_exit()} while it was starting")
        report = msgspec.json.decode(line, type=Report)
        if report.address is None:
            raise StartupError(report.error)
        return report.address

    async def describe_exit(self) -> str:
        code = await self.stop()
        return f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"

    async def stop(self) -> int:
        assert self._process.stdin is not None
        self._process.stdin.close()
        try:
            return await asyncio.wait_for(self._process.wait(), STOP_TIMEOUT_S + 1)
        except TimeoutError:
            self._process.kill()
            return await self._process.wait()


@contextlib.asynccontextmanager
async def start_engine(config: EngineConfig, folder: Path) -> AsyncIterator[EngineProcess]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "ekiden._engine_main"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,  # Ctrl-C goes to the launcher alone, which then stops things in order.
    )
    assert process.stdin is not None
    engine = EngineProcess(process)
    try:
        process.stdin.write(msgspec.json.encode(Launch(config, str(folder))) + b"\n")
        await asyncio.sleep(0)  # uvloop writes at the end of its iteration, and the caller may not yield soon.
        yield engine
    finally:
        await engine.stop()
