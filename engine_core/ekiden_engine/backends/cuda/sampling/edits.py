"""The kernels that apply masks and edits, to a copy of the logits."""

import triton
import triton.language as tl

from ekiden_engine.backends import ops

_EDIT_PASSES = tl.constexpr(ops.EDIT_PASSES)


@triton.jit
def copy_masked(
    logits: tl.tensor,
    logit_rows: tl.tensor,
    mask_rows: tl.tensor,
    masks: tl.tensor,
    edited: tl.tensor,
    vocab_size: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Copy each choice's logits to its row of `edited`, with minus infinity for the tokens that its mask rules out."""
    choice, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, mask_row = index < vocab_size, tl.load(mask_rows + choice)
    values = tl.load(logits + tl.load(logit_rows + choice).to(tl.int64) * vocab_size + index, inside)
    words = tl.load(masks + mask_row * tl.cdiv(vocab_size, 32) + index // 32, inside & (mask_row >= 0), -1)
    tl.store(
        edited + choice * vocab_size + index, tl.where((words >> index % 32) & 1 != 0, values, -float("inf")), inside
    )


@triton.jit(do_not_specialize=["first_pass", "end_pass"])
def apply_edits(
    edited: tl.tensor,
    edit_ranges: tl.tensor,
    edit_token_ids: tl.tensor,
    edits: tl.tensor,
    first_pass: tl.tensor,
    end_pass: tl.tensor,
    vocab_size: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Apply the passes [first_pass, end_pass) of each choice's edits to its row of `edited`."""
    choice = tl.program_id(0).to(tl.int64)
    for edit_pass in range(first_pass, end_pass):
        bounds = edit_ranges + 2 * (choice * _EDIT_PASSES + edit_pass)
        end = tl.load(bounds + 1)
        for start in range(tl.load(bounds), end, block):
            edit = start + tl.arange(0, block)
            inside = edit < end
            places = edited + choice * vocab_size + tl.load(edit_token_ids + edit, inside, 0)
            biased = tl.load(places, inside, 0.0) + tl.load(edits + 3 * edit, inside, 0.0)
            repetition, penalty = tl.load(edits + 3 * edit + 1, inside, 1.0), tl.load(edits + 3 * edit + 2, inside, 0.0)
            tl.store(places, tl.where(biased > 0, biased / repetition, biased * repetition) - penalty, inside)
        tl.debug_barrier()  # In the next pass, another thread may edit the same token.
