"""The check of the recurrence, on a state whose scattered pages start out as NaN."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.cuda.self_test.batches import Span, batch_of
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.kv_cache import LayerState
from ekiden_engine.backends.parts import Recurrence
from ekiden_engine.cache.specs import MAX_LAG
from ekiden_engine.rounding import ceil_div


class _Run(NamedTuple):
    """Some tokens of one sequence in one step. Every sequence has the same inputs, except for rejected drafts."""

    sequence: int
    start: int
    end: int
    settled: int
    is_in_rows: bool = False  # Whether each token has a row of its own, as in a verification.
    num_rejected: int = 0  # At its end.


_LAGGED = 2 + MAX_LAG
_LENGTH = _LAGGED + 4  # The log has wrapped round by then.
_PADDING = _Run(0, -1, 0, 0)
_PREFILL = [[_Run(0, 0, _LENGTH, _LENGTH - 1)]]
_STAGES = {
    "in other chunks of a prefill": [[_Run(1, 0, 1, 0), _Run(0, 0, 2, 1)], [_Run(0, 2, _LAGGED, 2)]],
    "in a decode": [[_Run(1, 1, 2, 1), _Run(0, _LAGGED, _LAGGED + 1, _LAGGED), _PADDING]],
    "in a decode that is run again": [[_Run(0, _LAGGED, _LAGGED + 1, _LAGGED)]],
    "in a verification": [[_Run(0, _LAGGED + 1, _LAGGED + 5, _LAGGED + 1, True, num_rejected=2)]],
    "after rejected drafts": [[_Run(0, _LAGGED + 3, _LENGTH, _LAGGED + 3)]],
}
_NUM_SEQUENCES, _PAGES_PER_BLOCK, _FIRST_PAGE = 2, 3, 2
_SPARE_BYTES = 64  # After each block's pages.
_NAN_BYTE = 0xFF


def check_recur(trial: Trial, like: Tensor, _state: LayerState, _batch: Batch, given: Recurrence) -> None:
    """Check a prefill against torch, and that each way of reaching a position gives its float32 result."""
    ops, spec = trial.ops, given.spec
    recurrence = _random_like(trial, given)
    on_gpu = trial.to_gpu(recurrence)
    x = trial.random(_LENGTH + 1, like.shape[1], dtype=like.dtype)  # The last row stands for any rejected draft.
    num_blocks = ceil_div(_FIRST_PAGE + spec.num_heads, _PAGES_PER_BLOCK)
    tables = torch.randperm(_NUM_SEQUENCES * num_blocks, generator=trial.generator).int().view(_NUM_SEQUENCES, -1)
    blank, plain = (_blank_blocks(tables.numel(), each.head_bytes(spec)) for each in (ops, REFERENCE))
    rounded = x[:_LENGTH].to(ops.kv_dtype).float()
    expected = REFERENCE.recur(rounded, _state_in(plain), _batch_of(_PREFILL[0], tables), recurrence)

    def run(steps: list[list[_Run]]) -> Tensor:
        """The results of all of these steps, from a blank state."""
        blocks.copy_(trial.to_gpu(blank))
        results = []
        for runs in steps:
            inputs, batch = trial.to_gpu(x[_input_rows(runs)]), trial.to_gpu(_batch_of(runs, tables))
            results.append(ops.recur(inputs, _state_in(blocks), batch, on_gpu))
        return torch.cat(results)

    blocks = trial.to_gpu(blank)
    with trial.trying("recur"):
        trial.expect_close(trial.to_host(trial.repeat(lambda: run(_PREFILL))), expected, steps=4)
        touched = _state_in(trial.to_host(blocks)).pages[tables].flatten(1, 2).ne(_NAN_BYTE).any(2)
        trial.expect(touched.sum() == touched[0, _FIRST_PAGE:][: spec.num_heads].sum(), "writes to other pages")
        with trial.showing_low_bits():
            prefilled = trial.to_host(run(_PREFILL))
            staged = trial.to_host(trial.repeat(lambda: run(list(itertools.chain(*_STAGES.values())))))
        for difference, steps in _STAGES.items():
            rows = ints(_input_rows(list(itertools.chain(*steps))))
            bits, staged = staged[: len(rows)], staged[len(rows) :]
            is_kept = (rows >= 0) & (rows < _LENGTH)
            trial.expect_invariant(bits[is_kept], prefilled[rows[is_kept]], f"{difference} than in one prefill")


def _random_like(trial: Trial, given: Recurrence) -> Recurrence:
    """Its state decays slowly, unlike many a trained head's, so that a token that is lost or taken twice shows."""
    num_heads = given.spec.num_heads
    return replace(
        given,
        taps=trial.random(*given.taps.shape, spread=0.5),
        tap_bias=trial.random(*given.tap_bias.shape, spread=0.5),
        decay_rates=trial.random(num_heads, spread=0.05).abs(),
        step_bias=trial.random(num_heads),
        skips=None if given.skips is None else trial.random(num_heads),
    )


def _blank_blocks(num_blocks: int, page_bytes: int) -> Tensor:
    return torch.full((num_blocks, _PAGES_PER_BLOCK * page_bytes + _SPARE_BYTES), _NAN_BYTE, dtype=torch.uint8)


def _state_in(blocks: Tensor) -> LayerState:
    return LayerState(blocks[:, :-_SPARE_BYTES].view(len(blocks), _PAGES_PER_BLOCK, -1), _FIRST_PAGE)


def _input_rows(runs: list[_Run]) -> list[int]:
    """Each token's row of the inputs. That of padding is -1."""
    return [at if at < run.end - run.num_rejected else _LENGTH for run in runs for at in range(run.start, run.end)]


def _batch_of(runs: list[_Run], tables: Tensor) -> Batch:
    """A step whose main tables hold the blocks of its states."""
    spans: list[Span] = []
    run_ends, settled, token = [], [], 0
    for run in runs:
        edges = range(run.start, run.end + 1) if run.is_in_rows else (run.start, run.end)
        for start, end in itertools.pairwise(edges):
            spans.append((run.sequence, start, end))
            run_ends.append(token + run.end - start if start == run.start >= 0 else token)
            settled.append(run.settled)
            token += end - start
    batch = batch_of(spans, tables)
    return replace(batch, state_starts=batch.table_starts, run_ends=ints(run_ends), settled=ints(settled))
