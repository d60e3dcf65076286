"""The GPU backend as it serves: it launches only the kernels that have passed their checks on this GPU.

A dry run of the model, in which nothing is launched, shows which operations it calls and with which shapes. Each
distinct call is then handed to its check.
"""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.cuda.fallbacks import (
    NO_GRAPHS,
    NO_PIPELINING,
    NO_TUNING,
    Fallbacks,
    RestartNeededError,
    tiles_left,
)
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.packing import PackedLinear
from ekiden_engine.backends.cuda.self_test import adapters, attention, ranks, recurrence, rowwise, sampling, weights
from ekiden_engine.backends.cuda.self_test.trial import CheckFailedError, InvarianceError, Trial
from ekiden_engine.backends.cuda.self_test.tuning import Matmul, tune
from ekiden_engine.backends.kv_cache import LayerKv, LayerState
from ekiden_engine.backends.ops import Sampling
from ekiden_engine.phases import timed_phase
from ekiden_transport.errors import StartupError, first_line

logger = logging.getLogger(__name__)

# For each method of `CudaOps` that launches kernels. A check takes a `Trial`, and then the arguments of a real call,
# whose activations show only the widths and types that its own inputs must be like.
CHECKS: dict[str, Callable[..., None]] = {
    "embed": weights.check_embed,
    "multiply": weights.check_matmul,
    "linear_by_head": weights.check_linear_by_head,
    "shrink": adapters.check_shrink,
    "route": weights.check_route,
    "mix_experts": weights.check_experts,
    "add_norm": rowwise.check_add_norm,
    "add_or_multiply": rowwise.check_add_or_multiply,
    "add_parts": ranks.check_add_parts,
    "mix_rows": rowwise.check_mix_rows,
    "allocate_blocks": rowwise.check_copy_blocks,
    "rotate_and_cache": attention.check_rotate_and_cache,
    "attention": attention.check_attention,
    "recur": recurrence.check_recur,
    "sample": sampling.check_sample,
    "processed_logits": sampling.check_processed_logits,
    "score": sampling.check_score,
}
_TUNED = "multiply", "mix_experts"


class Call(NamedTuple):
    """One call of a `CudaOps` method, as recorded in the dry run."""

    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    repeats: list[tuple[Any, ...]]  # The arguments of each call of its kind, such as those of the other layers.

    def check(self, trial: Trial) -> None:
        CHECKS[self.method](trial, *self.arguments, **self.keywords)


class SelfTestingOps(CudaOps):
    """`CudaOps` with a `self_test` that checks each kernel, and takes fallbacks until every check passes."""

    num_runs = 3  # Of each launch, so that a race has a chance to show.

    def self_test(self, exercise: Callable[[], object], max_tokens: int) -> None:
        start_s = time.perf_counter()
        calls = self.list_calls(exercise)
        given = self.fallbacks
        while failure := self._first_failure(calls, max_tokens):
            self._fall_back(failure, given)
        self.launch.forbid_new_kernels()
        logger.info("The kernels passed %d checks in %.2f s, with compiling", len(calls), time.perf_counter() - start_s)
        if self.gpu.has_clock and self.fallbacks.isdisjoint({NO_TUNING, NO_GRAPHS}):
            self._tune(calls, max_tokens)

    def list_calls(self, exercise: Callable[[], object]) -> list[Call]:
        """The distinct calls that `exercise` makes, found by a dry run in which their results are garbage."""
        calls: dict[Hashable, Call] = {}

        def note(method: str, *arguments: Any, **keywords: Any) -> Any:
            result = getattr(type(self), method)(self, *arguments, **keywords)
            # After the calls that it makes itself, so that the innermost check fails first.
            kind = method, _kind((*arguments, *keywords.values()))
            calls.setdefault(kind, Call(method, arguments, keywords, [])).repeats.append(arguments)
            return result

        # The methods are shadowed for this run only, so that serving pays nothing for the recording, and a new kernel
        # needs only its entry in `CHECKS`.
        vars(self).update({method: functools.partial(note, method) for method in CHECKS})
        self.launch.is_dry = True
        try:
            exercise()
        finally:
            self.launch.is_dry = False
            for method in CHECKS:
                delattr(self, method)
        return list(calls.values())

    def list_matmuls(self, calls: list[Call], max_tokens: int) -> Iterator[Matmul]:
        """The uses of the matmul kernel among these calls, but for those by head, which keep their plain tile."""
        for call in calls:
            layers = list({id(each[1]): each[1] for each in call.repeats}.values()) if call.method in _TUNED else []
            if call.method == "mix_experts":
                num_slots = max_tokens * layers[0].routing.num_chosen
                yield Matmul([each.up for each in layers], self._dtype, num_slots, gathers=True)
                yield Matmul([each.down for each in layers], self._dtype, num_slots)
            elif call.method == "multiply" and isinstance(layers[0], PackedLinear):
                dtype = call.arguments[2]
                most_rows = self.most_rows(layers[0], dtype, max_tokens)
                yield Matmul(layers, dtype, most_rows, delta=call.keywords.get("delta"))

    def _tune(self, calls: list[Call], max_tokens: int) -> None:
        trial = Trial(self, max_tokens, self.num_runs)
        try:
            with timed_phase("Chose the matmuls' tiles"), trial.trying("matmul (a tile that tuning tried)"):
                for use in self.list_matmuls(calls, max_tokens):
                    tune(trial, use)
        except CheckFailedError as failure:  # An illegal access or a broken capture, so this process is done for.
            raise RestartNeededError(f"on GPU {self.gpu.index}, {failure}", self.fallbacks | {NO_TUNING}) from failure

    def _first_failure(self, calls: list[Call], max_tokens: int) -> CheckFailedError | None:
        try:
            for call in calls:
                call.check(Trial(self, max_tokens, self.num_runs))
        except CheckFailedError as failure:
            return failure
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise StartupError(f"torch itself failed on GPU {self.gpu.index}: {first_line(error)}") from error
        return None

    def _fall_back(self, failure: CheckFailedError, given: Fallbacks) -> None:
        """Take the first untried fallback that might avoid `failure`. `given` are those that the engine started with.

        Raise `StartupError` if there is none, and `RestartNeededError` if the failure has left the device unusable.
        """
        untried = (each for each in failure.remedies if each not in self.fallbacks)
        remedy = next((each for each in untried if tiles_left(self.fallbacks | {each})), None)
        problem = f"on GPU {self.gpu.index} ({self.gpu.name}), {failure}"
        if remedy is None:
            advice = "try another release of torch and Triton, or --device cpu"
            if isinstance(failure.__cause__, InvarianceError):
                advice += ", or give up the same answer with --no-reproducible"
            raise StartupError(f"the self-test failed: {problem}, and no fallback avoids that; {advice}")
        # A faulty pipeline may be why other variants failed, so they get another chance without it.
        fallbacks = (given if remedy == NO_PIPELINING else self.fallbacks) | {remedy}
        if not self._is_usable():
            raise RestartNeededError(f"{problem}, which has spoiled the CUDA context", fallbacks)
        logger.warning("Falling back to %s: %s", remedy, problem)
        self.use_fallbacks(fallbacks)

    def _is_usable(self) -> bool:
        try:
            self.check_device()
        except RuntimeError:
            return False
        return True


def _kind(value: Any) -> Hashable:
    """A key that is equal for arguments that launch the same kernels.

    Such arguments differ only in their values, in the size of the step, and in where their layer's cache lies.
    """
    if isinstance(value, Batch | Sampling | LayerState):
        return None
    if isinstance(value, LayerKv):
        return value.window_table is None
    if isinstance(value, float):
        return value == 1  # A model may scale each layer by a number of its own.
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:]
    if dataclasses.is_dataclass(value):
        value = tuple(vars(value).values())
    return tuple(map(_kind, value)) if isinstance(value, tuple) else value
