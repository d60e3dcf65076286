"""Describes to the backend how each choice samples. Everything is derived from the request and its tokens so far."""

import hashlib
import itertools
import struct
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden_engine.backends.ops import Ops, Sampling
from ekiden_engine.grammar import Mask
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.messages import SamplingParams

_GREEDY_BELOW = 1e-5
_NO_EDITS = np.empty(0, np.int32), np.empty((0, 3), np.float32)


class Draw(NamedTuple):
    """One choice's next token, after the tokens of `sequence` and then the drafts."""

    sequence: Sequence
    choice: int
    drafts: tuple[int, ...] = ()

    def output(self) -> list[int]:
        return [*self.sequence.token_ids[self.sequence.prompt_len :], *self.drafts]


def describe_sampling(draws: list[Draw], logit_rows: list[int], vocab_size: int, ops: Ops) -> Sampling:
    params = [draw.sequence.request.sampling for draw in draws]
    masks = [_mask(draw, vocab_size) for draw in draws]
    token_ids, edits = zip(*map(_edits, draws, masks), strict=True)
    used_masks = [mask for mask in masks if mask is not None]
    mask_rows = itertools.count()
    arrays = {
        "logit_rows": np.array(logit_rows, np.int32),
        "settings": np.array([_settings(each) for each in params], np.float32),
        "top_k": np.array([max(each.top_k, 0) for each in params], np.int32),
        "noise_keys": np.fromiter(itertools.starmap(_noise_key, draws), np.int64),
        "edit_starts": np.fromiter(itertools.accumulate(map(len, token_ids), initial=0), np.int32),
        "edit_token_ids": np.concatenate(token_ids),
        "edits": np.concatenate(edits),
        "mask_rows": np.array([-1 if mask is None else next(mask_rows) for mask in masks], np.int32),
        "masks": np.array(used_masks, np.int32).reshape(len(used_masks), -(-vocab_size // 32)),
    }
    return Sampling(**{name: ops.upload(torch.from_numpy(array)) for name, array in arrays.items()})


def _mask(draw: Draw, vocab_size: int) -> Mask | None:
    if (sequence := draw.sequence).grammar is not None:
        return sequence.grammar.allowed_after(draw.output())[: -(-vocab_size // 32)]
    if (allowed := sequence.request.sampling.allowed_token_ids) is None:
        return None
    bits = np.zeros(vocab_size + -vocab_size % 32, np.bool_)
    bits[list(allowed)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def _settings(params: SamplingParams) -> tuple[float, float, float]:
    is_greedy = params.temperature < _GREEDY_BELOW or params.top_p == 0
    return 0 if is_greedy else params.temperature, abs(params.min_p), params.top_p  # abs: -0.0 passes validation.


def _noise_key(sequence: Sequence, choice: int, drafts: tuple[int, ...]) -> int:
    """Noise depends on the seed, the choice and the position alone, so a sequence has no random state to carry."""
    seed = sequence.request.sampling.seed
    assert seed is not None
    key = struct.pack(
        "<QQQ", seed % 2**64, sequence.request.first_choice + choice, len(sequence.token_ids) + len(drafts)
    )
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little", signed=True)


def _banned(draw: Draw, mask: Mask | None) -> set[int]:
    """By `min_tokens` and bad words. They give way where the mask allows nothing else."""
    params, output = draw.sequence.request.sampling, draw.output()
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
    if not biases and not is_counted and params.repetition_penalty == 1:
        return _NO_EDITS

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
