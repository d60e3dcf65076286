"""The mixture-of-experts kernels around the grouped matmul: choose experts, sort by expert, and add the results.

A slot is one token's use of one expert; slots are sorted by expert.
"""

import math
from typing import Any, NamedTuple

from numba import float32

from ekiden_engine.backends.cpu.compiler import Floats, Int, Ints
from ekiden_engine.backends.cpu.sums import add_values, no_sums, total_of
from ekiden_engine.backends.cpu.target import LANES
from ekiden_engine.backends.cpu.vectors import (
    advance,
    exp_nonpositive,
    fma,
    largest,
    load,
    load_before,
    splat,
    store,
)


class RoutingArguments(NamedTuple):
    """The arguments of `route` and `group`."""

    logits: Floats
    logit_stride: Int
    num_tokens: Int
    num_experts: Int
    num_chosen: Int
    renormalizes: Int
    shares: Floats  # These three are [tokens, chosen].
    choices: Ints
    slots: Ints
    slot_tokens: Ints
    expert_starts: Ints


def route(arguments: Any, token: int, scratch: Floats) -> None:
    """Choose one token's experts, likeliest first, and write them to `choices` and their weights to `shares`."""
    a = arguments[0]
    size = a.num_experts + -a.num_experts % LANES
    for index in range(0, size, LANES):
        store(scratch, index, load_before(advance(a.logits, token * a.logit_stride), index, a.num_experts, -math.inf))
    peak, total = splat(largest(scratch, 0, size)), no_sums()
    for index in range(0, size, LANES):
        store(scratch, size + index, exp_nonpositive(load(scratch, index) - peak))
        total = add_values(total, load(scratch, size + index))
    shares, chosen_total = advance(a.shares, token * a.num_chosen), float32(0)
    for place in range(a.num_chosen):
        best = 0
        for expert in range(1, a.num_experts):
            best = expert if scratch[expert] > scratch[best] else best
        a.choices[token * a.num_chosen + place], shares[place], scratch[best] = best, scratch[size + best], -math.inf
        chosen_total += shares[place]
    for place in range(a.num_chosen):
        shares[place] /= chosen_total if a.renormalizes else total_of(total)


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
