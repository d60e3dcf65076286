"""Checks of the norm, and of the kernels that copy rows and blocks."""

import numpy as np
import torch
from torch import Tensor

from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.ops import Heads, Norm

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
        trial.expect_close(trial.to_host(updated), summed, steps=2 if norm.replaces_residual else 0)


def check_mix_rows(trial: Trial, like: Tensor, source_like: Tensor, _: Tensor, replaces: bool) -> None:
    rows = ints([2, -1, 0, 2])
    residual = trial.random(len(rows), like.shape[1], dtype=like.dtype)
    source = trial.random(_NUM_ROWS, source_like.shape[1], dtype=source_like.dtype)
    with trial.trying("mix_rows"):
        mixed = trial.to_gpu(residual)
        trial.ops.mix_rows(mixed, trial.to_gpu(source), trial.to_gpu(rows), replaces)
        REFERENCE.mix_rows(residual, source.to(residual.dtype), rows, replaces)
        trial.expect_close(trial.to_host(mixed), residual, steps=0)


def check_copy_blocks(trial: Trial, num_layers: int, heads: Heads, num_blocks: int, block_size: int) -> None:
    """Check the kernel that every KV link uses, by writing and reading back two blocks of a pool of three."""
    with trial.trying("copy_blocks"):
        cache = trial.ops.allocate_kv(num_layers, heads, 3, block_size)
        num_planes = num_layers * heads.num_kv
        sent = np.random.default_rng(0).integers(256, size=2 * cache.pool.block_bytes, dtype=np.uint8)
        cache.pool.write([2, 0], sent.data).synchronize()
        held = trial.to_host(cache.tensor.view(torch.uint8)).view(num_planes, 3, -1).numpy()
        trial.expect(np.array_equal(held[:, [2, 0]].ravel(), sent) and not held[:, 1].any(), "writes the wrong bytes")
        read, copy = cache.pool.read([2, 0])
        copy.synchronize()
        trial.expect(np.array_equal(np.frombuffer(read, np.uint8), sent), "reads the wrong bytes")
