"""A model whose KV is a hash of the tokens so far, so that any wrong, stale or missing slot changes its answer.

Its windows and its state hold the same hashes again, and a row that finds anything else there goes wrong.
"""

import itertools
import math
import random
from collections import Counter

from msgspec.structs import replace

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.engine import Engine
from ekiden_engine.scheduling.plan import RowResult
from ekiden_engine.speculation.draft_lengths import DraftLengthPolicy, DraftLengths
from ekiden_engine.speculation.drafters import DraftEstimate
from ekiden_engine.speculation.speculator import Speculator
from ekiden_transport.errors import RequestFailedError
from ekiden_transport.kv.pool import HostPool
from ekiden_transport.kv.shm import ShmLink
from ekiden_transport.kv.tcp import TcpLink
from ekiden_transport.protocol.messages import TokenLogprobs
from tests.support.engines import Answer, make_info, request
from tests.support.network import Network

_LOG_LEN = 8
# The fields of `CacheLayout`, for each kind of model.
LAYOUTS = {
    "plain": {},
    "windows": {"window": 6, "num_window_tables": 2},
    "state": {"num_state_blocks": 3},
    "windows and state": {"window": 9, "num_window_tables": 1, "num_state_blocks": 2},
}


def _read(context, token_id, request):
    return hash((*context, token_id, request.cache_salt is None))


def _choose(state, seed, choice, vocab_size):
    return hash((state, seed, choice)) % vocab_size


def _score(state, token_id):
    return TokenLogprobs(token_id, -float(state % 1000), 1, [])


class FakeRunner:
    """A `StepRunner` that keeps each plan, and fails the rows of any request whose id is in `poisoned`."""

    def __init__(self, info, runs_ahead, layout):
        self.info = info
        self.runs_ahead = runs_ahead
        self.layout = CacheLayout(block_size=info.block_size, **LAYOUTS[layout])
        num_blocks = self.layout.num_blocks(info.kv_tokens, info.max_num_batched_tokens)
        self.pool = HostPool(1, num_blocks, 8 * max(info.block_size, 2 + _LOG_LEN if layout != "plain" else 0))
        self.is_put_off = self.is_spoiled = lambda: False  # Asked for each row that could be.
        self.plans = []
        self.poisoned = set()
        self.num_wrong_drafts = 0
        self._blocks = self.pool.blocks[0].view("int64")
        self._drawn = {}

    def forward(self, plan, pause):
        assert sum(row.end - row.start for row in plan.rows) <= self.info.max_num_batched_tokens
        assert len(plan.rows) == len({row.sequence for row in plan.rows}) <= self.info.max_num_seqs
        assert len(plan.rows) + sum(len(row.drafts) for row in plan.rows) <= self.info.max_rows
        self.plans.append([(row.sequence.request.request_id, row.start, row.end) for row in plan.rows])
        for source, target in plan.block_copies:
            self._blocks[target] = self._blocks[source]
        pause()
        token_ids = [[*row.sequence.token_ids, *(row.drafts or self._drawn.get(row.sequence, []))] for row in plan.rows]
        rows = [replace(row, tail=row.tail.copy()) for row in plan.rows]
        return rows, token_ids, [], [row.settled(self.info.block_size) for row in rows], plan.snapshot_copies

    def sample(self, step):
        """The KV is written as late as a GPU might write it."""
        rows, token_ids, results, settled, snapshot_copies = step
        results += map(self._run_row, rows, token_ids, settled)
        for source, target in snapshot_copies:
            self._blocks[target] = self._blocks[source]
        self._drawn = {row.sequence: result.token_ids or [0] for row, result in zip(rows, results, strict=True)}

    def collect(self, step, pause):
        pause()
        return step[2]

    def _run_row(self, row, token_ids, settled):
        request, size, result = row.sequence.request, self.info.block_size, RowResult()
        if request.request_id in self.poisoned:
            return RowResult(error=RequestFailedError("poisoned"))
        context = self._blocks[row.block_ids, :size].ravel()[: row.start].tolist()
        if context and not self._has_right_tail(row, context):
            context[-1] += 1
        for at in range(row.start, row.end):
            context.append(_read(context, token_ids[at], request))
            self._blocks[row.block_ids[at // size], at % size] = context[-1]
            if at in row.scored:
                result.prompt_logprobs.append(_score(context[-1], token_ids[at + 1]))
        self._write_tail(row, context, settled)
        if row.tail.state_ids and 0 < row.start < settled and not row.is_decode and self.is_spoiled():
            self._blocks[row.tail.state_ids] = 0
            return RowResult(is_spoiled=True)
        if row.choices and not row.scored and self.is_put_off():
            return RowResult([1] * len(row.choices), is_put_off=True)
        states = context[row.start :] if row.is_decode else context[-1:]
        result.token_ids = [
            _choose(state, request.sampling.seed, request.first_choice + each, self.info.vocab_size)
            for state in states
            for each in row.choices
        ]
        self.num_wrong_drafts += list(row.drafts) != result.token_ids[: len(row.drafts)]
        return result

    def _window_slots(self, tail, positions):
        size, count = self.info.block_size, self.layout.num_window_tables
        for at, table in itertools.product(positions, range(count)):
            assert at // size >= tail.first_window_block
            yield at, table, (tail.window_ids[(at // size - tail.first_window_block) * count + table], at % size)

    def _has_right_tail(self, row, context):
        seen = range(max(0, row.start - self.layout.window + 1), row.start)
        if any(self._blocks[slot] != context[at] ^ table for at, table, slot in self._window_slots(row.tail, seen)):
            return False
        for index, block_id in enumerate(row.tail.state_ids):
            position, matrix, *log = self._blocks[block_id].tolist()[: 2 + _LOG_LEN]
            if not 0 <= position <= row.start or matrix != [0, *context][position] ^ index:
                return False
            if any(log[at % _LOG_LEN] != context[at] for at in range(position, row.start)):
                return False
        return True

    def _write_tail(self, row, context, settled):
        for at, table, slot in self._window_slots(row.tail, range(row.start, row.end)):
            self._blocks[slot] = context[at] ^ table
        for index, block_id in enumerate(row.tail.state_ids):
            page = self._blocks[block_id]
            if row.start == 0 or page[0] < settled:
                page[:2] = settled, [0, *context][settled] ^ index
            for at in range(row.start, row.end):
                page[2 + at % _LOG_LEN] = context[at]


class FakeDrafter:
    """Knows what the fake model will say, and gets a quarter of the tokens wrong."""

    def __init__(self, info):
        self._vocab_size = info.vocab_size
        self._rng = random.Random(1)

    def estimate(self, sequence):
        return DraftEstimate(kind=0) if self._rng.random() < 0.9 else None

    def catch_up(self, sequences):
        return 0

    def draft(self, lengths):
        return {sequence: self._guess(sequence, length) for sequence, length in lengths.items()}

    def _guess(self, sequence, length):
        request, context, drafts = sequence.request, [], []
        for token_id in sequence.token_ids:
            context.append(_read(context, token_id, request))
        for _ in range(length):
            guess = _choose(
                context[-1], request.sampling.seed, request.first_choice + sequence.choice, self._vocab_size
            )
            if self._rng.random() < 0.25:
                guess = (guess + 1) % self._vocab_size
            drafts.append(guess)
            context.append(_read(context, guess, request))
        return drafts


class SeededLengths(DraftLengthPolicy):
    """Draft lengths that depend on no timing. A quarter of the time there are none, and the speculator then rests."""

    def __init__(self, max_draft_len):
        super().__init__(max_draft_len)
        self._rng = random.Random(0)

    def best_lengths(self, num_rows, kinds):
        if self._rng.random() < 0.25:
            return DraftLengths({}, 0)
        return DraftLengths(dict.fromkeys(kinds, self._rng.randint(1, self._max_draft_len)), math.inf)

    def may_probe(self, num_rows, num_unread):
        return False


def fake_engine(
    network=None,
    name="alone",
    link="shm",
    blocks_per_pull=1000,
    runs_ahead=False,
    grammars=None,
    layout="plain",
    tiers=(),
    wrap_pool=None,
    **options,
):
    """An engine and its runner. `options` are fields of `EngineInfo`; with `max_draft_len`, the engine speculates."""
    network, info = network or Network(), make_info(**options)
    info = replace(info, kv_tiers=tuple(each.describe(1, info.block_size) for each in tiers))
    runner = FakeRunner(info, runs_ahead, layout)
    peers = network.peers(name)
    kv_link = ShmLink(runner.pool) if link == "shm" else TcpLink(runner.pool, peers.send)
    kv_link.max_pull_bytes = blocks_per_pull * runner.pool.block_bytes
    if wrap_pool:  # For all but the link.
        runner.pool = wrap_pool(runner.pool)
    speculator = None
    if info.max_draft_len:
        speculator = Speculator(FakeDrafter(info), info, is_fixed=False)
        speculator._policy = SeededLengths(info.max_draft_len)
    engine = network.engines[name] = Engine(
        info, runner, peers, [kv_link], lambda: network.now_s, grammars, speculator, tiers=tiers
    )
    engine.tiers._loader.answer_wait_s = 0
    return engine, runner


def count_drafts(*engines):
    """How many drafted tokens these fake engines have accepted, and how many drafts had a wrong one."""
    num_accepted = sum(engine.metrics().accepted_tokens for engine in engines)
    return num_accepted, sum(engine._runner.num_wrong_drafts for engine in engines)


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
    """Each block's count equals its holders, the free lists hold exactly the rest, and no sequence is orphaned."""
    scheduler = engine._scheduler
    pool = scheduler.pool
    holders = Counter(block_id for sequence in scheduler.running for block_id in sequence.held_block_ids)
    holders.update(block_id for plan in scheduler._in_flight for each in plan.released for block_id in each)
    holders.update(block_id for lease in engine.handoffs._leases.values() for block_id in lease._block_ids)
    metrics = engine.metrics()
    assert metrics.held_blocks == len(holders)
    holders.update(pool.pinned)
    assert [pool.num_holders(block_id) for block_id in range(pool.num_blocks)] == [
        holders[block_id] for block_id in range(pool.num_blocks)
    ]
    assert sorted([*pool._blank, *pool._evictable, *holders]) == list(range(pool.num_blocks))
    assert not any(sequence.held_block_ids for sequence in scheduler.waiting)
    assert metrics.running <= engine.info.max_num_seqs
    for sequence in scheduler.running + scheduler.waiting:
        assert engine._requests.owner_of(sequence).sequences[sequence.choice] is sequence
