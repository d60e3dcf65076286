"""Grammars: compiled on threads of their own, and then followed token by token."""

import re
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.text.grammar import GrammarCompiler, describe_error

Mask = NDArray[np.int32]

_ONE_WAY = re.compile(r"\b(stop|max_tokens)\s*=")  # llguidance cannot roll these options of Lark back.
_SLOW_MASK_S = 0.005
_CACHED_GRAMMARS = 64
_CACHED_BYTES = 256 << 20
# llguidance does not say what a grammar holds, and the heap is shared with the steps. The text is no guide either: 20
# characters can make 180 MB. But whatever it holds had to be built, and this is about the fastest that it builds.
_BUILT_BYTES_PER_S = 250e6
_THREADS = 2
_STACK_BYTES = 128 << 20  # llguidance recurses. This is far more than the check of a grammar gives it.


@dataclass(frozen=True, eq=False)
class CompiledGrammar:
    """A grammar that is ready for any number of choices to follow."""

    matcher: LLMatcher
    first_mask: Mask
    slow_masks: ThreadPoolExecutor
    can_go_back: bool
    num_bytes: int  # An estimate of its memory.

    def follow(self) -> "GrammarState":
        """A choice's own place in it, at its start."""
        return GrammarState(self)


class GrammarState:
    """One choice's place in its grammar. It follows from the tokens alone, so there is nothing to save or hand off.

    A mask is computed within its step, unless the last one was slow or the step has no time left. The choice then sits
    out steps until another thread has computed it.

    `output` is always all that the choice has generated, so from call to call it only grows.
    """

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.is_slow = False
        self._grammar = grammar
        self._matcher: LLMatcher | None = None
        self._num_consumed = 0  # The matcher has had this much of the output,
        self._consumed_drafts: Sequence[int] = ()  # and then these.
        self._early_mask: Future[Mask] | None = None  # The last that another thread was given,
        self._early_mask_at = -1  # and the length of the output that it follows.

    @property
    def can_look_ahead(self) -> bool:
        """Whether the choice may have drafts, each of which needs a mask, and may then have to be taken back."""
        return self._grammar.can_go_back and not self.is_slow

    def prepare(self, output: list[int]) -> bool:
        """Have another thread start on the mask that follows these tokens, and return whether it is ready."""
        if self._early_mask is None or self._early_mask_at != len(output):
            self._own_matcher()  # Each thread has a heap of its own, so copies made on both would take twice the room.
            self._early_mask = self._grammar.slow_masks.submit(self._compute, output, ())
            self._early_mask_at = len(output)
        return self._early_mask.done()

    def allowed_after(self, output: list[int], drafts: Sequence[int], has_time: bool) -> Mask | None:
        """The tokens that may follow the output and the drafts, as a row of `Sampling.masks`.

        None if that mask is not ready, and there is no time to compute it. The first never has to wait.
        Raises `InvalidRequestError` if the grammar is too complex at this place.
        """
        if not (output or drafts):
            return self._grammar.first_mask
        if self._is_busy:
            return None
        if self._early_mask is not None and self._early_mask_at == len(output) and not drafts:
            return self._early_mask.result()
        if has_time:
            return self._compute(output, drafts)
        if not drafts:
            self.is_slow = True
            self.prepare(output)
        return None

    def count_allowed(self, output: list[int], drafts: list[int]) -> int:
        """How many of the leading drafts the grammar allows after `output`. None, while another thread is at work."""
        return 0 if self._is_busy else self._move_to(output, ()).validate_tokens(drafts)

    def close(self) -> None:
        """Give up any place in the queue for masks, since the choice has ended."""
        if self._early_mask is not None:
            self._early_mask.cancel()

    @property
    def _is_busy(self) -> bool:
        """Whether the matcher is another thread's."""
        return self._early_mask is not None and not self._early_mask.done()

    def _own_matcher(self) -> LLMatcher:
        """The choice's copy of the grammar, which is made when it is first needed."""
        if self._matcher is None:
            self._matcher = self._grammar.matcher.deep_copy()
        return self._matcher

    def _move_to(self, output: list[int], drafts: Sequence[int]) -> LLMatcher:
        matcher = self._own_matcher()
        ahead = [*output[self._num_consumed :], *drafts]
        num_kept = len(self._consumed_drafts)
        while list(self._consumed_drafts[:num_kept]) != ahead[:num_kept]:
            num_kept -= 1
        ahead = ahead[num_kept:]
        if num_kept < len(self._consumed_drafts):
            matcher.rollback(len(self._consumed_drafts) - num_kept)
            if matcher.is_error():  # What happened on the way of a rejected draft must not touch the real one.
                matcher = self._matcher = self._grammar.matcher.deep_copy()
                ahead = [*output, *drafts]
        matcher.consume_tokens(ahead)
        self._num_consumed, self._consumed_drafts = len(output), drafts
        return matcher

    def _compute(self, output: list[int], drafts: Sequence[int]) -> Mask:
        matcher = self._move_to(output, drafts)
        start_s = time.thread_time()
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequestError(f"grammar is too complex to follow: {describe_error(matcher)}", "grammar")
        self.is_slow = time.thread_time() - start_s > _SLOW_MASK_S
        return np.frombuffer(mask, np.int32)


class Grammars:
    """Compiles grammars for one tokenizer, off the engine's thread, and remembers the latest."""

    def __init__(self, files: dict[str, bytes], vocab_size: int, eos_token_ids: tuple[int, ...]) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "ekiden-grammar")
        self._slow_masks = ThreadPoolExecutor(1, "ekiden-mask")
        self._cache: OrderedDict[str, Future[CompiledGrammar]] = OrderedDict()
        self._in_use = WeakValueDictionary[str, CompiledGrammar]()  # Those too that the cache has no room for.
        threading.stack_size(_STACK_BYTES)
        self._compiler = self._pool.submit(GrammarCompiler, files, vocab_size, eos_token_ids)

    def wait_until_ready(self) -> None:
        """Wait for the vocabulary to be read. That holds the interpreter's lock, so no request may run meanwhile."""
        self._compiler.exception()

    def compile(self, grammar: str) -> Future[CompiledGrammar]:
        """Requests with the same grammar get the same future. The last that waits for it may cancel it."""
        future = self._cache.pop(grammar, None)
        if future is None or future.cancelled():
            future = self._pool.submit(self._compile, grammar)
        self._cache[grammar] = future
        self._trim_cache()
        return future

    def _trim_cache(self) -> None:
        """Forget the oldest grammars that do not fit. The latest stays whatever its size."""
        sizes = [sys.getsizeof(grammar) + _count_compiled_bytes(future) for grammar, future in self._cache.items()]
        while len(sizes) > _CACHED_GRAMMARS or (len(sizes) > 1 and sum(sizes) > _CACHED_BYTES):
            self._cache.popitem(last=False)
            del sizes[0]

    def _compile(self, grammar: str) -> CompiledGrammar:
        if compiled := self._in_use.get(grammar):
            return compiled
        compiler, start_s = self._compiler.result(), time.thread_time()
        matcher = compiler.compile(grammar)
        num_bytes = int((time.thread_time() - start_s) * _BUILT_BYTES_PER_S)
        first_mask = np.frombuffer(matcher.deep_copy().compute_bitmask(), np.int32)
        can_go_back = not _ONE_WAY.search(grammar)
        compiled = CompiledGrammar(matcher, first_mask, self._slow_masks, can_go_back, num_bytes)
        self._in_use[grammar] = compiled
        return compiled


def _count_compiled_bytes(future: Future[CompiledGrammar]) -> int:
    is_compiled = future.done() and not future.cancelled() and future.exception() is None
    return future.result().num_bytes if is_compiled else 0
