"""Turns constraints into grammars that are known to compile, in helper processes that start on first use."""

import asyncio
import contextlib
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict

import msgspec

from ekiden_frontend.structured.constraint import Constraint
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import EngineInfo
from ekiden_transport.protocol.validation import MAX_GRAMMAR_CHARS

COMPILE_CPU_S = 10
_WORKERS = 2  # So that one slow schema does not hold up the others.
_CACHED_GRAMMARS = 64


class Setup(msgspec.Struct):
    files: dict[str, bytes]
    vocab_size: int
    eos_token_ids: tuple[int, ...]


class Verdict(msgspec.Struct):
    grammar: str = ""
    problem: str = ""


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(4) + message


class GrammarChecker:
    def __init__(self, files: dict[str, bytes], info: EngineInfo) -> None:
        self._setup = Setup(files, info.vocab_size, info.eos_token_ids)
        self._slots = asyncio.Semaphore(_WORKERS)
        self._workers: set[Process] = set()
        self._idle: list[Process] = []
        self._verdicts: OrderedDict[bytes, asyncio.Task[Verdict]] = OrderedDict()

    async def grammar_for(self, constraint: Constraint) -> str:
        field = constraint.field
        if not self._setup.eos_token_ids:
            raise InvalidRequestError(f"{field} needs a model that has an end token", field)
        if len(key := msgspec.json.encode(constraint)) > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(f"{field} is larger than {MAX_GRAMMAR_CHARS >> 20} MiB", field)
        checking = self._verdicts[key] = self._verdicts.get(key) or asyncio.create_task(self._check(key))
        self._verdicts.move_to_end(key)
        if len(self._verdicts) > _CACHED_GRAMMARS:
            self._verdicts.popitem(last=False)
        if (verdict := await asyncio.shield(checking)).problem:
            raise InvalidRequestError(f"{field} cannot be compiled: {verdict.problem}", field)
        return verdict.grammar

    async def close(self) -> None:
        for checking in self._verdicts.values():
            checking.cancel()
        for worker in list(self._workers):
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.communicate()

    async def _check(self, key: bytes) -> Verdict:
        async with self._slots:
            for is_last_try in (False, True):
                worker = self._idle.pop() if self._idle else await self._start_worker()
                if (verdict := await _ask(worker, key)) is not None:
                    self._idle.append(worker)
                    return verdict
                self._workers.discard(worker)
                ending = -await worker.wait()
                if ending == signal.SIGPROF:
                    return Verdict(problem=f"it takes more than {COMPILE_CPU_S} s")
                if ending in (signal.SIGSEGV, signal.SIGABRT):
                    break
                if is_last_try:  # Something else ended it, so the verdict is not to be kept.
                    self._verdicts.pop(key, None)
                    raise RuntimeError(f"the grammar checker exited with status {worker.returncode}")
        return Verdict(problem="it is nested too deeply, or needs too much memory")

    async def _start_worker(self) -> Process:
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "ekiden_frontend.structured.worker"),
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            start_new_session=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        assert worker.stdin is not None
        worker.stdin.write(frame(msgspec.msgpack.encode(self._setup)))
        self._workers.add(worker)
        return worker


async def _ask(worker: Process, message: bytes) -> Verdict | None:
    """None if the worker has gone."""
    assert worker.stdin is not None
    assert worker.stdout is not None
    try:
        if not worker.stdin.is_closing():
            worker.stdin.write(frame(message))
        length = int.from_bytes(await worker.stdout.readexactly(4))
        return msgspec.msgpack.decode(await worker.stdout.readexactly(length), type=Verdict)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
