"""Describes to the backend how each choice samples. Everything is derived from the request and its tokens so far."""

import functools
import hashlib
import struct
import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from ekiden_engine.backends.ops import NOISE_ROUNDS, NOISE_STRIDE, Ops, Sampling
from ekiden_engine.grammar import Mask
from ekiden_engine.rounding import ceil_div
from ekiden_engine.runner.edits import Passes, bans, penalties, tabulate
from ekiden_engine.runner.errors import row_error
from ekiden_engine.scheduling.plan import RowResult
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_engine.scheduling.token_rules import TokenRules
from ekiden_transport.protocol.messages import SamplingParams

_GREEDY_BELOW = 1e-5
_MASK_TIME_PER_STEP_S = 0.06


class Draw(Struct, gc=False):
    """One choice's next token, after the tokens of `sequence` and then the drafts."""

    sequence: Sequence
    choice: int
    drafts: tuple[int, ...]
    result: RowResult  # Its row's.


class _Described(NamedTuple):
    """A `Sampling`, and what it was made from."""

    params: list[SamplingParams]
    rules: list[TokenRules]
    logit_rows: list[int]
    sampling: Sampling


class Sampler:
    """Makes the `Sampling` of each step.

    Most steps have the draws of the step before, and then at most their noise is new.
    """

    def __init__(self, ops: Ops, processes_logprobs: bool = False) -> None:
        self.processes_logprobs = processes_logprobs  # Whether they are those of the distribution that is drawn from.
        self._ops = ops
        self._reusable: _Described | None = None
        self._mask_time_s = 0.0

    def start_step(self) -> None:
        """Renew the time that grammars' masks may take. The draws that it does not reach are put off."""
        self._mask_time_s = 0.0

    def describe(self, draws: list[Draw], logit_rows: list[int], vocab_size: int) -> Sampling:
        """How to make these draws.

        One whose mask fails or is put off is made without it, so that the others need not wait. Its result then says
        that its token must not be used.
        """
        params = [draw.sequence.request.sampling for draw in draws]
        rules = [draw.sequence.request.rules for draw in draws]
        last = self._reusable
        if last is not None and last.params == params and last.rules == rules and last.logit_rows == logit_rows:
            if all(map(_is_greedy, params)):
                return last.sampling
            return replace(last.sampling, noise_keys=self._ops.upload(torch.from_numpy(_noise_keys(draws))))
        masks = [self._mask(draw, vocab_size) for draw in draws]
        sampling = _describe(draws, params, logit_rows, masks, vocab_size, self._ops)
        follows_tokens = any(draw.sequence.edits_logits or draw.sequence.grammar is not None for draw in draws)
        self._reusable = None if follows_tokens else _Described(params, rules, logit_rows, sampling)
        return sampling

    def _mask(self, draw: Draw, vocab_size: int) -> Mask | None:
        sequence = draw.sequence
        if sequence.grammar is None:
            return sequence.request.rules.allowed
        has_time = self._mask_time_s < _MASK_TIME_PER_STEP_S
        start_s = time.thread_time()
        try:
            mask = sequence.grammar.allowed_after(sequence.output_token_ids, draw.drafts, has_time)
        except Exception as error:
            draw.result.error = row_error(sequence, error)
            return None
        finally:
            self._mask_time_s += time.thread_time() - start_s
        if mask is None:
            draw.result.is_put_off = True
            return None
        return mask[: ceil_div(vocab_size, 32)]


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _GREEDY_BELOW or params.top_p == 0


def _describe(
    draws: list[Draw],
    params: list[SamplingParams],
    logit_rows: list[int],
    masks: list[Mask | None],
    vocab_size: int,
    ops: Ops,
) -> Sampling:
    edits = {
        index: _edits(draw, masks[index])
        for index, draw in enumerate(draws)
        if draw.sequence.edits_logits or draw.sequence.request.rules.bias
    }
    masked = {index: mask for index, mask in enumerate(masks) if mask is not None}
    mask_rows = np.full(len(draws), -1, np.int32)
    for row, index in enumerate(masked):
        mask_rows[index] = row
    settings = [
        value
        for each in params
        for value in (
            0.0 if _is_greedy(each) else each.temperature,
            each.min_p or 0.0,  # -0.0 passes validation.
            each.top_p,
        )
    ]
    arrays = {
        "logit_rows": np.array(logit_rows, np.int32),
        "settings": np.array(settings, np.float32).reshape(-1, 3),
        "top_k": np.array([each.top_k if each.top_k > 0 else 0 for each in params], np.int32),
        "noise_keys": _noise_keys(draws),
        **tabulate(edits, len(draws))._asdict(),
        "mask_rows": mask_rows,
        "masks": np.array(list(masked.values()), np.int32).reshape(len(masked), ceil_div(vocab_size, 32)),
    }
    return Sampling(**{name: ops.upload(torch.from_numpy(array)) for name, array in arrays.items()})


def _edits(draw: Draw, mask: Mask | None) -> Passes:
    """How the draw's logits change."""
    sequence = draw.sequence
    on_prompt, on_output = penalties(sequence, draw.drafts)
    return Passes(sequence.request.rules.bias, on_prompt, on_output, bans(sequence, draw.drafts, mask))


def _noise_keys(draws: list[Draw]) -> NDArray[np.int64]:
    """Each draw's key. It depends on the seed, the choice and the position alone, so there is no state to carry."""
    streams = [
        _stream_key(each.sequence.request.sampling.seed, each.sequence.request.first_choice + each.choice)
        for each in draws
    ]
    positions = [each.sequence.num_tokens + len(each.drafts) for each in draws]
    keys = np.array(streams, np.uint64) + np.array(positions, np.uint64) * np.uint64(NOISE_STRIDE)
    for shift, multiplier in NOISE_ROUNDS:
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(multiplier)
    return keys.view(np.int64)


@functools.lru_cache(1 << 14)
def _stream_key(seed: int, choice: int) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("<QQ", seed % 2**64, choice), digest_size=8).digest(), "little")
