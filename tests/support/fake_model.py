"""A model whose KV is a hash of the tokens so far, so that any wrong, stale or missing slot changes its answer."""

import random
from collections import Counter

from ekiden_engine.engine import Engine
from ekiden_engine.scheduling.plan import RowResult
from ekiden_transport.errors import RequestFailedError
from ekiden_transport.kv.pool import HostPool
from ekiden_transport.kv.shm import ShmLink
from ekiden_transport.kv.tcp import TcpLink
from ekiden_transport.protocol.messages import TokenLogprobs
from tests.support.engines import Answer, make_info, request
from tests.support.network import Network


def _read(context, token_id, request):
    return hash((*context, token_id, request.cache_salt is None))


def _choose(state, seed, choice, vocab_size):
    return hash((state, seed, choice)) % vocab_size


def _score(state, token_id):
    return TokenLogprobs(token_id, -float(state % 1000), 1, [])


class FakeRunner:
    def __init__(self, info, runs_ahead):
        self.info = info
        self.runs_ahead = runs_ahead
        self.pool = HostPool(1, info.kv_tokens // info.block_size, 8 * info.block_size)
        self.plans = []
        self.poisoned = set()
        self._blocks = self.pool.blocks[0].view("int64")
        self._drawn = {}

    def forward(self, plan, pause):
        assert sum(row.end - row.start for row in plan.rows) <= self.info.max_num_batched_tokens
        assert len(plan.rows) <= self.info.max_num_seqs
        self.plans.append([(row.sequence.request.request_id, row.start, row.end) for row in plan.rows])
        for source, target in plan.block_copies:
            self._blocks[target] = self._blocks[source]
        pause()
        return plan.rows, [row.sequence.token_ids + self._drawn.get(row.sequence, []) for row in plan.rows], []

    def sample(self, step):
        """The KV is written as late as a GPU might write it."""
        rows, token_ids, results = step
        results += map(self._run_row, rows, token_ids)
        self._drawn = {row.sequence: result.token_ids or [0] for row, result in zip(rows, results, strict=True)}

    def collect(self, step, pause):
        pause()
        return step[2]

    def _run_row(self, row, token_ids):
        request, size, result = row.sequence.request, self.info.block_size, RowResult()
        if request.request_id in self.poisoned:
            return RowResult(error=RequestFailedError("poisoned"))
        context = self._blocks[row.block_ids].ravel()[: row.start].tolist()
        for at in range(row.start, row.end):
            context.append(_read(context, token_ids[at], request))
            self._blocks[row.block_ids[at // size], at % size] = context[-1]
            if at in row.scored:
                result.prompt_logprobs.append(_score(context[-1], token_ids[at + 1]))
        result.token_ids = [
            _choose(context[-1], request.sampling.seed, request.first_choice + each, self.info.vocab_size)
            for each in row.choices
        ]
        return result


def fake_engine(network=None, name="alone", link="shm", blocks_per_pull=1000, runs_ahead=False, **options):
    network, runner = network or Network(), FakeRunner(make_info(**options), runs_ahead)
    peers = network.peers(name)
    kv_link = ShmLink(runner.pool) if link == "shm" else TcpLink(runner.pool, peers.send)
    kv_link.max_pull_bytes = blocks_per_pull * runner.pool.block_bytes
    engine = network.engines[name] = Engine(runner.info, runner, peers, [kv_link], lambda: network.now_s)
    return engine, runner


def random_request(rng, request_id, info):
    stem = random.Random(rng.randrange(3)).choices(range(50), k=rng.randrange(40))
    prompt = [*stem, *rng.choices(range(50), k=rng.randrange(4)), 7][: info.max_sequence_len - 1]
    return request(
        request_id,
        prompt,
        priority=rng.choice([0, 0, 0, -1, 1]),
        cache_salt=rng.choice([None, None, "a"]),
        n=min(rng.choice([1, 1, 2, 4]), info.max_num_seqs),
        max_tokens=rng.choice([0, 1, 5, 30]),
        seed=rng.randrange(1000),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )


def expected_answer(request, choice, info):
    """What the fake model says with no paging, batching or caching."""
    sampling, prompt, context, answer = request.sampling, request.prompt_token_ids, [], Answer()

    def read(token_id):
        context.append(_read(context, token_id, request))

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
    holders.update(block_id for plan in scheduler._in_flight for each in plan.released for block_id in each)
    holders.update(block_id for lease in engine.handoffs._leases.values() for block_id in lease._block_ids)
    assert engine.metrics().held_blocks == len(holders)
    holders.update(pool.pinned)
    assert [pool.num_holders(block_id) for block_id in range(pool.num_blocks)] == [
        holders[block_id] for block_id in range(pool.num_blocks)
    ]
    assert sorted([*pool._blank, *pool._evictable, *holders]) == list(range(pool.num_blocks))
    assert not any(sequence.block_ids for sequence in scheduler.waiting)
    assert engine.metrics().running <= engine.info.max_num_seqs
