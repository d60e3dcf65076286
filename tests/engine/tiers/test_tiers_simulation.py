"""Engines with a fake model share two tiers that lag, hang, overflow and rot. Any wrong KV would change an answer."""

import functools
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.engine.handoff import test_handoff_simulation as handoffs
from tests.support.fake_model import LAYOUTS, audit_blocks, expected_answer, random_request
from tests.support.network import Network
from tests.support.tiers import LatePool, damage, inline_tier, kv_files, workers_of

DISK_BYTES = 150 * 4096


class Node(handoffs.Node):
    def __init__(self, folder, rng, network, name, **options):
        self._folder, self._rng, self._network = folder, rng, network
        self._tiers = inline_tier(folder, "memory", 30 * 4096), inline_tier(folder, "disk", DISK_BYTES)
        self._hung_until_s = dict.fromkeys(workers_of(*self._tiers), 0)
        for worker in self._hung_until_s:
            worker.is_held = True
        late = functools.partial(LatePool, is_due=lambda: rng.random() < 0.6)
        options |= {"enable_prefix_caching": True, "tiers": self._tiers, "wrap_pool": rng.choice([None, late])}
        super().__init__(network, name, **options)
        step = self.engine.step
        self.engine.on_pause = lambda: (network.deliver(name), self._work())
        self.engine.step = lambda: (self._work(), step())

    def _work(self):
        rng, now_s = self._rng, self._network.now_s
        for worker, hung_until_s in self._hung_until_s.items():
            if rng.random() < 0.0005:
                self._hung_until_s[worker] = now_s + 4
            elif now_s >= hung_until_s:
                worker.run(rng.choice([0, 2, 100, 100]))
        if rng.random() < 0.03 and (files := kv_files(self._folder)):
            damage(rng.choice(files[:40]), rng)
        self.engine.tiers.advance()


def simulate(folder, seed):
    """Each engine is now and then replaced, and its requests then go on elsewhere."""
    rng, network, totals = random.Random(seed), Network(), Counter()
    options = {
        "kv_tokens": 4 * rng.choice([20, 30, 60]),
        "max_num_batched_tokens": rng.choice([3, 7, 64]),
        "runs_ahead": rng.random() < 0.5,
        "max_draft_len": (0, 0, 4)[seed % 3],
        "layout": list(LAYOUTS)[seed % len(LAYOUTS)],
    }
    nodes = [Node(folder, rng, network, name, **options) for name in "ab"]
    info = nodes[0].engine.info
    unsent = [random_request(rng, str(index), info) for index in range(25)]
    running = {}  # By id: the node, the request as it was first sent, and the tokens from before that node.

    def count(node):
        metrics = node.engine.metrics()
        totals.update(metrics.kv_tier_hits, errors=sum(metrics.kv_tier_errors.values()), preempted=metrics.preemptions)

    while unsent or running:
        network.now_s += 0.05
        assert network.now_s < 500, "every request must end in bounded time"
        if unsent and rng.random() < 0.2:
            each, node = unsent.pop(), rng.choice(nodes)
            running[each.request_id] = node, each, []
            node.engine.add(each)
        if running and rng.random() < 0.02:
            id = rng.choice(list(running))
            running.pop(id)[0].engine.abort(id)
        if rng.random() < 0.003:
            rng.choice(nodes).engine.reset_prefix_cache(force=True)
        if rng.random() < 0.02:
            count(dead := nodes.pop(0))
            nodes.append(Node(folder, rng, network, dead.name, **options))
            for id, (node, each, before) in list(running.items()):
                if node is dead and each.sampling.n == 1 and each.sampling.prompt_logprobs is None:
                    running[id] = nodes[0], each, before + dead.seen.answers[id, 0].token_ids
                    nodes[0].engine.add(replace(each, output_token_ids=running[id][2]))
                elif node is dead:
                    del running[id]
        for node in nodes:
            node.engine.step()
            audit_blocks(node.engine)
        for id, (node, each, before) in list(running.items()):
            if not node.engine.is_open(id):
                del running[id]
                assert id not in node.seen.failures
                for choice in range(each.sampling.n):
                    answer, expected = node.seen.answers[id, choice], expected_answer(each, choice, info)
                    assert before + answer.token_ids == expected.token_ids
                    assert choice > 0 or answer.prompt_logprobs == expected.prompt_logprobs
    for node in nodes:
        node.engine.step()
        assert node.engine.metrics().held_blocks == 0
        count(node)
    assert 4096 * len(kv_files(folder / "disk")) <= DISK_BYTES
    return totals


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 150), marks=pytest.mark.slow)], ids=str)
def test_through_kills_aborts_resets_and_damage_every_answer_is_right_and_no_block_leaks(tmp_path, seeds):
    totals = Counter()
    for seed in seeds:
        try:
            totals += simulate(tmp_path / str(seed), seed)
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
    assert min(totals[name] for name in ("memory", "disk", "errors", "preempted")) > 5, totals


@pytest.mark.parametrize("seeds", [range(3, 6), pytest.param(range(6, 80), marks=pytest.mark.slow)], ids=str)
def test_handoffs_and_migrations_go_on_beside_them(tmp_path, seeds):
    num_hits = 0
    for seed in seeds:
        make_node = functools.partial(Node, tmp_path / str(seed), random.Random(seed))
        try:
            nodes, plans = handoffs.simulate(seed, seed // 4 % 2, make_node)
            handoffs.check(nodes, plans)
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
        num_hits += sum(sum(node.engine.metrics().kv_tier_hits.values()) for node in nodes)
    assert num_hits > 100
