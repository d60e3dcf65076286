"""The kernels that choose a token and report logprobs. A task is one choice."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import float32, uint64

from ekiden_engine.backends.cpu.compiler import Floats, Int, Ints, Longs, helper
from ekiden_engine.backends.cpu.sums import add_values, no_sums, total_of
from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import (
    advance,
    exp_nonpositive,
    lane_max,
    largest,
    load,
    load_before,
    splat,
    store,
    where_at_least,
)
from ekiden_engine.backends.ops import EDIT_PASSES, NOISE_ROUNDS, NOISE_STRIDE

_STRIDE = np.uint64(NOISE_STRIDE)
_ROUNDS = tuple((np.uint64(shift), np.uint64(multiplier)) for shift, multiplier in NOISE_ROUNDS)
_BITS_OF_ONE = 0x3F800000
_LEAST_WEIGHT = np.float32(1e-37)


class SampleArguments(NamedTuple):
    """The logits, the fields of `Sampling`, and where the result goes: that of `process`, or that of `sample`."""

    logits: Floats
    logit_stride: Int
    vocab_size: Int
    logit_rows: Ints
    settings: Floats
    top_k: Ints
    noise_keys: Longs
    edit_ranges: Ints
    edit_token_ids: Ints
    edits: Floats
    mask_rows: Ints
    masks: Ints
    mask_stride: Int
    processed: Floats = 0
    processed_stride: Int = 0
    token_ids: Ints = 0


@helper
def _copy_padded(logits: Floats, vocab_size: int, target: Floats) -> bool:
    """Copy to whole vectors, padded with minus infinity. Return whether every logit is finite."""
    check = no_sums()
    for index in range(0, vocab_size, LANES):
        check = add_values(check, load_before(logits, index, vocab_size, 0) * splat(0))
        store(target, index, load_before(logits, index, vocab_size, -math.inf))
    return total_of(check) == 0


@helper
def _find(values: Floats, size: int, wanted: float) -> int:
    """The first index at which `values` holds `wanted`, which must be their maximum."""
    for start in range(0, size, LANES):
        if lane_max(load(values, start)) == wanted:
            for index in range(start, start + LANES):
                if values[index] == wanted:
                    return index
    return 0


@helper
def _measure(weights: Floats, size: int, floor: float, by_count: bool) -> float:
    """The number, or the sum, of the weights that reach `floor`."""
    total = no_sums()
    for index in range(0, size, LANES):
        values = load(weights, index)
        total = add_values(total, where_at_least(values, splat(floor), splat(1) if by_count else values, splat(0)))
    return total_of(total)


@helper
def _raise_floor(weights: Floats, size: int, floor: float, needed: float, by_count: bool) -> float:
    """The highest floor such that the weights that reach it have a count, or a sum, of at least `needed`.

    This is the cut-off of top-k or top-p. Bisecting the bits of a float in [0, 1] is exact, and needs no sort.
    """
    low: Any = np.int64(np.float32(floor).view(np.int32))
    high: Any = _BITS_OF_ONE
    while low < high:
        middle = (low + high + 1) // 2
        if _measure(weights, size, np.int32(middle).view(np.float32), by_count) >= needed:
            low = middle
        else:
            high = middle - 1
    return float32(np.int32(low).view(np.float32))


@helper
def _race(weights: Floats, vocab_size: int, floor: float, key: int) -> int:
    """Draw one of the tokens whose weight reaches `floor`, by the Gumbel-max trick.

    The winner has the largest weight / -log(1 - u). As u <= -log(1 - u), few tokens need the logarithm.
    """
    winner, best = 0, 0.0
    for token_id in range(vocab_size):
        if weights[token_id] >= floor:
            bits = uint64(key) + uint64(token_id) * _STRIDE
            for shift, multiplier in _ROUNDS:
                bits = (bits ^ (bits >> shift)) * multiplier
            uniform = (np.int64(bits >> uint64(12)) + 0.5) * 2.0**-52
            if weights[token_id] > best * uniform:
                score = weights[token_id] / -math.log1p(-uniform)
                if score > best:
                    winner, best = token_id, score
    return winner


@helper
def _copy_edited(a: Any, choice: int, scratch: Floats) -> bool:
    """`_copy_padded`, for a choice's logits with its mask and its edits applied."""
    is_finite = _copy_padded(advance(a.logits, a.logit_rows[choice] * a.logit_stride), a.vocab_size, scratch)
    if a.mask_rows[choice] >= 0:
        mask = advance(a.masks, a.mask_rows[choice] * a.mask_stride)
        for token_id in range(a.vocab_size):
            if not mask[token_id >> 5] >> (token_id & 31) & 1:
                scratch[token_id] = -math.inf
    for each in range(EDIT_PASSES * choice, EDIT_PASSES * (choice + 1)):
        for edit in range(a.edit_ranges[2 * each], a.edit_ranges[2 * each + 1]):
            token_id, repetition = a.edit_token_ids[edit], a.edits[3 * edit + 1]
            biased = scratch[token_id] + a.edits[3 * edit]
            if repetition != 1:  # This branch can be predicted, unlike the one on the sign.
                biased = biased / repetition if biased > 0 else biased * repetition
            scratch[token_id] = biased - a.edits[3 * edit + 2]
    return is_finite


@helper
def _weigh(a: Any, choice: int, logits: Floats, size: int, peak: float, weights: Floats) -> float:
    """Write each token's weight, which is 1 for the likeliest, and return the least weight that is kept."""
    temperature, floor, top_p = a.settings[3 * choice], a.settings[3 * choice + 1], a.settings[3 * choice + 2]
    for index in range(0, size, LANES):
        store(weights, index, exp_nonpositive((load(logits, index) - splat(peak)) / splat(temperature)))
    if a.top_k[choice] > 0:
        floor = _raise_floor(weights, size, floor, float32(a.top_k[choice]), True)
    if top_p < 1:
        floor = _raise_floor(weights, size, floor, top_p * _measure(weights, size, floor, False), False)
    return floor


def sample(arguments: Any, choice: int, scratch: Floats) -> None:
    """Draw one choice's token as `Sampling` describes, or -1 if its logits are not finite."""
    a = arguments[0]
    size = a.vocab_size + -a.vocab_size % LANES
    is_finite = _copy_edited(a, choice, scratch)
    peak = largest(scratch, 0, size)
    if not (is_finite and math.isfinite(peak)):
        a.token_ids[choice] = -1
    elif a.settings[3 * choice] == 0:
        a.token_ids[choice] = _find(scratch, size, peak)
    else:
        floor = _weigh(a, choice, scratch, size, peak, scratch)
        a.token_ids[choice] = _race(scratch, a.vocab_size, floor, a.noise_keys[choice])


def process(arguments: Any, choice: int, scratch: Floats) -> None:
    """Write one choice's row of `Ops.processed_logits`. It finds the cut-off with the very sums that `sample` does."""
    a = arguments[0]
    size = a.vocab_size + -a.vocab_size % LANES
    logits, temperature = advance(a.processed, choice * a.processed_stride), a.settings[3 * choice]
    is_finite = _copy_edited(a, choice, logits)
    peak = largest(logits, 0, size)
    if temperature == 0 or not (is_finite and math.isfinite(peak)):
        return
    floor = _weigh(a, choice, logits, size, peak, scratch)
    if 0 < a.top_k[choice] < a.vocab_size:  # The weights of the least likely are all 0, and would tie at the cut-off.
        floor = max(floor, _LEAST_WEIGHT)
    for index in range(0, size, LANES):
        scaled = (load(logits, index) - splat(peak)) / splat(temperature)
        store(logits, index, where_at_least(load(scratch, index), splat(floor), scaled, splat(-math.inf)))


class ScoreArguments(NamedTuple):
    """The arguments of `score`. The last four are the fields of `Scores`, which it fills."""

    logits: Floats
    logit_stride: Int
    vocab_size: Int
    logit_rows: Ints
    token_ids: Ints
    k: Int
    logprobs: Floats
    ranks: Ints
    top_token_ids: Ints
    top_logprobs: Floats


def score(arguments: Any, choice: int, scratch: Floats) -> None:
    """Write the logprob and rank of one choice's token, and the `k` likeliest tokens with their logprobs."""
    a = arguments[0]
    size = a.vocab_size + -a.vocab_size % LANES
    _copy_padded(advance(a.logits, a.logit_rows[choice] * a.logit_stride), a.vocab_size, scratch)
    peak, own = largest(scratch, 0, size), scratch[max(0, a.token_ids[choice])]
    total, likelier = no_sums(), no_sums()
    for index in range(0, size, LANES):
        logits = load(scratch, index)
        total = add_values(total, exp_nonpositive(logits - splat(peak)))
        likelier = add_values(likelier, where_at_least(splat(own), logits, splat(0), splat(1)))
    log_total = float32(math.log(np.float64(total_of(total))))
    a.logprobs[choice] = own - peak - log_total
    a.ranks[choice] = 1 + int(total_of(likelier))

    top_ids, top = advance(a.top_token_ids, choice * a.k), advance(a.top_logprobs, choice * a.k)
    for place in range(a.k):
        top_ids[place], top[place] = 0, -math.inf
    for token_id in range(a.vocab_size if a.k else 0):
        place = a.k
        while place > 0 and scratch[token_id] > top[place - 1]:
            place -= 1
        if place < a.k:
            for later in range(a.k - 1, place, -1):
                top_ids[later], top[later] = top_ids[later - 1], top[later - 1]
            top_ids[place], top[place] = token_id, scratch[token_id]
    for place in range(a.k):
        top[place] = top[place] - peak - log_total
