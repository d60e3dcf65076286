"""Computes a step plan: one forward pass for all rows, then logits for the positions that need them."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ekiden_engine.backends.ops import KvCache, Ops
from ekiden_engine.models.decoder import Decoder
from ekiden_engine.runner.inputs import BatchInputs
from ekiden_engine.runner.sampler import Draw, describe_sampling, int_tensor
from ekiden_engine.scheduling.plan import Row, RowResult, StepPlan
from ekiden_transport.messages import EngineInfo, TokenLogprobs

logger = logging.getLogger(__name__)

# Logits are as wide as the vocabulary, so scoring a long prompt must not hold them all at once.
_LOGIT_ROWS_AT_ONCE = 96
_NOT_FINITE = "the model gave no finite logit to choose from"


class _Position(NamedTuple):
    """A position whose logits are needed: to sample from, or to score the prompt's next token."""

    token_index: int
    result: RowResult
    draws: tuple[Draw, ...] = ()
    next_token_id: int = 0
    num_alternatives: int | None = None


class _Query(NamedTuple):
    logit_row: int
    token_id: int
    num_alternatives: int
    result: RowResult
    answers: list[TokenLogprobs]


class Runner:
    def __init__(self, model: Decoder, ops: Ops, kv: KvCache, info: EngineInfo) -> None:
        self.pool = kv.pool
        self._kv = kv.tensor
        self._model = model
        self._ops = ops
        self._vocab_size = info.vocab_size
        self._inputs = BatchInputs(info)
        self._captured_decodes: dict[int, Callable[[], Tensor]] = {}

    def run(self, plan: StepPlan, pause: Callable[[], None]) -> list[RowResult]:
        for source, target in plan.block_copies:
            self._kv[:, :, target] = self._kv[:, :, source]
        return self._run_isolating_faults(plan.rows, pause)

    def _run_isolating_faults(self, rows: list[Row], pause: Callable[[], None]) -> list[RowResult]:
        """Computing a row again writes the same KV again, so a step that raises can be retried row by row."""
        try:
            return self._run_rows(rows, pause)
        except Exception as error:
            if len(rows) > 1:
                return [result for row in rows for result in self._run_isolating_faults([row], pause)]
            logger.exception("Request %r failed", rows[0].sequence.request.request_id)
            return [RowResult(error=f"the engine failed on this request: {error!r}")]

    def _run_rows(self, rows: list[Row], pause: Callable[[], None]) -> list[RowResult]:
        row_starts = self._inputs.fill(rows)
        hidden = self._forward(len(rows), row_starts[-1], pause)
        results = [RowResult() for _ in rows]
        positions: list[_Position] = []
        for row, row_start, result in zip(rows, row_starts, results, strict=False):
            sequence, params, offset = row.sequence, row.sequence.request.sampling, row_start - row.start
            for at in row.scored:
                positions.append(_Position(offset + at, result, (), sequence.token_ids[at + 1], params.prompt_logprobs))
            if draws := tuple(Draw(sequence, choice) for choice in row.choices):
                positions.append(_Position(offset + row.end - 1, result, draws, 0, params.logprobs))
        for start in range(0, len(positions), _LOGIT_ROWS_AT_ONCE):
            self._read_out(hidden, positions[start : start + _LOGIT_ROWS_AT_ONCE])
        return results

    def _forward(self, num_rows: int, num_tokens: int, pause: Callable[[], None]) -> Tensor:
        if num_tokens > num_rows:
            return self._model.forward(self._inputs.batch(num_rows, num_tokens), self._kv, pause)
        if num_rows not in self._captured_decodes:
            batch = self._inputs.batch(num_rows, num_tokens)
            self._captured_decodes[num_rows] = self._ops.capture(lambda: self._model.forward(batch, self._kv))
        return self._captured_decodes[num_rows]()

    def _read_out(self, hidden: Tensor, positions: list[_Position]) -> None:
        if len(positions) < hidden.shape[0]:
            hidden = self._ops.take_rows(hidden, int_tensor(position.token_index for position in positions))
        logits = self._model.logits(hidden)
        self._sample(logits, positions)

        queries: list[_Query] = []
        for logit_row, (_, result, draws, next_token_id, count) in enumerate(positions):
            if count is not None and result.error is None:
                token_ids, answers = (
                    (result.token_ids, result.logprobs) if draws else ([next_token_id], result.prompt_logprobs)
                )
                queries += [_Query(logit_row, token_id, count, result, answers) for token_id in token_ids]
        if queries:
            self._score(logits, queries)

    def _sample(self, logits: Tensor, positions: list[_Position]) -> None:
        logit_rows = [logit_row for logit_row, position in enumerate(positions) for _ in position.draws]
        if not logit_rows:
            return
        draws = [draw for position in positions for draw in position.draws]
        token_ids = self._ops.sample(logits, describe_sampling(draws, int_tensor(logit_rows))).tolist()
        for logit_row, token_id in zip(logit_rows, token_ids, strict=True):
            result = positions[logit_row].result
            result.token_ids.append(token_id)
            if token_id < 0:
                result.error = _NOT_FINITE

    def _score(self, logits: Tensor, queries: list[_Query]) -> None:
        scores = self._ops.score(
            logits,
            int_tensor(query.logit_row for query in queries),
            int_tensor(query.token_id for query in queries),
            min(self._vocab_size, max(query.num_alternatives for query in queries)),
        )
        columns = (scores.logprobs, scores.ranks, scores.top_token_ids, scores.top_logprobs)
        for query, logprob, rank, top_ids, top in zip(queries, *(each.tolist() for each in columns), strict=True):
            alternatives = list(zip(top_ids, top, strict=True))[: query.num_alternatives]
            query.answers.append(TokenLogprobs(query.token_id, logprob, rank, alternatives))
            if math.isnan(logprob):
                query.result.error = _NOT_FINITE
