"""Batches for the checks, laid out on the host from a few spans."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.cuda.self_test.trial import ints
from ekiden_engine.backends.kv_cache import LayerKv
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.rounding import ceil_div

Span = tuple[int, int, int]  # A row: (sequence, first position, end).


def batch_of(spans: list[Span], tables: Tensor, token_ids: Sequence[int] = (), drawn: Sequence[int] = (0,)) -> Batch:
    """A batch with a row for each span. `tables` has a row of block ids for each sequence."""
    lengths = [end - start for _, start, end in spans]
    row_starts = list(itertools.accumulate(lengths, initial=0))
    return Batch(
        token_ids=ints(token_ids or [0] * sum(lengths)),
        drawn=ints(drawn),
        positions=ints(position for _, position in tokens_of(spans)),
        token_rows=ints(row for row, length in enumerate(lengths) for _ in range(length)),
        row_starts=ints(row_starts),
        table_starts=ints(row * tables.shape[1] for row in range(len(spans))),
        block_ids=tables[[sequence for sequence, _, _ in spans]].flatten(),
        num_decodes=len(list(itertools.takewhile(lambda length: length == 1, lengths))),
        max_len=BLOCK_SIZE * tables.shape[1],
        run_ends=ints(start + length for start, length in zip(row_starts, _run_lengths(spans), strict=False)),
    )


def batch_for(kv: LayerKv | None, spans: list[Span], tables: Tensor, window: int | None = None) -> Batch:
    """`batch_of`, with `tables` where this layer looks for them. Any other table has only block 0.

    As in serving, a window table has only the places that its row's run can see.
    """
    if kv is None or kv.window_table is None:
        return batch_of(spans, tables)
    batch = batch_of(spans, torch.zeros_like(tables))
    entries, starts = [batch.block_ids], []
    for (sequence, start, end), length in zip(spans, _run_lengths(spans), strict=True):
        first = first_seen(start, window) // BLOCK_SIZE
        starts.append(sum(map(len, entries)) - first * kv.num_window_tables)
        own = tables[sequence, first : ceil_div(max(end, start + length), BLOCK_SIZE)]
        interleaved = own.new_zeros(len(own), kv.num_window_tables)
        interleaved[:, kv.window_table] = own
        entries.append(interleaved.flatten())
    return replace(batch, block_ids=torch.cat(entries), window_starts=ints(starts))


def tokens_of(spans: list[Span]) -> list[tuple[int, int]]:
    """The sequence and the position of each token."""
    return [(sequence, position) for sequence, start, end in spans for position in range(start, end)]


def first_seen(position: int, window: int | None) -> int:
    return max(0, position - window + 1) if window else 0


def _run_lengths(spans: list[Span]) -> list[int]:
    """The tokens in the run that starts with each row. A row that goes on where the one before ends starts none."""
    lengths, first = [0] * len(spans), 0
    for row, (sequence, start, end) in enumerate(spans):
        if not row or (sequence, start) != (spans[row - 1][0], spans[row - 1][2]):
            first = row
        lengths[first] += end - start
    return lengths
