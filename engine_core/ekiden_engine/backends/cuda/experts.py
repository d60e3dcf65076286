"""The mixture-of-experts kernels around the grouped matmul: choose experts, sort by expert, and add the results.

A slot is one token's use of one expert; slots are sorted by expert.
"""

import triton
import triton.language as tl


@triton.jit
def route(
    logits: tl.tensor,
    shares: tl.tensor,
    choices: tl.tensor,
    num_experts: tl.constexpr,
    num_chosen: tl.constexpr,
    block: tl.constexpr,
    renormalizes: tl.constexpr,
) -> None:
    """Choose a token's experts, likeliest first, and write them to `choices` and their weights to `shares`.

    A program is one token.
    """
    token, experts = tl.program_id(0), tl.arange(0, block)
    scores = tl.load(logits + token * num_experts + experts, mask=experts < num_experts, other=-float("inf"))
    weights = tl.exp(scores - tl.max(scores))
    places = tl.full((block,), num_chosen, tl.int32)
    for place in range(num_chosen):
        # Even among NaNs, each place gets an expert of its own.
        is_open = (places == num_chosen) & (experts < num_experts)
        is_best = is_open & ~(scores < tl.max(tl.where(is_open, scores, -float("inf"))))
        places = tl.where(experts == tl.min(tl.where(is_best, experts, block)), place, places)
    is_chosen = places < num_chosen
    total = tl.sum(tl.where(is_chosen, weights, 0.0) if renormalizes else weights)
    tl.store(shares + token * num_chosen + places, weights / total, mask=is_chosen)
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
