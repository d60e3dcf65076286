"""The mixture-of-experts kernels around the grouped matmul: choose experts, sort by expert, and add the results.

A slot is one token's use of one expert; slots are sorted by expert.
"""

import triton
import triton.language as tl


@triton.jit
def _places(merits: tl.tensor, ids: tl.tensor, is_candidate: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """The place of each id among the `count` best, lowest id first among equals. The others get `count`."""
    places = tl.full(merits.shape, count, tl.int32)
    for place in range(count):
        # Even among NaNs, each place gets an id of its own.
        is_open = (places == count) & is_candidate
        is_best = is_open & ~(merits < tl.max(tl.where(is_open, merits, -float("inf"))))
        places = tl.where(ids == tl.min(tl.where(is_best, ids, 1 << 30)), place, places)
    return places


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    shares: tl.tensor,
    choices: tl.tensor,
    num_experts: tl.constexpr,
    num_chosen: tl.constexpr,
    num_groups: tl.constexpr,
    num_chosen_groups: tl.constexpr,
    is_sigmoid: tl.constexpr,
    renormalizes: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Choose a token's experts as `Routing` says. Write them to `choices`, best first, and their weights to `shares`.

    A program is one token.
    """
    token, experts = tl.program_id(0), tl.arange(0, block)
    is_expert = experts < num_experts
    merits = tl.load(logits + token * num_experts + experts, mask=is_expert, other=-float("inf"))
    if is_sigmoid:
        weights = tl.sigmoid(merits)
        merits = weights
    else:
        weights = tl.exp(merits - tl.max(merits))
    if bias is not None:
        merits += tl.load(bias + experts, is_expert, 0.0)
    if num_chosen_groups < num_groups:
        groups, group_merits = experts // (num_experts // num_groups), tl.zeros((block,), tl.float32)
        for each in range(num_groups):
            best_two = tl.where(_places(merits, experts, groups == each, 2) < 2, merits, 0.0)
            group_merits = tl.where(groups == each, tl.sum(best_two), group_merits)
        is_open = _places(group_merits, groups, is_expert, num_chosen_groups) < num_chosen_groups
        merits = tl.where(is_open, merits, -float("inf"))
    places = _places(merits, experts, is_expert, num_chosen)
    is_chosen = places < num_chosen
    if renormalizes:
        weights /= tl.sum(tl.where(is_chosen, weights, 0.0)) + 1e-20
    elif not is_sigmoid:
        weights /= tl.sum(weights)
    if scales is not None:
        weights *= tl.load(scales + experts, is_expert, 0.0)
    tl.store(shares + token * num_chosen + places, weights, mask=is_chosen)
    tl.store(choices + token * num_chosen + places, experts, mask=is_chosen)


@triton.jit(do_not_specialize=["num_slots"])
def group(
    choices: tl.tensor,
    slots: tl.tensor,
    slot_tokens: tl.tensor,
    expert_starts: tl.tensor,
    num_slots: tl.tensor,
    num_chosen: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Sort the tokens' choices by expert, to fill `slots`, `slot_tokens` and `expert_starts`.

    A program is one expert: it counts the slots before its own, and then takes its own. One more program writes where
    the last expert's slots end.
    """
    expert, slot = tl.program_id(0), tl.zeros((), tl.int32)
    for start in range(0, num_slots, block):
        uses = start + tl.arange(0, block)
        slot += tl.sum((tl.load(choices + uses, mask=uses < num_slots, other=1 << 30) < expert).to(tl.int32))
    tl.store(expert_starts + expert, slot)
    for start in range(0, num_slots, block):
        uses = start + tl.arange(0, block)
        is_own = tl.load(choices + uses, mask=uses < num_slots, other=-1) == expert
        own_slots = slot + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(slots + uses, own_slots, mask=is_own)
        tl.store(slot_tokens + own_slots, uses // num_chosen, mask=is_own)
        slot += tl.sum(is_own.to(tl.int32))


@triton.jit
def combine(
    x: tl.tensor,
    shares: tl.tensor,
    slots: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    num_chosen: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Add up the weighted outputs of a token's experts, in the order in which they were chosen."""
    token, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for place in range(num_chosen):
        source = x + tl.load(slots + token * num_chosen + place).to(tl.int64) * width
        total += tl.load(shares + token * num_chosen + place) * tl.load(source + index, index < width, 0.0).to(
            tl.float32
        )
    tl.store(y + token * width + index, total.to(y.dtype.element_ty), mask=index < width)
