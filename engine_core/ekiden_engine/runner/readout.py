"""From a step's hidden states to its tokens and logprobs. Nothing waits for the device until `results`."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from ekiden_engine.backends.ops import Ops
from ekiden_engine.models.model import Model
from ekiden_engine.runner.inputs import BatchInputs
from ekiden_engine.runner.sampler import Draw, Sampler
from ekiden_engine.scheduling.plan import Row, RowResult
from ekiden_transport.errors import RequestFailedError
from ekiden_transport.protocol.messages import TokenLogprobs

_NOT_FINITE = "the model gave no finite logit to choose from"


class _Position(Struct):
    """A position whose logits are needed: to draw from, or to score the prompt's next token."""

    token_index: int
    row: Row
    result: RowResult
    next_token_id: int = 0


class _Part(NamedTuple):
    """Tensors with one entry for each owner: token ids, and then the four of `Scores` if any owner wants them."""

    owners: list[_Position]
    tensors: list[Tensor]
    is_drawn: bool


class Readout:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        inputs: BatchInputs,
        sampler: Sampler,
        hidden: Tensor,
        rows: list[Row],
        row_starts: list[int],
    ) -> None:
        self._model = model
        self._ops = ops
        self._inputs = inputs
        self._sampler = sampler
        self._results = [RowResult() for _ in rows]
        drawing: list[_Position] = []
        scored: list[_Position] = []
        for row, row_end, result in zip(rows, row_starts[1:], self._results, strict=False):
            if row.scored and not row.sequence.is_finished:
                offset, token_ids = row_end - row.end, row.sequence.token_ids
                scored += [_Position(offset + at, row, result, token_ids[at + 1]) for at in row.scored]
            if row.choices and not row.sequence.is_finished:
                drawing.append(_Position(row_end - 1, row, result))
        inputs.next_token_ids, self._num_drawn = {}, 0
        self._parts = [
            *(self._draw(*each) for each in self._logits(hidden, drawing)),
            *(self._score_prompt(*each) for each in self._logits(hidden, scored)),
        ]
        self._tensors, self._completion = ops.download([each for part in self._parts for each in part.tensors])

    def results(self, pause: Callable[[], None]) -> list[RowResult]:
        while not self._completion.query():
            pause()
        columns = (tensor.tolist() for tensor in self._tensors)
        for part in self._parts:
            token_ids, *scores = (next(columns) for _ in part.tensors)
            for owner, token_id in zip(part.owners, token_ids, strict=True) if part.is_drawn else ():
                owner.result.token_ids.append(token_id)
                if token_id < 0:
                    owner.result.error = RequestFailedError(_NOT_FINITE)
            for owner, token_id, *own in zip(part.owners, token_ids, *scores, strict=True) if scores else ():
                _record_scores(owner, part.is_drawn, token_id, own)
        return self._results

    def _logits(self, hidden: Tensor, positions: list[_Position]) -> Iterator[tuple[Tensor, list[_Position]]]:
        for start in range(0, len(positions), self._ops.logit_rows_at_once):
            part, rows = positions[start : start + self._ops.logit_rows_at_once], hidden
            if len(part) < hidden.shape[0]:
                rows = self._ops.take_rows(hidden, self._ints(each.token_index for each in part))
            yield self._model.logits(rows), part

    def _draw(self, logits: Tensor, positions: list[_Position]) -> _Part:
        logit_rows = [index for index, each in enumerate(positions) for _ in each.row.choices]
        draws = [Draw(each.row.sequence, choice, each.row.drafts) for each in positions for choice in each.row.choices]
        sampling = self._sampler.describe(draws, logit_rows, logits.shape[1])
        token_ids = self._ops.sample(logits, sampling)

        if self._ops.runs_ahead:
            first, self._num_drawn = self._num_drawn, self._num_drawn + len(draws)
            self._inputs.drawn[first : self._num_drawn].copy_(token_ids)
            self._inputs.next_token_ids |= {draw.sequence: -1 - index for index, draw in enumerate(draws, first)}
        counts = [draw.sequence.request.sampling.logprobs for draw in draws]
        scores = self._score(logits, sampling.logit_rows, token_ids, counts)
        return _Part([positions[index] for index in logit_rows], [token_ids, *scores], is_drawn=True)

    def _score_prompt(self, logits: Tensor, positions: list[_Position]) -> _Part:
        token_ids = self._ints(each.next_token_id for each in positions)
        counts = [each.row.sequence.request.sampling.prompt_logprobs for each in positions]
        scores = self._score(logits, self._ints(range(len(positions))), token_ids, counts)
        return _Part(positions, [token_ids, *scores], is_drawn=False)

    def _score(self, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, counts: list[int | None]) -> list[Tensor]:
        if not (wanted := [count for count in counts if count is not None]):
            return []
        scores = self._ops.score(logits, logit_rows, token_ids, min(logits.shape[1], max(wanted)))
        return [scores.logprobs, scores.ranks, scores.top_token_ids, scores.top_logprobs]

    def _ints(self, values: Iterable[int]) -> Tensor:
        return self._ops.upload(torch.from_numpy(np.fromiter(values, np.int32)))


def _record_scores(owner: _Position, is_drawn: bool, token_id: int, scores: list[Any]) -> None:
    result, sampling = owner.result, owner.row.sequence.request.sampling
    if (count := sampling.logprobs if is_drawn else sampling.prompt_logprobs) is not None:
        logprob, rank, top_ids, top = scores
        alternatives = list(zip(top_ids, top, strict=True))[:count]
        (result.logprobs if is_drawn else result.prompt_logprobs).append(
            TokenLogprobs(token_id, logprob, rank, alternatives)
        )
        if math.isnan(logprob):
            result.error = RequestFailedError(_NOT_FINITE)
