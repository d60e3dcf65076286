"""The plain kernels that choose a token and report logprobs, for the fallback `no-split-sampler`.

Processed logprobs always take `temper_and_cut` from here.

One program reads one choice's whole vocabulary. Each of its lanes sums in token order, and the lanes are then folded.
"""

import triton
import triton.language as tl

from ekiden_engine.backends.cuda.sampling.common import (
    LEAST_COLDNESS,
    exponential_noise,
    first_largest,
    load_logits,
    nan_as_infinity,
)

_BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit
def _next_likeliest(
    row: tl.tensor, vocab_size: tl.tensor, last: tl.tensor, last_id: tl.tensor, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logit and token that follow (last, last_id), by falling logit and then rising id. NaN counts as infinity."""
    best, best_ids = tl.full((block,), -float("inf"), tl.float32), tl.zeros((block,), tl.int32)
    for start in range(0, vocab_size, block):
        index = start + tl.arange(0, block)
        values = nan_as_infinity(load_logits(row, index, vocab_size))
        is_better = (values > best) & ((values < last) | ((values == last) & (index > last_id)))
        best, best_ids = tl.where(is_better, values, best), tl.where(is_better, index, best_ids)
    return first_largest(best, best_ids)


@triton.jit
def _likeliest(row: tl.tensor, vocab_size: tl.tensor, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return _next_likeliest(row, vocab_size, tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32), block)


@triton.jit
def _measure(
    row: tl.tensor,
    vocab_size: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    bits: tl.tensor,
    gap: tl.tensor,
    by_count: tl.constexpr,
    block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number, or the sum, of the weights that reach each of three floors: `bits` and two more, `gap` apart."""
    first, second, third = (
        tl.zeros((block,), tl.float32),
        tl.zeros((block,), tl.float32),
        tl.zeros((block,), tl.float32),
    )
    for start in range(0, vocab_size, block):
        index = start + tl.arange(0, block)
        weights = tl.exp((load_logits(row, index, vocab_size) - peak) * coldness)
        amounts = (index < vocab_size).to(tl.float32) if by_count else weights
        excess = weights.to(tl.int32, bitcast=True) - bits  # Floats that are not negative are ordered as their bits.
        first += tl.where(excess >= 0, amounts, 0.0)
        second += tl.where(excess >= gap, amounts, 0.0)
        third += tl.where(excess >= 2 * gap, amounts, 0.0)
    return tl.sum(first), tl.sum(second), tl.sum(third)


@triton.jit
def _raise_floor(
    row: tl.tensor,
    vocab_size: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    floor: tl.tensor,
    needed: tl.tensor,
    by_count: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The bits of the highest floor such that the weights that reach it have a count, or a sum, of at least `needed`.

    This is the cut-off of top-k or top-p. A search over the bits is exact, and needs no sort. `coldness` is 1 /
    temperature.
    """
    span = _BITS_OF_ONE + 1 - floor
    while span > 1:
        gap = tl.cdiv(span, 4)
        first, second, third = _measure(row, vocab_size, peak, coldness, floor + gap, gap, by_count, block)
        floor += gap * (
            (first >= needed).to(tl.int32) + (second >= needed).to(tl.int32) + (third >= needed).to(tl.int32)
        )
        span = gap
    return floor


@triton.jit
def _find_floor(
    row: tl.tensor,
    vocab_size: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    settings: tl.tensor,
    top_k: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """The bits of the least weight that min-p, top-k and top-p all keep. `settings` are this choice's."""
    floor, top_p = tl.load(settings + 1).to(tl.int32, bitcast=True), tl.load(settings + 2)
    if top_k > 0:
        floor = _raise_floor(row, vocab_size, peak, coldness, floor, top_k.to(tl.float32), True, block)
    if top_p < 1:
        total, _second, _third = _measure(row, vocab_size, peak, coldness, floor, floor, False, block)
        floor = _raise_floor(row, vocab_size, peak, coldness, floor, top_p * total, False, block)
    return floor


@triton.jit
def choose(
    edited: tl.tensor,
    settings: tl.tensor,
    top_ks: tl.tensor,
    noise_keys: tl.tensor,
    token_ids: tl.tensor,
    vocab_size: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Draw each choice's token from its edited logits, or -1 if they have no finite maximum."""
    choice = tl.program_id(0).to(tl.int64)
    row, temperature = edited + choice * vocab_size, tl.load(settings + 3 * choice)
    peak, winner = _likeliest(row, vocab_size, block)
    if tl.abs(peak) == float("inf"):
        winner = tl.full((), -1, tl.int32)
    elif temperature > 0:
        coldness, key = 1 / temperature, tl.load(noise_keys + choice)
        floor = _find_floor(row, vocab_size, peak, coldness, settings + 3 * choice, tl.load(top_ks + choice), block)
        # Gumbel-max, as the largest weight / noise.
        best, best_ids = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.int32)
        for start in range(0, vocab_size, block):
            index = start + tl.arange(0, block)
            weights = tl.exp((load_logits(row, index, vocab_size) - peak) * coldness)
            scores = weights / exponential_noise(key, index)
            is_better = (weights.to(tl.int32, bitcast=True) >= floor) & (scores > best)
            best, best_ids = tl.where(is_better, scores, best), tl.where(is_better, index, best_ids)
        _best, winner = first_largest(best, best_ids)
    tl.store(token_ids + choice, winner)


@triton.jit
def temper_and_cut(
    edited: tl.tensor,
    settings: tl.tensor,
    top_ks: tl.tensor,
    token_ids: tl.tensor,
    vocab_size: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Divide each choice's edited logits by its temperature, in place, and rule out the tokens that it cannot draw."""
    choice = tl.program_id(0).to(tl.int64)
    row, temperature, drawn = edited + choice * vocab_size, tl.load(settings + 3 * choice), tl.load(token_ids + choice)
    if (temperature > 0) & (drawn >= 0):
        peak, _token_id = _likeliest(row, vocab_size, block)
        coldness = tl.maximum(1 / temperature, LEAST_COLDNESS)
        floor = _find_floor(row, vocab_size, peak, coldness, settings + 3 * choice, tl.load(top_ks + choice), block)
        own = tl.load(row + drawn)  # The split sampler rounds otherwise, and may have kept one token more.
        tl.debug_barrier()  # Every thread must have read it before any is overwritten.
        for start in range(0, vocab_size, block):
            index = start + tl.arange(0, block)
            values = load_logits(row, index, vocab_size)
            tempered = (values - peak) * coldness
            is_kept = (tl.exp(tempered).to(tl.int32, bitcast=True) >= floor) | (values >= own)
            tl.store(row + index, tl.where(is_kept, tempered, -float("inf")), index < vocab_size)


@triton.jit(do_not_specialize=["k"])
def score(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_token_ids: tl.tensor,
    top_logprobs: tl.tensor,
    vocab_size: tl.tensor,
    k: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Write the logprob and rank of each choice's token, and the `k` likeliest tokens with their logprobs."""
    choice = tl.program_id(0)
    row = logits + tl.load(logit_rows + choice).to(tl.int64) * vocab_size
    own = tl.load(row + tl.maximum(tl.load(token_ids + choice), 0))
    peak, top_id = _likeliest(row, vocab_size, block)
    totals, likelier = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.int32)
    for start in range(0, vocab_size, block):
        values = load_logits(row, start + tl.arange(0, block), vocab_size)
        totals += tl.exp(values - peak)
        likelier += (values > own).to(tl.int32)
    log_total = tl.log(tl.sum(totals))
    tl.store(logprobs + choice, own - peak - log_total)
    tl.store(ranks + choice, 1 + tl.sum(likelier))
    top = peak
    for place in range(k):
        tl.store(top_token_ids + choice * k + place, top_id)
        tl.store(top_logprobs + choice * k + place, top - peak - log_total)
        if place + 1 < k:
            top, top_id = _next_likeliest(row, vocab_size, top, top_id, block)
