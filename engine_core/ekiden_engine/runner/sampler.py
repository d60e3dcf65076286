"""Describes to the backend how each choice samples. Everything is derived from the request and its tokens so far."""

import functools
import hashlib
import struct
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from ekiden_engine.backends.ops import NOISE_ROUNDS, NOISE_STRIDE, Ops, Sampling
from ekiden_engine.grammar import Mask
from ekiden_engine.rounding import ceil_div
from ekiden_engine.runner.errors import row_error
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.errors import EkidenError
from ekiden_transport.protocol.messages import SamplingParams

_GREEDY_BELOW = 1e-5
_NO_EDITS = np.empty(0, np.int32), np.empty((0, 3), np.float32)


class Draw(Struct):
    """One choice's next token, after the tokens of `sequence` and then the drafts."""

    sequence: Sequence
    choice: int
    drafts: tuple[int, ...] = ()

    def output(self) -> list[int]:
        """The tokens between the prompt and this one."""
        return [*self.sequence.output_token_ids, *self.drafts]


class _Described(NamedTuple):
    """A `Sampling`, and what it was made from."""

    params: list[SamplingParams]
    logit_rows: list[int]
    sampling: Sampling


class Sampler:
    """Makes the `Sampling` of each step.

    Most steps have the draws of the step before, and then at most their noise is new.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._reusable: _Described | None = None

    def describe(
        self, draws: list[Draw], logit_rows: list[int], vocab_size: int
    ) -> tuple[Sampling, dict[int, EkidenError]]:
        """How to make these draws, and by index, the error of each whose mask could not be computed.

        Such a draw is made without a mask, so that the others need not wait, and its token must not be used.
        """
        params = [draw.sequence.request.sampling for draw in draws]
        last = self._reusable
        if last is not None and last.params == params and last.logit_rows == logit_rows:
            if all(map(_is_greedy, params)):
                return last.sampling, {}
            return replace(last.sampling, noise_keys=self._ops.upload(torch.from_numpy(_noise_keys(draws)))), {}
        masks, errors = _masks(draws, vocab_size)
        sampling = _describe(draws, params, logit_rows, masks, vocab_size, self._ops)
        follows_tokens = any(draw.sequence.edits_logits or draw.sequence.grammar is not None for draw in draws)
        self._reusable = None if follows_tokens or errors else _Described(params, logit_rows, sampling)
        return sampling, errors


def _is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _GREEDY_BELOW or params.top_p == 0


def _describe(
    draws: list[Draw],
    params: list[SamplingParams],
    logit_rows: list[int],
    masks: dict[int, Mask],
    vocab_size: int,
    ops: Ops,
) -> Sampling:
    edits = {index: _edits(draw, masks.get(index)) for index, draw in enumerate(draws) if draw.sequence.edits_logits}
    mask_rows = np.full(len(draws), -1, np.int32)
    edit_counts = np.zeros(len(draws) + 1, np.int32)
    for row, index in enumerate(masks):
        mask_rows[index] = row
    for index, (token_ids, _) in edits.items():
        edit_counts[index + 1] = len(token_ids)
    edit_token_ids, edit_values = map(np.concatenate, zip(_NO_EDITS, *edits.values(), strict=True))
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
        "edit_starts": edit_counts.cumsum(dtype=np.int32),
        "edit_token_ids": edit_token_ids,
        "edits": edit_values,
        "mask_rows": mask_rows,
        "masks": np.array(list(masks.values()), np.int32).reshape(len(masks), ceil_div(vocab_size, 32)),
    }
    return Sampling(**{name: ops.upload(torch.from_numpy(array)) for name, array in arrays.items()})


def _masks(draws: list[Draw], vocab_size: int) -> tuple[dict[int, Mask], dict[int, EkidenError]]:
    """By index: the mask of each draw that has one, or else what went wrong in computing it."""
    masks, errors = {}, {}
    for index, draw in enumerate(draws):
        sequence = draw.sequence
        if sequence.grammar is None and sequence.request.sampling.allowed_token_ids is None:
            continue
        try:
            masks[index] = _mask(draw, vocab_size)
        except Exception as error:
            errors[index] = row_error(sequence, error)
    return masks, errors


def _mask(draw: Draw, vocab_size: int) -> Mask:
    sequence = draw.sequence
    if sequence.grammar is not None:
        return sequence.grammar.allowed_after(draw.output())[: ceil_div(vocab_size, 32)]
    bits = np.zeros(vocab_size + -vocab_size % 32, np.bool_)
    bits[list(sequence.request.sampling.allowed_token_ids or ())] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _noise_keys(draws: list[Draw]) -> NDArray[np.int64]:
    """Each draw's key. It depends on the seed, the choice and the position alone, so there is no state to carry."""
    streams = [
        _stream_key(each.sequence.request.sampling.seed, each.sequence.request.first_choice + each.choice)
        for each in draws
    ]
    positions = [len(each.sequence.token_ids) + len(each.drafts) for each in draws]
    keys = np.array(streams, np.uint64) + np.array(positions, np.uint64) * np.uint64(NOISE_STRIDE)
    for shift, multiplier in NOISE_ROUNDS:
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(multiplier)
    return keys.view(np.int64)


@functools.lru_cache(1 << 14)
def _stream_key(seed: int, choice: int) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("<QQ", seed % 2**64, choice), digest_size=8).digest(), "little")


def _banned(draw: Draw, mask: Mask | None) -> set[int]:
    """The tokens that `min_tokens` and bad words forbid. They give way where the mask allows nothing else."""
    params = draw.sequence.request.sampling
    output = draw.output()
    banned = set(draw.sequence.stop_token_ids) if len(output) < params.min_tokens else set()
    for *start, last in params.bad_words_token_ids:
        if len(start) <= len(output) and output[len(output) - len(start) :] == start:
            banned.add(last)
    if banned and mask is not None:
        num_lost = sum(int(mask[token_id // 32]) >> token_id % 32 & 1 for token_id in banned)
        if num_lost == np.bitwise_count(mask.view(np.uint32)).sum():
            return set()
    return banned


def _edits(draw: Draw, mask: Mask | None) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The tokens whose logits change, and a (bias, repetition, penalty) for each."""
    params = draw.sequence.request.sampling
    biases = params.logit_bias
    if params.min_tokens or params.bad_words_token_ids:
        biases = biases | dict.fromkeys(_banned(draw, mask), -np.inf)
    is_counted = params.presence_penalty != 0 or params.frequency_penalty != 0
    biased = np.fromiter(biases, np.int32)
    # The repetition penalty covers the prompt too; the other two only the output.
    seen = np.array([*draw.sequence.token_ids, *draw.drafts] if params.repetition_penalty != 1 else [], np.int32)
    output = np.array(draw.output() if is_counted else [], np.int32)
    generated, counts = np.unique(output, return_counts=True)
    token_ids = np.unique(np.concatenate([biased, seen, generated]))
    edits = np.tile(np.array([0, 1, 0], np.float32), (len(token_ids), 1))
    edits[token_ids.searchsorted(biased), 0] = list(biases.values())
    edits[token_ids.searchsorted(seen), 1] = params.repetition_penalty
    edits[token_ids.searchsorted(generated), 2] = params.frequency_penalty * counts + params.presence_penalty
    return token_ids, edits
