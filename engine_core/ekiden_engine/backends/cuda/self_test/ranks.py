"""The check of the kernel that adds up terms in order."""

import functools

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.self_test.trial import Trial

_LENGTH = 1040  # More than one program takes.


def check_add_parts(trial: Trial, like: Tensor, like_total: Tensor) -> None:
    """Plain sums in one order leave no room for rounding, so it must give torch's very bits."""
    parts = trial.random(len(like), _LENGTH, dtype=like.dtype)
    expected = functools.reduce(torch.add, parts.float()).to(like_total.dtype)

    def add() -> Tensor:
        total = trial.ops.gpu.empty(_LENGTH, dtype=like_total.dtype)
        trial.ops.add_parts(trial.to_gpu(parts), total)
        return total

    with trial.trying("add_parts"):
        trial.expect_close(trial.to_host(trial.repeat(add))[None], expected[None], steps=0)
