"""Grammars: compiled on threads of their own, and then followed token by token."""

import functools
import re
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.text.grammar import GrammarCompiler, describe_error

Mask = NDArray[np.int32]

_ONE_WAY = re.compile(r"\b(stop|max_tokens)\s*=")  # llguidance cannot roll these options of Lark back.
_SLOW_MASK_S = 0.005
_CACHED_GRAMMARS = 64
_THREADS = 2
_STACK_BYTES = 128 << 20  # llguidance recurses. This is far more than the check of a grammar gives it.


class _EarlyMask(NamedTuple):
    """A mask that is being computed on another thread, and the output that it follows."""

    output: list[int]
    mask: Future[Mask]


class GrammarState:
    """One choice's place in its grammar. It follows from the tokens alone, so there is nothing to save or hand off.

    A mask is computed within its step, unless the last one was slow. The choice then sits out steps until it is ready.
    """

    def __init__(self, compiled: LLMatcher, pool: ThreadPoolExecutor, can_go_back: bool) -> None:
        self._can_go_back = can_go_back
        self.is_slow = False
        self._compiled = compiled
        self._pool = pool
        self._matcher: LLMatcher | None = None
        self._consumed: list[int] = []
        self._early: _EarlyMask | None = None

    @property
    def can_look_ahead(self) -> bool:
        """Whether the choice may have drafts, each of which needs a mask, and may then have to be taken back."""
        return self._can_go_back and not self.is_slow

    def prepare(self, output: list[int]) -> bool:
        """Start on the mask that follows these tokens, and return whether it is ready."""
        if self._early is None:
            self._early = _EarlyMask(output, self._pool.submit(self._compute, output))
        return self._early.mask.done()

    def allowed_after(self, output: list[int]) -> Mask:
        """The tokens that may follow `output`, all that the choice has generated, as a row of `Sampling.masks`.

        Raises `InvalidRequestError` if the grammar is too complex at this place.
        """
        early = self._early
        self._early = None
        if early is not None and early.mask.exception() is None and early.output == output:
            return early.mask.result()
        return self._compute(output)

    def count_allowed(self, output: list[int], drafts: list[int]) -> int:
        """How many of the leading drafts the grammar allows after `output`."""
        return self._move_to(output).validate_tokens(drafts)

    def _move_to(self, output: list[int]) -> LLMatcher:
        matcher = self._matcher = self._matcher or self._compiled.deep_copy()
        num_kept = len(self._consumed)
        while self._consumed[:num_kept] != output[:num_kept]:
            num_kept -= 1
        if num_kept < len(self._consumed):
            matcher.rollback(len(self._consumed) - num_kept)
            if matcher.is_error():  # What happened on the way of a rejected draft must not touch the real one.
                matcher = self._matcher = self._compiled.deep_copy()
                num_kept = 0
        matcher.consume_tokens(output[num_kept:])
        self._consumed = output
        return matcher

    def _compute(self, output: list[int]) -> Mask:
        matcher = self._move_to(output)
        start_s = time.thread_time()
        mask = matcher.compute_bitmask()
        self.is_slow = time.thread_time() - start_s > _SLOW_MASK_S
        if matcher.is_error():
            raise InvalidRequestError(f"grammar is too complex to follow: {describe_error(matcher)}", "grammar")
        return np.frombuffer(mask, np.int32)


@dataclass(frozen=True)
class CompiledGrammar:
    """A grammar that is ready for any number of choices to follow."""

    matcher: LLMatcher
    slow_masks: ThreadPoolExecutor
    can_go_back: bool

    def follow(self) -> GrammarState:
        """A choice's own place in it, at its start."""
        return GrammarState(self.matcher, self.slow_masks, self.can_go_back)


class Grammars:
    """Compiles grammars for one tokenizer, off the engine's thread. `compile` returns a future, and is cached."""

    def __init__(self, files: dict[str, bytes], vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "ekiden-grammar")
        self._slow_masks = ThreadPoolExecutor(1, "ekiden-mask")
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(self._start_compiling)
        threading.stack_size(_STACK_BYTES)
        self._compiler = self._pool.submit(GrammarCompiler, files, vocab_size, eos_token_ids)

    def wait_until_ready(self) -> None:
        """Wait for the vocabulary to be read. That holds the interpreter's lock, so no request may run meanwhile."""
        self._compiler.exception()

    def _start_compiling(self, grammar: str) -> Future[CompiledGrammar]:
        return self._pool.submit(self._compile, grammar)

    def _compile(self, grammar: str) -> CompiledGrammar:
        matcher = self._compiler.result().compile(grammar)
        return CompiledGrammar(matcher, self._slow_masks, can_go_back=not _ONE_WAY.search(grammar))
