"""Checks of the norm, of sums and products, and of the kernels that copy rows and blocks."""

import numpy as np
import torch
from torch import Tensor

from ekiden_engine.backends.cuda.pool import copy_in_order
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.parts import Norm

_NUM_ROWS = 3


def check_add_norm(trial: Trial, like: Tensor, update_like: Tensor | None, norm: Norm) -> None:
    residual = trial.random(_NUM_ROWS, like.shape[1], dtype=like.dtype)
    update = None if update_like is None else trial.random(*residual.shape, dtype=update_like.dtype)
    summed = residual.to(torch.float32, copy=True)
    expected = REFERENCE.add_norm(summed, update, trial.to_host(norm))
    with trial.trying("add_norm"):
        y = trial.repeat(lambda: trial.ops.add_norm(trial.to_gpu(residual), trial.to_gpu(update), norm))
        trial.expect_close(trial.to_host(y), expected)
        updated = trial.to_gpu(residual)
        trial.ops.add_norm(updated, trial.to_gpu(update), norm)
        is_exact = like.dtype == torch.float32 and norm.update_scale == 1 and not norm.replaces_residual
        trial.expect_close(trial.to_host(updated), summed, steps=0 if is_exact else 2)


def check_add_or_multiply(trial: Trial, x_like: Tensor, y_like: Tensor, multiplies: bool) -> None:
    x, y = (trial.random(_NUM_ROWS, like.shape[1], dtype=like.dtype) for like in (x_like, y_like))
    expected = (REFERENCE.product if multiplies else REFERENCE.add)(x.float(), y.float())
    with trial.trying("add_or_multiply"):
        result = trial.repeat(lambda: trial.ops.add_or_multiply(trial.to_gpu(x), trial.to_gpu(y), multiplies))
        trial.expect_close(trial.to_host(result), expected)


def check_mix_rows(trial: Trial, like: Tensor, source_like: Tensor, _: Tensor, replaces: bool) -> None:
    rows = ints([2, -1, 0, 2])
    residual = trial.random(len(rows), like.shape[1], dtype=like.dtype)
    source = trial.random(_NUM_ROWS, source_like.shape[1], dtype=source_like.dtype)
    with trial.trying("mix_rows"):
        mixed = trial.to_gpu(residual)
        trial.ops.mix_rows(mixed, trial.to_gpu(source), trial.to_gpu(rows), replaces)
        REFERENCE.mix_rows(residual, source.to(residual.dtype), rows, replaces)
        trial.expect_close(trial.to_host(mixed), residual, steps=0)


def check_copy_blocks(trial: Trial, num_planes: int, _num_blocks: int, plane_bytes: int) -> None:
    """Check the kernel that every KV link uses, on a pool of three blocks: write two, swap them, and read them back."""
    with trial.trying("copy_blocks"):
        blocks, pool = trial.ops.allocate_blocks(num_planes, 3, plane_bytes)
        sent = np.random.default_rng(0).integers(256, size=2 * pool.block_bytes, dtype=np.uint8)
        pool.write([2, 0], sent.data).synchronize()
        held = trial.to_host(blocks).numpy()
        trial.expect(np.array_equal(held[:, [2, 0]].ravel(), sent) and not held[:, 1].any(), "writes the wrong bytes")
        copy_in_order(trial.ops.gpu, blocks, [(0, 1), (2, 0), (1, 2)])
        trial.ops.check_device()  # The pool reads on another stream.
        read, copy = pool.read([0, 2])
        copy.synchronize()
        trial.expect(np.array_equal(np.frombuffer(read, np.uint8), sent), "copies or reads the wrong bytes")
