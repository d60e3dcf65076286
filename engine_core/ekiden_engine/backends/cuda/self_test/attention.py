"""Checks of the kernels that write and read the KV cache, on a small one with scattered blocks."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.attention import SEGMENT
from ekiden_engine.backends.cuda.fallbacks import NO_SPLIT_ATTENTION
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.ops import Batch, Heads, Norm
from ekiden_engine.config import BLOCK_SIZE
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
    trial: Trial, queries: Tensor, kv: Tensor, batch: Batch, heads: Heads, window: int | None, causal: bool = True
) -> None:
    """A position must have the same float32 result in a prefill, another chunk, a decode and a verification."""
    ops, (tables, cache) = trial.ops, _random_cache(trial, kv)
    kv = trial.to_gpu(cache)
    places = _places(_PREFILLS)
    queries = trial.random(len(places), queries.shape[1], dtype=queries.dtype, spread=2)

    def launcher(spans: list[Span]) -> Callable[[], Tensor]:
        own = trial.to_gpu(queries[[places.index(each) for each in _places(spans)]])
        batch = trial.to_gpu(batch_of(spans, tables))
        return lambda: ops.attention(own, kv, batch, heads, window, causal)

    def compare(spans: list[Span], difference: str) -> None:
        rows, attend = [places.index(each) for each in _places(spans)], launcher(spans)
        y = trial.repeat(attend)
        trial.expect_close(trial.to_host(y), expected[rows], steps=4)
        trial.expect_invariant(trial.to_host(trial.float32_bits(y, attend)), prefilled[rows], difference)

    expected = REFERENCE.attention(queries.float(), cache.float(), batch_of(_PREFILLS, tables), heads, window, causal)
    with trial.trying("attention"):
        y = trial.repeat(attend := launcher(_PREFILLS))
        trial.expect_close(trial.to_host(y), expected, steps=4)
        prefilled = trial.to_host(trial.float32_bits(y, attend))
        if not causal:  # Such a prompt is never split.
            compare(_PREFILLS[2:3], "alone than in a batch")
            return
        compare(_CHUNKS, "in another chunk of a prefill")
    decodes = [(sequence, position, position + 1) for sequence, position in _DECODES]
    is_split = NO_SPLIT_ATTENTION not in ops.fallbacks
    with trial.trying("attention (split) or merge_segments" if is_split else "attention", NO_SPLIT_ATTENTION):
        compare(decodes, "in a decode or a verification than in a prefill")
        compare([decodes[0], _CHUNKS[0]], "in a step with both a decode and a prefill")


def check_rotate_and_cache(
    trial: Trial, qkv: Tensor, kv: Tensor, batch: Batch, heads: Heads, rope: Tensor, norms: tuple[Norm, Norm] | None
) -> None:
    """It must also leave the rest of the cache as it was."""
    tables = torch.randperm(6, generator=trial.generator).int().view(2, 3)
    batch = batch_of([(0, 40, 41), (1, 14, 19)], tables)
    cache = trial.random(len(kv), tables.numel(), *kv.shape[2:], dtype=kv.dtype)
    qkv, angles = trial.random(6, qkv.shape[1], dtype=qkv.dtype), trial.random(41, heads.dim // 2)
    rope, kv = torch.cat([angles.cos(), angles.sin()], 1), trial.to_gpu(cache)
    host_norms = norms and (trial.to_host(norms[0]), trial.to_host(norms[1]))
    expected = REFERENCE.rotate_and_cache(qkv.float(), cache := cache.float(), batch, heads, rope, host_norms)
    with trial.trying("rotate_and_cache"):
        arguments = kv, trial.to_gpu(batch), heads, trial.to_gpu(rope), norms
        queries = trial.repeat(lambda: trial.ops.rotate_and_cache(trial.to_gpu(qkv), *arguments))
        trial.expect_close(trial.to_host(queries), expected)
        trial.expect_close(trial.to_host(kv).flatten(0, 2), cache.flatten(0, 2))


def batch_of(spans: list[Span], tables: Tensor, token_ids: Sequence[int] = (), drawn: Sequence[int] = (0,)) -> Batch:
    """On the host. `tables` has a row of block ids for each sequence."""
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
