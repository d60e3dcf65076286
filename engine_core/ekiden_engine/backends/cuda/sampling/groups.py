"""How the program that draws a choice's token reads only some groups of its logits, and finds cut-offs in them.

A token's depth is how far its logit lies below the choice's largest, the peak. A group's depth is that of its likeliest
token. Depths are kept as the bits of their floats, which have the same order, so `depth - 1` is the next one up.
Min-p, top-k and top-p each keep the tokens up to some depth, which is called the limit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_COUNT_BITS = tl.constexpr(21)  # Three counts of tokens share an int64, so that one reduction adds them all.
_COUNT_MASK = tl.constexpr(2**21 - 1)
LARGEST_VOCAB = _COUNT_MASK.value // 2  # Its padding may be counted too.


class Row(NamedTuple):
    """One choice's logits, and what is needed to weigh them."""

    logits: tl.tensor
    vocab_size: tl.tensor
    peak: tl.tensor
    coldness: tl.tensor  # 1 / temperature
    listed: tl.tensor  # Scratch memory for the numbers of the groups to read.


@triton.jit
def depth_of(row: Row, logits: tl.tensor) -> tl.tensor:
    return tl.abs(row.peak - logits).to(tl.int32, bitcast=True)  # The difference of two zeros can be -0.


@triton.jit
def weight_at(row: Row, depths: tl.tensor) -> tl.tensor:
    """The probability of a token at each depth, as a share of the likeliest token's."""
    return tl.exp(-depths.to(tl.float32, bitcast=True) * row.coldness)


@triton.jit
def list_groups(row: Row, is_wanted: tl.tensor) -> tl.tensor:
    """Replace the row's list with the numbers of the wanted groups, ascending. Return how many there are."""
    flags = is_wanted.to(tl.int32)
    places = tl.cumsum(flags, 0) - 1
    tl.debug_barrier()  # Other threads may still be reading the last list.
    tl.store(row.listed + places, tl.arange(0, is_wanted.shape[0]), is_wanted)
    tl.debug_barrier()  # Each thread goes on to read what others wrote.
    return tl.sum(flags)


@triton.jit
def read_listed(
    row: Row, start: tl.tensor, num_listed: tl.tensor, group: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The [block, group] ids and depths of the listed groups' tokens from `start` on. Padding is infinitely deep."""
    places = start + tl.arange(0, block)[:, None]
    is_listed = places < num_listed
    token_ids = tl.load(row.listed + places, is_listed, 0) * group + tl.arange(0, group)[None, :]
    logits = tl.load(row.logits + token_ids, is_listed & (token_ids < row.vocab_size), -float("inf"))
    return token_ids, depth_of(row, logits)


@triton.jit
def weight_within(
    row: Row, group_depths: tl.tensor, limit: tl.tensor, group: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """The total weight of the tokens within `limit`.

    Each `block` listed groups are folded, and then added in order. So the order follows from this row's logits alone.
    """
    num_listed = list_groups(row, group_depths <= limit)
    total = tl.zeros((), tl.float32)
    for start in range(0, num_listed, block):
        _token_ids, depths = read_listed(row, start, num_listed, group, block)
        total += tl.sum(tl.where(depths <= limit, weight_at(row, depths), 0.0))
    return total


@triton.jit
def top_k_limit(
    row: Row, group_depths: tl.tensor, limit: tl.tensor, k: tl.tensor, group: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """Tighten `limit` until it keeps only the `k` likeliest tokens, and any that tie with the last of them.

    A limit that keeps k groups keeps at least k tokens. So a rough search of the groups comes first, and the exact
    search reads only the groups that it leaves.
    """
    too_tight = tl.full((), -1, tl.int32)
    while limit - too_tight > 1:
        counts = _count_at_quarters(group_depths, too_tight, limit)
        too_tight, limit = _keep_quarter(counts, too_tight, limit, k, k + k // 2)

    num_listed = list_groups(row, group_depths <= limit)
    too_tight = tl.full((), -1, tl.int32)
    while limit - too_tight > 1:
        counts = tl.zeros((), tl.int64)
        for start in range(0, num_listed, block):
            _token_ids, depths = read_listed(row, start, num_listed, group, block)
            counts += _count_at_quarters(depths, too_tight, limit)
        too_tight, limit = _keep_quarter(counts, too_tight, limit, k, k)
    return limit


@triton.jit
def _count_at_quarters(depths: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """How many depths are within one, two and three quarters of the way from `low` to `high`, packed in an int64."""
    quarter = tl.cdiv(high - low, 4)
    first = (depths <= low + quarter).to(tl.int64)
    second = (depths <= low + 2 * quarter).to(tl.int64)
    third = (depths <= low + 3 * quarter).to(tl.int64)
    return tl.sum(first | second << _COUNT_BITS | third << 2 * _COUNT_BITS)


@triton.jit
def _keep_quarter(
    counts: tl.tensor, low: tl.tensor, high: tl.tensor, least: tl.tensor, most: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The quarter of (low, high] in which the count reaches `least`.

    If the count at its end is no more than `most`, that end will do. The range is then empty, which ends the search.
    """
    quarter = tl.cdiv(high - low, 4)
    num_short = tl.zeros((), tl.int32)
    for place in tl.static_range(3):
        num_short += ((counts >> place * _COUNT_BITS & _COUNT_MASK) < least).to(tl.int32)
    count = counts >> (num_short * _COUNT_BITS).to(tl.int64) & _COUNT_MASK
    low += num_short * quarter
    high = tl.minimum(high, low + quarter)
    return tl.where((num_short < 3) & (count <= most), high, low), high
