"""The split sampler's two kernels that choose a token. `groups.py` says what depths and limits are.

A draw is a race: each token's merit is its weight over its noise, and the kept token with the most merit wins.

Top-p needs no search for its cut-off. It keeps a token if those above it weigh less than p of the total, so it is
enough to test the winner. If that fails, the race is run again among the tokens above it. The noise stays the same, so
this finds the very token that cutting first would. It takes 1 + log(1 / p) races on average.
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
from ekiden_engine.backends.cuda.sampling.groups import (
    Row,
    depth_of,
    list_groups,
    read_listed,
    top_k_limit,
    weight_at,
    weight_within,
)

# A choice's summaries have these planes, each with a number for every group. Weights and merits are relative to the
# group's own peak. Its favourite is its token with the most merit.
NUM_PLANES = 4
_PEAKS, _WEIGHTS, _FAVOURITE_MERITS, _FAVOURITE_LOGITS, _NUM_PLANES = map(tl.constexpr, range(NUM_PLANES + 1))
_DEEPEST_FINITE = tl.constexpr(0x7F7FFFFF)
_MERIT_MARGIN = tl.constexpr(0.999)  # A summary's merit is rounded otherwise than its token's, by far less than this.


@triton.jit(do_not_specialize=["is_copy"])
def summarize_for_choice(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    settings: tl.tensor,
    top_ks: tl.tensor,
    noise_keys: tl.tensor,
    summaries: tl.tensor,
    is_copy: tl.tensor,
    vocab_size: tl.tensor,
    group: tl.constexpr,
    max_groups: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Summarise `block` groups of a choice's logits. A choice that is greedy or has a top-k needs only their peaks."""
    choice, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    token_ids = groups[:, None] * group + tl.arange(0, group)[None, :]
    temperature, top_k = tl.load(settings + 3 * choice), tl.load(top_ks + choice)
    values = load_logits(_find_logits(logits, logit_rows, choice, is_copy, vocab_size), token_ids, vocab_size)
    peaks = tl.max(nan_as_infinity(values), 1)
    places = summaries + choice * _NUM_PLANES * max_groups + groups
    tl.store(places + _PEAKS * max_groups, peaks)
    if (temperature > 0) & ~_cuts(top_k, vocab_size):
        finite_peaks = tl.where(peaks == -float("inf"), 0.0, peaks)
        weights = tl.exp((values - finite_peaks[:, None]) * _coldness(temperature))
        merits = weights / exponential_noise(tl.load(noise_keys + choice), token_ids)
        best = tl.max(merits, 1)
        favourites = tl.max(tl.where(merits == best[:, None], values, -float("inf")), 1)
        tl.store(places + _WEIGHTS * max_groups, tl.sum(weights, 1))
        tl.store(places + _FAVOURITE_MERITS * max_groups, best)
        tl.store(places + _FAVOURITE_LOGITS * max_groups, favourites)


@triton.jit(do_not_specialize=["is_copy"])
def choose_from_summaries(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    settings: tl.tensor,
    top_ks: tl.tensor,
    noise_keys: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    token_ids: tl.tensor,
    is_copy: tl.tensor,
    vocab_size: tl.tensor,
    group: tl.constexpr,
    max_groups: tl.constexpr,
    block: tl.constexpr,
    race_block: tl.constexpr,
) -> None:
    """Draw each choice's token, or -1 if its logits have no finite maximum."""
    choice, groups = tl.program_id(0).to(tl.int64), tl.arange(0, max_groups)
    own_logits = _find_logits(logits, logit_rows, choice, is_copy, vocab_size)
    temperature = tl.load(settings + 3 * choice)
    places, is_group = summaries + choice * _NUM_PLANES * max_groups + groups, groups < tl.cdiv(vocab_size, group)
    peaks = tl.load(places + _PEAKS * max_groups, is_group, -float("inf"))
    peak, peak_group = first_largest(peaks, groups)
    if tl.abs(peak) == float("inf"):
        winner = tl.full((), -1, tl.int32)
    elif temperature > 0:
        row = Row(own_logits, vocab_size, peak, _coldness(temperature), lists + choice * max_groups)
        min_p, top_p = tl.load(settings + 3 * choice + 1), tl.load(settings + 3 * choice + 2)
        top_k, key = tl.load(top_ks + choice), tl.load(noise_keys + choice)
        group_depths, has_top_k = depth_of(row, peaks), _cuts(top_k, vocab_size)
        limit = tl.minimum(tl.abs(tl.log(min_p) / row.coldness).to(tl.int32, bitcast=True), _DEEPEST_FINITE)
        if has_top_k:
            limit = top_k_limit(row, group_depths, limit, top_k, group, block)

        is_summarized, scales = is_group & ~has_top_k, weight_at(row, group_depths)
        merits = scales * tl.load(places + _FAVOURITE_MERITS * max_groups, is_summarized, 0.0)
        favourites = depth_of(row, tl.load(places + _FAVOURITE_LOGITS * max_groups, is_summarized, -float("inf")))
        winner, depth = _race(row, group_depths, merits, favourites, limit, key, group, race_block)
        if (top_p < 1) & (depth > 0):  # Top-p always keeps the likeliest token.
            if has_top_k | (min_p > 0):
                total = weight_within(row, group_depths, limit, group, block)
            else:
                total = tl.sum(scales * tl.load(places + _WEIGHTS * max_groups, is_group, 0.0))
            while depth > 0:
                if weight_within(row, group_depths, depth - 1, group, block) >= top_p * total:
                    winner, depth = _race(row, group_depths, merits, favourites, depth - 1, key, group, race_block)
                else:
                    depth = tl.zeros((), tl.int32)  # The winner stands, and Triton has no `break`.
    else:
        members = peak_group * group + tl.arange(0, group)
        winner = tl.min(tl.where(load_logits(own_logits, members, vocab_size) == peak, members, vocab_size))
    tl.store(token_ids + choice, winner)


@triton.jit
def _race(
    row: Row,
    group_depths: tl.tensor,
    favourite_merits: tl.tensor,
    favourite_depths: tl.tensor,
    limit: tl.tensor,
    key: tl.tensor,
    group: tl.constexpr,
    block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The id and depth of the token with the most merit among those within `limit`.

    The best favourite within the limit sets a merit to beat, and a group whose own favourite has less is not read.
    """
    to_beat = tl.max(tl.where(favourite_depths <= limit, favourite_merits, 0.0)) * _MERIT_MARGIN
    num_listed = list_groups(row, (group_depths <= limit) & (favourite_merits >= to_beat))
    best, best_ids = tl.zeros((block, group), tl.float32), tl.zeros((block, group), tl.int32)
    for start in range(0, num_listed, block):
        token_ids, depths = read_listed(row, start, num_listed, group, block)
        merits = weight_at(row, depths) / exponential_noise(key, token_ids)
        is_better = (depths <= limit) & (merits > best)
        best, best_ids = tl.where(is_better, merits, best), tl.where(is_better, token_ids, best_ids)
    _best, winner = first_largest(best, best_ids)
    # The bound makes top-p's loop end, whatever the numbers.
    return winner, tl.minimum(depth_of(row, tl.load(row.logits + winner)), limit)


@triton.jit
def _find_logits(
    logits: tl.tensor, logit_rows: tl.tensor, choice: tl.tensor, is_copy: tl.tensor, vocab_size: tl.tensor
) -> tl.tensor:
    """Where a choice's logits start. An edited copy has a row for each choice."""
    return logits + tl.where(is_copy != 0, choice, tl.load(logit_rows + choice).to(tl.int64)) * vocab_size


@triton.jit
def _cuts(top_k: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    return (top_k > 0) & (top_k < vocab_size)


@triton.jit
def _coldness(temperature: tl.tensor) -> tl.tensor:
    return tl.maximum(1 / temperature, LEAST_COLDNESS)
