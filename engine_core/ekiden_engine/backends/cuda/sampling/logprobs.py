"""The split sampler's two kernels that report logprobs.

The softmax's sum is folded within each group, and then over the groups, so only the vocabulary sets its order.

A token's standing is one int64 that sorts by logit and then by falling id. Each group's head is its highest standing
that has not been reported yet. So the next alternative is the highest head, and only its group must be read again.
"""

import triton
import triton.language as tl

from ekiden_engine.backends.cuda.sampling.common import load_logits, nan_as_infinity

_LOW_31_BITS = tl.constexpr(2**31 - 1)
_NO_STANDING = tl.constexpr(-(2**63) + 1)


@triton.jit
def summarize_for_score(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    token_ids: tl.tensor,
    heads: tl.tensor,
    weights: tl.tensor,
    num_likelier: tl.tensor,
    vocab_size: tl.tensor,
    group: tl.constexpr,
    max_groups: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """For `block` groups, write the head, the weight relative to it, and how many tokens beat the choice's own."""
    choice, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    row = logits + tl.load(logit_rows + choice).to(tl.int64) * vocab_size
    members = groups[:, None] * group + tl.arange(0, group)[None, :]
    values = load_logits(row, members, vocab_size)
    own = tl.load(row + tl.maximum(tl.load(token_ids + choice), 0))
    highest = tl.max(_standing(values, members), 1)
    peaks = _logit_of(highest)
    finite_peaks = tl.where(peaks == -float("inf"), 0.0, peaks)
    places = choice * max_groups + groups
    tl.store(heads + places, highest)
    tl.store(weights + places, tl.sum(tl.exp(values - finite_peaks[:, None]), 1))
    tl.store(num_likelier + places, tl.sum((values > own).to(tl.int32), 1))


@triton.jit(do_not_specialize=["k"])
def score_from_summaries(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    token_ids: tl.tensor,
    heads: tl.tensor,
    weights: tl.tensor,
    num_likelier: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_token_ids: tl.tensor,
    top_logprobs: tl.tensor,
    k: tl.tensor,
    vocab_size: tl.tensor,
    group: tl.constexpr,
    max_groups: tl.constexpr,
) -> None:
    """Write the logprob and rank of each choice's token, and the `k` likeliest tokens with their logprobs."""
    choice, groups = tl.program_id(0).to(tl.int64), tl.arange(0, max_groups)
    row = logits + tl.load(logit_rows + choice).to(tl.int64) * vocab_size
    own = tl.load(row + tl.maximum(tl.load(token_ids + choice), 0))
    places, is_group = choice * max_groups + groups, groups < tl.cdiv(vocab_size, group)
    standings = tl.load(heads + places, is_group, _NO_STANDING)
    peaks = tl.where(is_group, _logit_of(standings), -float("inf"))
    peak = tl.max(peaks)
    log_total = tl.log(tl.sum(tl.load(weights + places, is_group, 0.0) * tl.exp(peaks - peak)))
    tl.store(logprobs + choice, own - peak - log_total)
    tl.store(ranks + choice, 1 + tl.sum(tl.load(num_likelier + places, is_group, 0)))
    for place in range(k):
        top = tl.max(standings)
        top_id = top.to(tl.int32) ^ _LOW_31_BITS
        tl.store(top_token_ids + choice * k + place, top_id)
        tl.store(top_logprobs + choice * k + place, _logit_of(top) - peak - log_total)
        members = top_id // group * group + tl.arange(0, group)
        rest = _standing(load_logits(row, members, vocab_size), members)
        standings = tl.where(standings == top, tl.max(tl.where(rest < top, rest, _NO_STANDING)), standings)


@triton.jit
def _standing(logits: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    bits = nan_as_infinity(logits).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & _LOW_31_BITS), bits)  # Both zeros become 0, so they tie.
    return ordered.to(tl.int64) << 32 | (token_ids ^ _LOW_31_BITS).to(tl.int64)


@triton.jit
def _logit_of(standings: tl.tensor) -> tl.tensor:
    ordered = (standings >> 32).to(tl.int32)
    size = tl.abs(ordered).to(tl.float32, bitcast=True)
    return tl.where(ordered < 0, -size, size)
