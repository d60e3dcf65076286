"""Turns constraints into grammars that are known to compile, in helper processes that start on first use."""

import asyncio
import hashlib
import sys
import weakref
from collections import OrderedDict

import msgspec

from ekiden_frontend import budget
from ekiden_frontend.helpers.pool import CrashError, HelperPool, OutOfTimeError
from ekiden_frontend.structured.constraint import Constraint
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import EngineInfo
from ekiden_transport.protocol.validation import MAX_GRAMMAR_CHARS

COMPILE_CPU_S = 10
COMPILE_BYTES = 128 << 20
TOO_COMPLEX = f"it is nested too deeply, or needs more than {COMPILE_BYTES >> 20} MiB of memory"
MAX_ENGINE_BYTES = 200 << 20  # For one request's compiled grammar, with its choices' copies.
_CACHED_GRAMMARS = 64
_CACHED_BYTES = 32 << 20


class Setup(msgspec.Struct):
    """The first message to a worker: what it needs to compile grammars for this model."""

    files: dict[str, bytes]
    vocab_size: int
    eos_token_ids: tuple[int, ...]


class Verdict(msgspec.Struct):
    """A worker's answer about one constraint: its grammar, or else why it cannot be compiled."""

    grammar: str = ""
    problem: str = ""
    num_bytes: int = 0  # What it takes in an engine once it is compiled,
    num_bytes_per_choice: int = 0  # and for each choice that follows it.


class GrammarChecker:
    """Composes and test-compiles grammars in a small pool of workers, and remembers the latest verdicts.

    A failure of the host, such as a worker that cannot start, says nothing of the constraint and is not remembered.
    """

    def __init__(self, files: dict[str, bytes], info: EngineInfo) -> None:
        self._has_end_token = bool(info.eos_token_ids)
        self._max_running_choices = info.max_num_seqs
        setup = msgspec.msgpack.encode(Setup(files, info.vocab_size, info.eos_token_ids))
        self._workers = HelperPool("ekiden_frontend.structured.worker", [setup])
        # Both are by the constraint's digest. The lock makes requests with one constraint share one check.
        self._verdicts: OrderedDict[bytes, bytes] = OrderedDict()
        self._locks = weakref.WeakValueDictionary[bytes, asyncio.Lock]()

    async def grammar_for(self, constraint: Constraint, num_choices: int = 1) -> str:
        """The grammar that enforces `constraint`, charged to the current request with its choices' copies of it.

        Raises `InvalidRequestError` if it cannot be compiled, or if it would take too much of an engine's memory.
        """
        field = constraint.field
        if not self._has_end_token:
            raise InvalidRequestError(f"{field} needs a model that has an end token", field)
        message = msgspec.json.encode(constraint)
        if len(message) > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(f"{field} is larger than {MAX_GRAMMAR_CHARS >> 20} MiB", field)
        with budget.charged(len(message), "its grammar"):
            verdict = msgspec.msgpack.decode(await self._verdict_on(message), type=Verdict)
        if verdict.problem:
            raise InvalidRequestError(f"{field} cannot be compiled: {verdict.problem}", field)
        num_copies = max(0, min(num_choices, self._max_running_choices))
        copies_bytes = num_copies * verdict.num_bytes_per_choice
        if verdict.num_bytes + copies_bytes > MAX_ENGINE_BYTES:
            needs = f"{(verdict.num_bytes + copies_bytes) >> 20} MiB, and the limit is {MAX_ENGINE_BYTES >> 20} MiB"
            raise InvalidRequestError(
                f"{field} is too complex for prompts * n = {num_choices}: it needs {needs}", field
            )
        budget.charge(sys.getsizeof(verdict.grammar) + copies_bytes, "its grammar")
        return verdict.grammar

    async def close(self) -> None:
        await asyncio.to_thread(self._workers.close)

    async def _verdict_on(self, message: bytes) -> bytes:
        """The encoded verdict on an encoded constraint, from the cache or else from a worker."""
        key = hashlib.sha256(message).digest()
        async with self._locks.setdefault(key, asyncio.Lock()):
            verdict = self._verdicts.pop(key, None) or await self._check(message)
            self._verdicts[key] = verdict
        while len(self._verdicts) > _CACHED_GRAMMARS or sum(map(len, self._verdicts.values())) > _CACHED_BYTES:
            self._verdicts.popitem(last=False)
        return verdict

    async def _check(self, message: bytes) -> bytes:
        try:
            return (await self._workers.ask(message))[0]
        except OutOfTimeError:
            return msgspec.msgpack.encode(Verdict(problem=f"it takes more than {COMPILE_CPU_S} s"))
        except CrashError:
            return msgspec.msgpack.encode(Verdict(problem=TOO_COMPLEX))
