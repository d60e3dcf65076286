"""Queues the launches that choose tokens and report logprobs."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.launcher import Launcher
from ekiden_engine.backends.cuda.sampling import plain
from ekiden_engine.backends.cuda.sampling.choice import NUM_PLANES, choose_from_summaries, summarize_for_choice
from ekiden_engine.backends.cuda.sampling.edits import apply_edits, copy_masked
from ekiden_engine.backends.cuda.sampling.groups import LARGEST_VOCAB
from ekiden_engine.backends.cuda.sampling.logprobs import score_from_summaries, summarize_for_score
from ekiden_engine.backends.ops import EDIT_PASSES, Sampling, Scores
from ekiden_engine.rounding import ceil_div

_COPY_BLOCK = 1024
_PLAIN_BLOCK, _PLAIN_WARPS = 4096, 16


class Sizes(NamedTuple):
    """How the split sampler divides its work. These set the order of its sums, so they must not vary with the step."""

    group: int = 64  # The tokens that one summary stands for.
    summary_block: int = 32  # The groups that one program summarises.
    summary_warps: int = 4
    read_block: int = 128  # The groups that are read at once to count or weigh their tokens.
    race_block: int = 32  # The same for a race, whose noise takes more registers.
    choice_warps: int = 16
    score_warps: int = 8


SIZES = Sizes()


def sample(launch: Launcher, gpu: Gpu, logits: Tensor, sampling: Sampling, is_split: bool) -> Tensor:
    """`Ops.sample`. The split sampler takes two launches, and copies the logits only for masks or edits."""
    count, vocab_size = sampling.logit_rows.shape[0], logits.shape[1]
    token_ids = torch.empty_like(sampling.logit_rows)
    settings = sampling.settings, sampling.top_k, sampling.noise_keys
    if not is_split or vocab_size > LARGEST_VOCAB:
        arguments = _edited_copy(launch, gpu, logits, sampling, passes_at_once=1), *settings, token_ids
        launch(plain.choose, (count,), *arguments, vocab_size, _plain_block(vocab_size), num_warps=_PLAIN_WARPS)
        return token_ids

    is_copy = bool(sampling.masks.shape[0] or sampling.edits.shape[0])
    if is_copy:
        logits = _edited_copy(launch, gpu, logits, sampling, passes_at_once=EDIT_PASSES)
    num_blocks, max_groups = _divide(vocab_size, SIZES)
    summaries = gpu.empty(count, NUM_PLANES, max_groups, dtype=torch.float32)
    lists = gpu.empty(count, max_groups, dtype=torch.int32)
    inputs = logits, sampling.logit_rows, *settings, summaries
    shape = int(is_copy), vocab_size, SIZES.group, max_groups
    launch(
        summarize_for_choice, (count, num_blocks), *inputs, *shape, SIZES.summary_block, num_warps=SIZES.summary_warps
    )
    blocks = min(SIZES.read_block, max_groups), min(SIZES.race_block, max_groups)
    launch(choose_from_summaries, (count,), *inputs, lists, token_ids, *shape, *blocks, num_warps=SIZES.choice_warps)
    return token_ids


def processed_logits(launch: Launcher, gpu: Gpu, logits: Tensor, sampling: Sampling, token_ids: Tensor) -> Tensor:
    """`Ops.processed_logits`. It finds its cut-offs as the plain sampler does, whichever has drawn `token_ids`."""
    edited = _edited_copy(launch, gpu, logits, sampling, passes_at_once=1)
    count, vocab_size = edited.shape
    arguments = edited, sampling.settings, sampling.top_k, token_ids, vocab_size, _plain_block(vocab_size)
    launch(plain.temper_and_cut, (count,), *arguments, num_warps=_PLAIN_WARPS)
    return edited


def score(
    launch: Launcher, gpu: Gpu, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, k: int, is_split: bool
) -> Scores:
    """`Ops.score`. The split sampler takes two launches, and the plain one a pass over the vocabulary for each of k."""
    count, vocab_size = token_ids.shape[0], logits.shape[1]
    inputs = logits, logit_rows, token_ids
    outputs = (
        logits.new_empty(count),
        token_ids.new_empty(count),
        token_ids.new_empty(count, k),
        logits.new_empty(count, k),
    )
    if not is_split:
        launch(
            plain.score, (count,), *inputs, *outputs, vocab_size, k, _plain_block(vocab_size), num_warps=_PLAIN_WARPS
        )
        return Scores(*outputs)

    num_blocks, max_groups = _divide(vocab_size, SIZES)
    summaries = [gpu.empty(count, max_groups, dtype=dtype) for dtype in (torch.int64, torch.float32, torch.int32)]
    shape = vocab_size, SIZES.group, max_groups
    arguments = *inputs, *summaries, *shape, SIZES.summary_block
    launch(summarize_for_score, (count, num_blocks), *arguments, num_warps=SIZES.summary_warps)
    launch(score_from_summaries, (count,), *inputs, *summaries, *outputs, k, *shape, num_warps=SIZES.score_warps)
    return Scores(*outputs)


def _edited_copy(launch: Launcher, gpu: Gpu, logits: Tensor, sampling: Sampling, passes_at_once: int) -> Tensor:
    """A row of logits for each choice, with its mask and edits applied."""
    count, vocab_size = sampling.logit_rows.shape[0], logits.shape[1]
    edited = gpu.empty(count, vocab_size, dtype=torch.float32)
    arguments = logits, sampling.logit_rows, sampling.mask_rows, sampling.masks, edited, vocab_size, _COPY_BLOCK
    launch(copy_masked, (count, ceil_div(vocab_size, _COPY_BLOCK)), *arguments)
    if sampling.edits.shape[0]:
        edits = sampling.edit_ranges, sampling.edit_token_ids, sampling.edits
        for first in range(0, EDIT_PASSES, passes_at_once):
            launch(apply_edits, (count,), edited, *edits, first, first + passes_at_once, vocab_size, _COPY_BLOCK)
    return edited


@functools.cache
def _divide(vocab_size: int, sizes: Sizes) -> tuple[int, int]:
    """How many programs summarise a choice's logits, and a power of two that has room for all of their groups."""
    num_blocks = ceil_div(vocab_size, sizes.group * sizes.summary_block)
    return num_blocks, next_power_of_2(num_blocks) * sizes.summary_block


def _plain_block(vocab_size: int) -> int:
    return min(_PLAIN_BLOCK, next_power_of_2(vocab_size))
