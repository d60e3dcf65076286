"""A model whose KV is a hash of the tokens so far, so that any wrong, stale or missing slot changes its answer."""

from collections import Counter

from ekiden_engine.scheduling.plan import RowResult
from ekiden_transport.messages import TokenLogprobs
from tests.support.engines import Answer


def _choose(state, seed, choice, vocab_size):
    return hash((state, seed, choice)) % vocab_size


def _score(state, token_id):
    return TokenLogprobs(token_id, -float(state % 1000), 1, [])


class FakeRunner:
    def __init__(self, info):
        self.info = info
        self.blocks = [[None] * info.block_size for _ in range(info.kv_tokens // info.block_size)]
        self.plans = []
        self.poisoned = set()

    def run(self, plan):
        assert sum(row.end - row.start for row in plan.rows) <= self.info.max_num_batched_tokens
        assert len(plan.rows) <= self.info.max_num_seqs
        self.plans.append([(row.sequence.request.request_id, row.start, row.end) for row in plan.rows])
        for source, target in plan.block_copies:
            self.blocks[target] = self.blocks[source].copy()
        return [self._run_row(row) for row in plan.rows]

    def _run_row(self, row):
        sequence, size, result = row.sequence, self.info.block_size, RowResult()
        if sequence.request.request_id in self.poisoned:
            return RowResult(error="poisoned")
        context = [self.blocks[sequence.block_ids[at // size]][at % size] for at in range(row.start)]
        for at in range(row.start, row.end):
            context.append(hash((*context, sequence.token_ids[at], sequence.request.cache_salt or "")))
            self.blocks[sequence.block_ids[at // size]][at % size] = context[-1]
            if at in row.scored:
                result.prompt_logprobs.append(_score(context[-1], sequence.token_ids[at + 1]))
        for choice in row.choices:
            result.token_ids.append(_choose(context[-1], sequence.request.sampling.seed, choice, self.info.vocab_size))
        return result


def expected_answer(request, choice, info):
    """What the fake model says with no paging, batching or caching."""
    sampling, prompt, context, answer = request.sampling, request.prompt_token_ids, [], Answer()

    def read(token_id):
        context.append(hash((*context, token_id, request.cache_salt or "")))

    for token_id in prompt:
        if context and sampling.prompt_logprobs is not None:
            answer.prompt_logprobs.append(_score(context[-1], token_id))
        read(token_id)
    answer.finish_reason = "length"
    while len(answer.token_ids) < min(sampling.max_tokens, info.max_sequence_len - len(prompt)):
        answer.token_ids.append(_choose(context[-1], sampling.seed, choice, info.vocab_size))
        if answer.token_ids[-1] in info.eos_token_ids and not sampling.ignore_eos:
            answer.finish_reason = "stop"
            break
        read(answer.token_ids[-1])
    return answer


def audit_blocks(engine):
    """Each block's count equals its holders, and the free lists hold exactly the rest."""
    scheduler = engine._scheduler
    pool = scheduler.pool
    holders = Counter(block_id for sequence in scheduler.running for block_id in sequence.block_ids)
    assert [pool.num_holders(block_id) for block_id in range(pool.num_blocks)] == [
        holders[block_id] for block_id in range(pool.num_blocks)
    ]
    assert sorted([*pool._blank, *pool._evictable, *holders]) == list(range(pool.num_blocks))
    assert not any(sequence.block_ids for sequence in scheduler.waiting)
    assert engine.metrics().held_blocks == len(holders)
    assert engine.metrics().running <= engine.info.max_num_seqs
