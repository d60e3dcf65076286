"""Checks of the kernels that write and read the KV cache, on a small one with scattered blocks."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.attention import SEGMENT
from ekiden_engine.backends.cuda.fallbacks import NO_SPLIT_ATTENTION
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.ops import Batch, Heads, Norm
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.rounding import ceil_div

Span = tuple[int, int, int]  # A row: (sequence, first position, end).

_EDGE = SEGMENT.value
_LENGTHS = 4 * _EDGE + 11, 37, 1
# Each crosses the edge of a segment, or starts a sequence.
_PREFILLS = [(0, 4 * _EDGE - 6, _LENGTHS[0]), (0, _EDGE - 5, _EDGE + 4), (1, 0, _LENGTHS[1]), (2, 0, 1)]
# A verification is a row for each drafted token, so it is a run of decodes on one sequence.
_DECODES = [(0, _LENGTHS[0] - 1), (1, 16), (2, 0), (0, _EDGE - 1), (0, _EDGE), (0, 4 * _EDGE - 1), (0, 4 * _EDGE)]
_CHUNKS = [(1, 5, 20), (0, 4 * _EDGE + 3, 4 * _EDGE + 4), (0, _EDGE - 2, _EDGE + 1), (0, 4 * _EDGE - 3, 4 * _EDGE + 1)]


def check_attention(
    trial: Trial, like: Tensor, kv_like: Tensor, _: Batch, heads: Heads, window: int | None, causal: bool = True
) -> None:
    """Check attention against torch, and that its float32 result for a position does not depend on the step.

    The position is computed in a prefill, in another chunk, in a decode and in a verification.
    """
    ops = trial.ops
    tables, cache = _random_cache(trial, kv_like)
    kv = trial.to_gpu(cache)
    places = _places(_PREFILLS)
    queries = trial.random(len(places), like.shape[1], dtype=like.dtype, spread=2)
    expected = REFERENCE.attention(queries.float(), cache.float(), batch_of(_PREFILLS, tables), heads, window, causal)

    def attend(spans: list[Span]) -> tuple[list[int], Tensor]:
        """Compare the rows with torch. Return their places among the prefills, and their float32 bits."""
        rows = [places.index(each) for each in _places(spans)]
        arguments = trial.to_gpu(queries[rows]), kv, trial.to_gpu(batch_of(spans, tables)), heads, window, causal
        launch = functools.partial(ops.attention, *arguments)
        y = trial.repeat(launch)
        trial.expect_close(trial.to_host(y), expected[rows], steps=4)
        return rows, trial.to_host(trial.float32_bits(y, launch))

    def compare(spans: list[Span], difference: str) -> None:
        rows, bits = attend(spans)
        trial.expect_invariant(bits, prefilled[rows], difference)

    with trial.trying("attention"):
        prefilled = attend(_PREFILLS)[1]
        if not causal:  # Such a prompt is never split.
            compare(_PREFILLS[2:3], "alone than in a batch")
            return
        compare(_CHUNKS, "in another chunk of a prefill")
    decodes = [(sequence, position, position + 1) for sequence, position in _DECODES]
    # Enough rows to load every SM, and then a split decode's programs each take more than one segment.
    num_copies = ceil_div(ops.gpu.limits.num_sms, heads.num_kv)
    is_split = NO_SPLIT_ATTENTION not in ops.fallbacks
    with trial.trying("attention (split) or merge_segments" if is_split else "attention", NO_SPLIT_ATTENTION):
        compare(decodes, "in a decode or a verification than in a prefill")
        compare(num_copies * decodes[:1] + num_copies * _CHUNKS[-1:], "among many decodes and prefills")


def check_rotate_and_cache(
    trial: Trial, like: Tensor, kv_like: Tensor, _: Batch, heads: Heads, _rope: Tensor, norms: tuple[Norm, Norm] | None
) -> None:
    """Check the queries and the cached keys and values against torch, and that the rest of the cache is untouched."""
    tables = torch.randperm(6, generator=trial.generator).int().view(2, 3)
    batch = batch_of([(0, 40, 41), (1, 14, 19)], tables)
    cache = trial.random(len(kv_like), tables.numel(), *kv_like.shape[2:], dtype=kv_like.dtype)
    qkv = trial.random(6, like.shape[1], dtype=like.dtype)
    angles = trial.random(41, heads.dim // 2)
    rope = torch.cat([angles.cos(), angles.sin()], 1)
    kv, expected_kv = trial.to_gpu(cache), cache.float()
    host_norms = None if norms is None else (trial.to_host(norms[0]), trial.to_host(norms[1]))
    expected = REFERENCE.rotate_and_cache(qkv.float(), expected_kv, batch, heads, rope, host_norms)
    with trial.trying("rotate_and_cache"):
        arguments = kv, trial.to_gpu(batch), heads, trial.to_gpu(rope), norms
        queries = trial.repeat(lambda: trial.ops.rotate_and_cache(trial.to_gpu(qkv), *arguments))
        trial.expect_close(trial.to_host(queries), expected)
        trial.expect_close(trial.to_host(kv).flatten(0, 2), expected_kv.flatten(0, 2))


def batch_of(spans: list[Span], tables: Tensor, token_ids: Sequence[int] = (), drawn: Sequence[int] = (0,)) -> Batch:
    """A batch on the host with a row for each span. `tables` has a row of block ids for each sequence."""
    lengths = [end - start for _, start, end in spans]
    return Batch(
        token_ids=ints(token_ids or [0] * sum(lengths)),
        drawn=ints(drawn),
        positions=ints(position for _, position in _places(spans)),
        token_rows=ints(row for row, length in enumerate(lengths) for _ in range(length)),
        row_starts=ints(itertools.accumulate(lengths, initial=0)),
        table_starts=ints(row * tables.shape[1] for row in range(len(spans))),
        block_ids=tables[[sequence for sequence, _, _ in spans]].flatten(),
        num_decodes=len(list(itertools.takewhile(lambda length: length == 1, lengths))),
        max_len=BLOCK_SIZE * tables.shape[1],
    )


def _places(spans: list[Span]) -> list[tuple[int, int]]:
    """The sequence and the position of each token."""
    return [(sequence, position) for sequence, start, end in spans for position in range(start, end)]


def _random_cache(trial: Trial, like: Tensor) -> tuple[Tensor, Tensor]:
    """Block tables, and a cache with NaN wherever no sequence has a token, since nothing may read there."""
    num_blocks = ceil_div(max(_LENGTHS), BLOCK_SIZE)
    tables = torch.randperm(len(_LENGTHS) * num_blocks, generator=trial.generator).int().view(-1, num_blocks)
    cache = torch.full((len(like), tables.numel(), *like.shape[2:]), torch.nan, dtype=like.dtype)
    for table, length in zip(tables, _LENGTHS, strict=True):
        at = torch.arange(length)
        values = trial.random(len(like), length, like.shape[3], dtype=like.dtype)
        cache[:, table[at // BLOCK_SIZE], at % BLOCK_SIZE] = values
    return tables, cache
