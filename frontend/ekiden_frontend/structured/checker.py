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
    """The first message to a worker: what it needs to compile grammars for this model."""

    files: dict[str, bytes]
    vocab_size: int
    eos_token_ids: tuple[int, ...]


class Verdict(msgspec.Struct):
    """A worker's answer about one constraint: its grammar, or else why it cannot be compiled."""

    grammar: str = ""
    problem: str = ""


def frame(message: bytes) -> bytes:
    """A message with its length in front, as both ends of a worker's pipes send it."""
    return len(message).to_bytes(4) + message


class GrammarChecker:
    """Composes and test-compiles grammars in a small pool of workers, and remembers the latest verdicts."""

    def __init__(self, files: dict[str, bytes], info: EngineInfo) -> None:
        self._setup = Setup(files, info.vocab_size, info.eos_token_ids)
        self._slots = asyncio.Semaphore(_WORKERS)
        self._workers: set[Process] = set()
        self._idle: list[Process] = []
        self._verdicts: OrderedDict[bytes, asyncio.Task[Verdict]] = OrderedDict()

    async def grammar_for(self, constraint: Constraint) -> str:
        """The grammar that enforces `constraint`. Raise `InvalidRequestError` if it cannot be compiled."""
        field = constraint.field
        if not self._setup.eos_token_ids:
            raise InvalidRequestError(f"{field} needs a model that has an end token", field)
        key = msgspec.json.encode(constraint)
        if len(key) > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(f"{field} is larger than {MAX_GRAMMAR_CHARS >> 20} MiB", field)
        if key not in self._verdicts:
            self._verdicts[key] = asyncio.create_task(self._check_or_forget(key))
        checking = self._verdicts[key]
        self._verdicts.move_to_end(key)
        if len(self._verdicts) > _CACHED_GRAMMARS:
            self._verdicts.popitem(last=False)
        verdict = await asyncio.shield(checking)  # Other requests may be waiting for the same task.
        if verdict.problem:
            raise InvalidRequestError(f"{field} cannot be compiled: {verdict.problem}", field)
        return verdict.grammar

    async def close(self) -> None:
        for checking in self._verdicts.values():
            checking.cancel()
        for worker in list(self._workers):
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
            await worker.communicate()

    async def _check_or_forget(self, key: bytes) -> Verdict:
        """Run `_check`, and take its task out of the cache if it raises.

        An error, such as a worker that cannot start, says nothing of the constraint, so the next request tries again.
        """
        try:
            return await self._check(key)
        except Exception:
            self._verdicts.pop(key, None)
            raise

    async def _check(self, key: bytes) -> Verdict:
        """Ask a worker about an encoded constraint. If the worker ends for an unrelated reason, try once more."""
        async with self._slots:
            for is_last_try in (False, True):
                worker = self._idle.pop() if self._idle else await self._start_worker()
                verdict = await _ask(worker, key)
                if verdict is not None:
                    self._idle.append(worker)
                    return verdict
                self._workers.discard(worker)
                signal_number = -await worker.wait()
                if signal_number == signal.SIGPROF:
                    return Verdict(problem=f"it takes more than {COMPILE_CPU_S} s")
                if signal_number in (signal.SIGSEGV, signal.SIGABRT):
                    break
                if is_last_try:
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
    """Send a worker one message and read its answer. Return None if the worker has gone."""
    assert worker.stdin is not None
    assert worker.stdout is not None
    try:
        if not worker.stdin.is_closing():
            worker.stdin.write(frame(message))
        length = int.from_bytes(await worker.stdout.readexactly(4))
        return msgspec.msgpack.decode(await worker.stdout.readexactly(length), type=Verdict)
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
