"""Grammars: compiled on threads of their own, and then followed token by token."""

import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.grammar import GrammarCompiler, describe_error

_CACHED_GRAMMARS = 64
_THREADS = 2
_STACK_BYTES = 128 << 20  # llguidance recurses. This is far more than the check of a grammar gives it.


class GrammarState:
    """One choice's place in its grammar. It follows from the tokens alone, so there is nothing to save or hand off."""

    def __init__(self, compiled: LLMatcher) -> None:
        self._compiled = compiled
        self._matcher: LLMatcher | None = None
        self._num_consumed = 0

    def allowed_after(self, token_ids: list[int], prompt_len: int) -> NDArray[np.int32]:
        """A mask, as in `Sampling.masks`. The tokens must go on from those of the last call."""
        matcher = self._matcher = self._matcher or self._compiled.deep_copy()
        matcher.consume_tokens(token_ids[prompt_len + self._num_consumed :])
        self._num_consumed = len(token_ids) - prompt_len
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequestError(f"the grammar cannot go on: {describe_error(matcher)}", "grammar")
        return np.frombuffer(mask, np.int32)


class Grammars:
    def __init__(self, files: dict[str, bytes], vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "ekiden-grammar")
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._start_compiling)
        threading.stack_size(_STACK_BYTES)
        self._compiler = self._pool.submit(GrammarCompiler, files, vocab_size, eos_token_ids)

    def wait_until_ready(self) -> None:
        """Reading the vocabulary holds the interpreter's lock, so it must end before any request runs."""
        self._compiler.exception()

    def _start_compiling(self, grammar: str) -> Future[LLMatcher]:
        return self._pool.submit(lambda: self._compiler.result().compile(grammar))
