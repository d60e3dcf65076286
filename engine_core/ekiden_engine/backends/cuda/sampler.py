"""Queues the launches that choose tokens and report logprobs."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.launcher import Launcher
from ekiden_engine.backends.cuda.sampling import apply_edits, choose, copy_masked
from ekiden_engine.backends.cuda.sampling import score as score_tokens
from ekiden_engine.backends.ops import EDIT_PASSES, Sampling, Scores

_COPY_BLOCK = 1024
_VOCAB_BLOCK, _VOCAB_WARPS = 4096, 16


def sample(launch: Launcher, gpu: Gpu, logits: Tensor, sampling: Sampling) -> Tensor:
    vocab_size = logits.shape[1]
    token_ids = torch.empty_like(sampling.logit_rows)
    edited = gpu.empty(token_ids.shape[0], vocab_size, dtype=torch.float32)
    grid = tuple(token_ids.shape)
    arguments = logits, sampling.logit_rows, sampling.mask_rows, sampling.masks, edited, vocab_size, _COPY_BLOCK
    launch(copy_masked, (len(edited), cdiv(vocab_size, _COPY_BLOCK)), *arguments)
    if sampling.edits.shape[0]:
        edits = sampling.edit_ranges, sampling.edit_token_ids, sampling.edits
        for edit_pass in range(EDIT_PASSES):  # A launch for each, since two passes may edit the same token.
            launch(apply_edits, grid, edited, *edits, edit_pass, vocab_size, _COPY_BLOCK)
    arguments = (
        edited,
        sampling.settings,
        sampling.top_k,
        sampling.noise_keys,
        token_ids,
        vocab_size,
        _vocab_block(vocab_size),
    )
    launch(choose, grid, *arguments, num_warps=_VOCAB_WARPS)
    return token_ids


def score(launch: Launcher, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, k: int) -> Scores:
    count, vocab_size = token_ids.shape[0], logits.shape[1]
    outputs = (
        logits.new_empty(count),
        token_ids.new_empty(count),
        token_ids.new_empty(count, k),
        logits.new_empty(count, k),
    )
    arguments = logits, logit_rows, token_ids, *outputs, vocab_size, k, _vocab_block(vocab_size)
    launch(score_tokens, (count,), *arguments, num_warps=_VOCAB_WARPS)
    return Scores(*outputs)


def _vocab_block(vocab_size: int) -> int:
    return min(_VOCAB_BLOCK, next_power_of_2(vocab_size))
