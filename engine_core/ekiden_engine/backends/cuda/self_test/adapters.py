"""The checks of adapters, and the random ones that the matmul's own checks add to its sums."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.adapters import Delta
from ekiden_engine.backends.cuda.self_test.trial import Trial, repeat_rows

_NUM_SLOTS = 3
_SLOT_ORDER = 2, -1, 0, 2  # Slot 1 stays unused.
_DISTINCT_ROWS = 13
_LARGER_STEP = 150


def check_shrink(trial: Trial, like: Tensor, like_a: Tensor, _slots: Tensor) -> None:
    """Check Ax against torch, and that a row has the same result in a larger step and in another slot."""
    x = trial.random(_DISTINCT_ROWS, like.shape[1], dtype=like.dtype)
    a = trial.random(_NUM_SLOTS, *like_a.shape[1:], dtype=like.dtype, spread=like_a.shape[-1] ** -0.5)
    slots = _some_slots(_DISTINCT_ROWS).clamp(min=0)
    by_head = torch.unflatten(x.float(), 1, (a.shape[1], -1))
    expected = torch.stack(
        [torch.einsum("hk,hrk->hr", row, a[slot].float()) for row, slot in zip(by_head, slots, strict=True)]
    )
    with trial.trying("shrink"):
        arguments = [trial.to_gpu(each) for each in (x, a, slots)]
        shrunk = trial.repeat(lambda: trial.ops.shrink(*arguments))
        trial.expect_close(trial.to_host(shrunk), expected.flatten(1))
        moved = repeat_rows(x, _LARGER_STEP), a.flip(0), repeat_rows(_NUM_SLOTS - 1 - slots, _LARGER_STEP)
        in_larger_step = trial.ops.shrink(*map(trial.to_gpu, moved))
        trial.expect_invariant(in_larger_step, repeat_rows(shrunk, _LARGER_STEP), "in a larger step")


def check_rows_apart(trial: Trial, multiply: Callable[[Delta | None], Tensor], delta: Delta | None) -> None:
    """Check that a row has the same sums without the other slots' rows, and a base row those of the plain matmul."""
    if delta is None:
        return

    def bits(given: Delta | None) -> Tensor:
        launch = functools.partial(multiply, given)
        return trial.to_host(trial.float32_bits(launch(), launch))

    slots, together, plain = _some_slots(len(delta.slots)), bits(delta), bits(None)
    trial.expect_invariant(together[slots < 0], plain[slots < 0], "for a row with no adapter")
    for slot in (-1, _NUM_SLOTS - 1):
        is_own = slots == slot
        alone = bits(delta._replace(slots=trial.to_gpu(torch.where(is_own, slots, -1))))
        trial.expect_invariant(alone, torch.where(is_own[:, None], together, plain), "without the other adapters")


def random_delta(trial: Trial, like: Delta | None, num_rows: int) -> Delta | None:
    """A delta with the widths of `like`, on the GPU. Rows that have no adapter hold NaN, which must not be read."""
    if like is None:
        return None
    slots, dtype = _some_slots(num_rows), like.b.dtype
    shrunk = trial.random(num_rows, like.shrunk.shape[1], dtype=dtype).masked_fill(slots[:, None] < 0, torch.nan)
    b = trial.random(_NUM_SLOTS, *like.b.shape[1:], dtype=dtype, spread=like.b.shape[2] ** -0.5)
    return Delta(*map(trial.to_gpu, (shrunk, b, slots)))


def repeat_delta(delta: Delta | None, num_rows: int) -> Delta | None:
    return delta and Delta(repeat_rows(delta.shrunk, num_rows), delta.b, repeat_rows(delta.slots, num_rows))


def reference_delta(delta: Delta, head: int, width: int) -> Tensor:
    """What torch adds to the `width` columns of one head."""
    rank = delta.b.shape[2]
    shrunk = delta.shrunk[:, head * rank : (head + 1) * rank].double()
    by_slot = (shrunk @ b[head * width : (head + 1) * width].double().T for b in delta.b)
    return torch.stack([torch.where(delta.slots[:, None] == slot, each, 0) for slot, each in enumerate(by_slot)]).sum(0)


def _some_slots(num_rows: int) -> Tensor:
    return repeat_rows(torch.tensor(_SLOT_ORDER, dtype=torch.int32), num_rows)
