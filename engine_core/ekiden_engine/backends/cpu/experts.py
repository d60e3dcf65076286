"""The mixture-of-experts kernels around the grouped matmul: choose experts, sort by expert, and add the results.

A slot is one token's use of one expert; slots are sorted by expert.
"""

import math
from typing import Any, NamedTuple

from numba import float32

from ekiden_engine.backends.cpu.activations import sigmoid
from ekiden_engine.backends.cpu.compiler import Floats, Int, Ints, helper
from ekiden_engine.backends.cpu.sums import add_values, no_sums, total_of
from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import (
    advance,
    exp_nonpositive,
    fma,
    is_null,
    largest,
    load,
    load_before,
    splat,
    store,
)


class RoutingArguments(NamedTuple):
    """The arguments of `route` and `group`, with the fields of `Routing`. `bias` and `scales` may be null."""

    logits: Floats
    logit_stride: Int
    num_tokens: Int
    num_experts: Int
    num_chosen: Int
    renormalizes: Int
    is_sigmoid: Int
    bias: Floats
    num_groups: Int
    num_chosen_groups: Int
    scales: Floats
    shares: Floats  # These three are [tokens, chosen].
    choices: Ints
    slots: Ints
    slot_tokens: Ints
    expert_starts: Ints


@helper
def _take_best(merits: Floats, count: int) -> int:
    """The first of the largest merits, which is then struck out."""
    best = 0
    for index in range(1, count):
        best = index if merits[index] > merits[best] else best
    merits[best] = -math.inf
    return best


@helper
def _close_groups(a: Any, merits: Floats, scratch: Floats) -> None:
    """Strike out the merits of all experts but those in the best groups."""
    size = a.num_experts // a.num_groups
    for group in range(a.num_groups):
        best = second = float32(-math.inf)
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        scratch[group] = best + second
    for _ in range(a.num_chosen_groups):
        _take_best(scratch, a.num_groups)
    for expert in range(a.num_experts):
        if scratch[expert // size] != -math.inf:
            merits[expert] = -math.inf


def route(arguments: Any, token: int, scratch: Floats) -> None:
    """Choose one token's experts, best first, and write them to `choices` and their weights to `shares`."""
    a = arguments[0]
    size = a.num_experts + -a.num_experts % LANES
    merits, scores = scratch, advance(scratch, size)
    for index in range(0, size, LANES):
        store(merits, index, load_before(advance(a.logits, token * a.logit_stride), index, a.num_experts, -math.inf))
    peak, sums = splat(largest(merits, 0, size)), no_sums()
    for index in range(0, size, LANES):
        logits = load(merits, index)
        store(scores, index, sigmoid(logits) if a.is_sigmoid else exp_nonpositive(logits - peak))
        sums = add_values(sums, load(scores, index))
    if a.is_sigmoid:
        for expert in range(a.num_experts):
            merits[expert] = scores[expert] if is_null(a.bias) else scores[expert] + a.bias[expert]
    if a.num_groups > 1:
        _close_groups(a, merits, advance(scores, size))

    choices, shares = advance(a.choices, token * a.num_chosen), advance(a.shares, token * a.num_chosen)
    chosen_total = float32(0)
    for place in range(a.num_chosen):
        choices[place] = _take_best(merits, a.num_experts)
        chosen_total += scores[choices[place]]
    total = float32(1) if a.is_sigmoid else total_of(sums)
    if a.renormalizes:
        total = chosen_total + float32(1e-20)
    for place in range(a.num_chosen):
        shares[place] = scores[choices[place]] / total
        if not is_null(a.scales):
            shares[place] *= a.scales[choices[place]]


def group(arguments: Any, task: int, scratch: Floats) -> None:
    """Sort the tokens' choices by expert, to fill `slots`, `slot_tokens` and `expert_starts`.

    It is a counting sort, run as one task.
    """
    a = arguments[0]
    starts, num_slots = a.expert_starts, a.num_tokens * a.num_chosen
    for expert in range(a.num_experts + 1):
        starts[expert] = 0
    for use in range(num_slots):
        starts[a.choices[use]] += 1
    for expert in range(a.num_experts):
        starts[expert + 1] += starts[expert]
    for use in range(num_slots - 1, -1, -1):
        starts[a.choices[use]] -= 1
        a.slots[use] = starts[a.choices[use]]
        a.slot_tokens[a.slots[use]] = use // a.num_chosen


class CombineArguments(NamedTuple):
    """The arguments of `combine`. `x` has a row for each slot."""

    x: Floats
    x_stride: Int
    y: Floats
    y_stride: Int
    width: Int
    num_chosen: Int
    shares: Floats
    slots: Ints


def combine(arguments: Any, token: int, scratch: Floats) -> None:
    """Add up the weighted outputs of one token's experts, in the order in which they were chosen."""
    a = arguments[0]
    for index in range(0, a.width, LANES):
        total = splat(0)
        for use in range(token * a.num_chosen, (token + 1) * a.num_chosen):
            total = fma(splat(a.shares[use]), load(a.x, a.slots[use] * a.x_stride + index), total)
        store(a.y, token * a.y_stride + index, total)
