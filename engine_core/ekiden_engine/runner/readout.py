"""From a step's hidden states to its tokens and logprobs. Nothing waits for the device until `results`."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from ekiden_engine.backends.ops import Ops
from ekiden_engine.models.model import Model
from ekiden_engine.runner.inputs import BatchInputs
from ekiden_engine.runner.sampler import Draw, Sampler
from ekiden_engine.scheduling.plan import Pause, Row, RowResult
from ekiden_transport.errors import RequestFailedError
from ekiden_transport.protocol.messages import TokenLogprobs


class _Position(Struct, gc=False):
    """A position whose logits are needed: to draw from, or to score the prompt's next token."""

    token_index: int
    row: Row
    result: RowResult
    next_token_id: int = 0


class _Part(NamedTuple):
    """What was read from one batch of logits. Each tensor has one entry for each position."""

    positions: list[_Position]  # One that draws for several choices is repeated.
    tensors: list[Tensor]  # The token ids, and then the four of `Scores` if any position wants them.
    is_drawn: bool  # If not, the tokens are the prompt's own.


class Readout:
    """Draws and scores the tokens of one step. Making it queues the work, and `results` waits for it."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        inputs: BatchInputs,
        sampler: Sampler,
        hidden: Tensor,
        rows: list[Row],
        row_ends: list[int],
    ) -> None:
        self._model = model
        self._ops = ops
        self._inputs = inputs
        self._sampler = sampler
        self._results = [RowResult() for _ in rows]
        drawing: list[_Position] = []
        scored: list[_Position] = []
        for row, row_end, result in zip(rows, row_ends, self._results, strict=False):
            if row.is_void:
                continue
            if row.scored:
                offset = row_end - row.end
                prompt = row.sequence.request.prompt_token_ids
                scored += [_Position(offset + at, row, result, prompt[at + 1]) for at in row.scored]
            if row.choices:
                drawing.append(_Position(row_end - 1, row, result))
        inputs.next_token_ids = {}
        self._num_drawn = 0
        sampler.start_step()
        self._parts = [self._draw(logits, positions) for logits, positions in self._logits(hidden, drawing)]
        self._parts += [self._score_prompt(logits, positions) for logits, positions in self._logits(hidden, scored)]
        self._tensors, self._completion = ops.download([each for part in self._parts for each in part.tensors])

    def results(self, pause: Pause) -> list[RowResult]:
        """Wait for the device, and return the result of each row."""
        while not self._completion.query():
            pause()
        columns = (tensor.tolist() for tensor in self._tensors)
        for part in self._parts:
            token_ids, *scores = [next(columns) for _ in part.tensors]
            if part.is_drawn:
                for position, token_id in zip(part.positions, token_ids, strict=True):
                    position.result.token_ids.append(token_id)
                    if token_id < 0:
                        _fail_as_not_finite(position.result)
            if scores:
                for position, token_id, *own in zip(part.positions, token_ids, *scores, strict=True):
                    _record_scores(position, part.is_drawn, token_id, own)
        return self._results

    def _logits(self, hidden: Tensor, positions: list[_Position]) -> Iterator[tuple[Tensor, list[_Position]]]:
        """The logits of these positions, as many at a time as the backend takes."""
        for start in range(0, len(positions), self._ops.logit_rows_at_once):
            part = positions[start : start + self._ops.logit_rows_at_once]
            wanted = hidden
            if len(part) < hidden.shape[0]:
                wanted = self._ops.take_rows(hidden, self._ints(each.token_index for each in part))
            yield self._model.logits(wanted), part

    def _draw(self, logits: Tensor, positions: list[_Position]) -> _Part:
        logit_rows = [index for index, each in enumerate(positions) for _ in each.row.choices]
        draws = [
            Draw(each.row.sequence, choice, each.row.drafts, each.result)
            for each in positions
            for choice in each.row.choices
        ]
        sampling = self._sampler.describe(draws, logit_rows, logits.shape[1])
        token_ids = self._ops.sample(logits, sampling)
        if self._ops.runs_ahead:
            self._leave_for_next_step(draws, token_ids)
        counts = [draw.sequence.request.sampling.logprobs for draw in draws]
        scored_rows = sampling.logit_rows
        if self._sampler.processes_logprobs and any(count is not None for count in counts):
            logits, scored_rows = self._ops.processed_logits(logits, sampling, token_ids), self._ints(range(len(draws)))
        scores = self._score(logits, scored_rows, token_ids, counts)
        return _Part([positions[index] for index in logit_rows], [token_ids, *scores], is_drawn=True)

    def _leave_for_next_step(self, draws: list[Draw], token_ids: Tensor) -> None:
        """Keep the tokens on the device, where the next step can read them before the host has."""
        first = self._num_drawn
        self._num_drawn += len(draws)
        self._inputs.drawn[first : self._num_drawn].copy_(token_ids)
        self._inputs.next_token_ids |= {
            draw.sequence: -1 - index  # As `Batch.token_ids` refers to `drawn[index]`.
            for index, draw in enumerate(draws, first)
            if draw.choice == draw.sequence.choice  # A leader also draws for its forks.
        }

    def _score_prompt(self, logits: Tensor, positions: list[_Position]) -> _Part:
        token_ids = self._ints(each.next_token_id for each in positions)
        counts = [each.row.sequence.request.sampling.prompt_logprobs for each in positions]
        scores = self._score(logits, self._ints(range(len(positions))), token_ids, counts)
        return _Part(positions, [token_ids, *scores], is_drawn=False)

    def _score(self, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, counts: list[int | None]) -> list[Tensor]:
        """The tensors of `Scores`, or none if no count of alternatives is given."""
        wanted = [count for count in counts if count is not None]
        if not wanted:
            return []
        scores = self._ops.score(logits, logit_rows, token_ids, min(logits.shape[1], max(wanted)))
        return [scores.logprobs, scores.ranks, scores.top_token_ids, scores.top_logprobs]

    def _ints(self, values: Iterable[int]) -> Tensor:
        return self._ops.upload(torch.from_numpy(np.fromiter(values, np.int32)))


def _record_scores(position: _Position, is_drawn: bool, token_id: int, scores: list[Any]) -> None:
    """Add a token's logprobs to its row's result, if its request asks for them."""
    result = position.result
    sampling = position.row.sequence.request.sampling
    count = sampling.logprobs if is_drawn else sampling.prompt_logprobs
    if count is None:
        return
    logprob, rank, top_token_ids, top_logprobs = scores
    alternatives = list(zip(top_token_ids, top_logprobs, strict=True))[:count]
    while alternatives and alternatives[-1][1] == -math.inf:  # It could not have been drawn.
        alternatives.pop()
    recorded = result.logprobs if is_drawn else result.prompt_logprobs
    recorded.append(TokenLogprobs(token_id, logprob, rank, alternatives))
    if math.isnan(logprob):
        _fail_as_not_finite(result)


def _fail_as_not_finite(result: RowResult) -> None:
    result.error = result.error or RequestFailedError("the model gave no finite logit to choose from")
