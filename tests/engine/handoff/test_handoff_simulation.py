"""Real engines over a fake model and a hostile network. Any wrong KV would change an answer."""

import contextlib
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
from msgspec.structs import replace

from ekiden_engine.handoff.states import LEASE_TRANSITIONS, RESERVATION_TRANSITIONS, Event, ReservationState
from ekiden_transport.errors import NotFoundError
from ekiden_transport.protocol.messages import PrepRecv, RemoteSend, Submit
from tests.support.engines import Answer, Collector
from tests.support.fake_model import LAYOUTS, audit_blocks, count_drafts, expected_answer, fake_engine, random_request
from tests.support.network import Network

TICK_S = 0.1


class Node:
    def __init__(self, network, name, **options):
        self.name = name
        self.engine, self.runner = fake_engine(network, name, **options)
        self.engine.on_outputs = self.seen = Collector()
        self.engine.on_pause = lambda: network.deliver(name)
        self.frozen_until_s = 0

    @property
    def is_dead(self):
        return self.frozen_until_s == float("inf")

    def has_ended(self, request_id):
        return self.is_dead or not self.engine.is_open(request_id)


@dataclass
class Plan:
    request: Submit
    prefill: Node
    decode: Node
    is_disturbed: bool = False  # Aborted or abandoned, so it may lack an answer.
    before_migration: dict = field(default_factory=dict)  # By choice: what the prefill engine had answered.

    def answer(self, choice):
        """All that the client has been given for one choice."""
        id = self.request.request_id
        if not self.before_migration:
            return self.decode.seen.answers[id, choice]
        before, after = self.before_migration[choice], self.decode.seen.answers[resumed_id(id, choice), 0]
        return Answer(before.token_ids + after.token_ids, finish_reason=after.finish_reason or before.finish_reason)


def resumed_id(id, choice):
    return f"{id}.{choice}" if choice else id


def in_mlc_order(rng, plan):
    """Like the next two, this is a router that takes one action each time that it is resumed."""
    request, prefill, decode, id = plan.request, plan.prefill, plan.decode, plan.request.request_id
    end = rng.choice([-1, rng.randrange(len(request.prompt_token_ids))])
    decode.engine.add(PrepRecv(request, end))
    while id not in decode.seen.reservations:
        if decode.has_ended(id):
            return
        yield
    reservation = decode.seen.reservations[id]
    for attempt in range(rng.choice([0, 1, 1, 1, 1, 1, 2])):
        begin, send = rng.choice([0, reservation.prefix_matched_length]), replace(request, request_id=f"{id}/{attempt}")
        prefill.engine.add(RemoteSend(send, begin, end, reservation.ticket))
        while not prefill.has_ended(send.request_id) and rng.random() > 0.005:
            yield
    if rng.random() < 0.05:
        plan.is_disturbed = True
        return
    for _ in range(rng.choice([1, 1, 2])):
        with contextlib.suppress(NotFoundError):
            decode.engine.handoffs.start_generate(id, end)


def in_vllm_order(rng, plan):
    request, prefill, id = plan.request, plan.prefill, f"{plan.request.request_id}/0"
    sampling = replace(request.sampling, max_tokens=rng.choice([1, 1, 9]))
    prefill.engine.add(replace(request, request_id=id, sampling=sampling, export_kv=True))
    while not prefill.has_ended(id):
        yield
    for _ in range(rng.choice([0, 0, 0, 5, 60])):
        yield
    if rng.random() < 0.05:
        plan.is_disturbed = True
    else:
        plan.decode.engine.add(replace(request, kv_ticket=prefill.seen.tickets.get(id)))


def with_a_migration(rng, plan):
    request = plan.request = replace(plan.request, sampling=replace(plan.request.sampling, prompt_logprobs=None))
    source, id = plan.prefill, f"{request.request_id}/0"
    source.engine.add(replace(request, request_id=id))
    for _ in range(rng.randrange(12)):
        yield
    source.engine.migrate(id)
    while not source.has_ended(id):
        yield
    tickets = source.seen.failures[id].tickets if id in source.seen.failures else {}
    for choice in range(request.sampling.n):
        before = plan.before_migration[choice] = source.seen.answers[id, choice]
        if before.finish_reason in (None, "abort"):
            resumed = replace(
                request,
                request_id=resumed_id(request.request_id, choice),
                sampling=replace(request.sampling, n=1),
                first_choice=choice,
                output_token_ids=before.token_ids,
                kv_ticket=tickets.get(choice),
            )
            plan.decode.engine.add(resumed)


def simulate(seed, is_hostile, make_node=Node):
    rng = random.Random(seed)
    network = Network(seed, *((rng.choice([0, 0.1, 0.3]), 0.2, rng.choice([0.5, 8])) if is_hostile else ()))
    options = {
        "kv_tokens": 4 * rng.choice([20, 30, 200]),
        "max_num_seqs": rng.choice([4, 16]),
        "max_num_batched_tokens": rng.choice([3, 7, 64]),
        "enable_prefix_caching": rng.random() < 0.7,
        "link": rng.choice(["shm", "tcp"]),
        "blocks_per_pull": rng.choice([1, 3, 100]),
        "kv_lease_timeout_s": 4,
        "runs_ahead": rng.random() < 0.5,
        "max_draft_len": (0, 2, 6)[seed % 3],
        "layout": list(LAYOUTS)[seed % len(LAYOUTS)],
    }
    nodes = [make_node(network, name, **options) for name in "abc"]
    for node in nodes:
        node.runner.is_put_off = lambda: rng.random() < 0.03
    unsent = [Plan(random_request(rng, str(i), nodes[0].engine.info), *rng.choices(nodes, k=2)) for i in range(20)]
    plans, routers = [], []
    while unsent or routers or not all(node.is_dead or node.engine.is_empty() for node in nodes):
        network.now_s += TICK_S
        assert network.now_s < 1000, "every request must end in bounded time"
        while unsent and rng.random() < 0.3:
            plans.append(unsent.pop())
            routers.append(
                rng.choice([in_mlc_order, in_mlc_order, in_vllm_order, in_vllm_order, with_a_migration])(rng, plans[-1])
            )
        routers = [router for router in routers if next(router, "done") != "done"]
        if is_hostile:
            disturb(rng, network, nodes, plans)
        for node in nodes:
            if network.now_s >= node.frozen_until_s:
                network.deliver(node.name)
                node.engine.step()
                audit_blocks(node.engine)
    return nodes, plans


def disturb(rng, network, nodes, plans):
    if plans and rng.random() < 0.08:
        plan = rng.choice(plans[-8:])
        if rng.random() < 0.5:
            plan.is_disturbed = True
            plan.decode.engine.abort(plan.request.request_id)
        else:
            plan.prefill.engine.abort(f"{plan.request.request_id}/0")
    node = rng.choice(nodes)
    if rng.random() < 0.01:
        node.frozen_until_s = max(node.frozen_until_s, network.now_s + rng.choice([1, 6]))
    if rng.random() < 0.002:
        node.frozen_until_s = float("inf")
        node.runner.pool.blocks[:] = 255


def check(nodes, plans):
    for node in nodes:
        assert node.is_dead or node.engine.metrics().held_blocks == node.engine.metrics().leases == 0
    for plan in plans:
        id, seen = plan.request.request_id, plan.decode.seen
        has_expired = id in seen.failures and seen.failures[id].kind == "not_found"
        for choice in range(plan.request.sampling.n):
            answer, expected = plan.answer(choice), expected_answer(plan.request, choice, plan.decode.engine.info)
            if answer.finish_reason in ("stop", "length"):
                assert (answer.token_ids, answer.finish_reason) == (expected.token_ids, expected.finish_reason)
                assert choice > 0 or answer.prompt_logprobs == expected.prompt_logprobs
            else:
                assert plan.is_disturbed or plan.decode.is_dead or has_expired
                assert answer.token_ids == expected.token_ids[: len(answer.token_ids)]


@pytest.mark.parametrize("seed", range(40))
def test_on_a_sound_network_every_request_gets_its_answer(seed):
    nodes, plans = simulate(seed, is_hostile=False)
    check(nodes, plans)
    assert sum(node.engine.metrics().handoffs for node in nodes) > 0
    if nodes[0].engine.info.max_draft_len:
        assert min(count_drafts(*(node.engine for node in nodes))) > 0


def test_on_a_hostile_network_no_block_leaks_and_no_wrong_kv_is_adopted(monkeypatch):
    taken = set()

    class Recording(dict):
        def get(self, event):
            taken.add((self.state, event))
            return super().get(event)

    legal = set()
    for table in (RESERVATION_TRANSITIONS, LEASE_TRANSITIONS):
        for state, row in table.items():
            legal |= {(state, event) for event in row}
            monkeypatch.setitem(table, state, recording := Recording(row))
            recording.state = state
    totals = Counter()
    for seed in range(150):
        try:
            nodes, plans = simulate(seed, is_hostile=True)
            check(nodes, plans)
        except AssertionError as error:
            error.add_note(f"with seed {seed}")
            raise
        for node in nodes:
            if node.engine.info.max_draft_len:
                accepted, wrong = count_drafts(node.engine)
                metrics = node.engine.metrics()
                moved = sum(bool(failure.tickets) for failure in node.seen.failures.values())
                totals.update(
                    accepted=accepted, wrong=wrong, preempted=metrics.preemptions, handed=metrics.handoffs, moved=moved
                )
    assert min(totals.values()) > 50, f"engines that speculate must meet each of these often: {totals}"
    # No router here starts a request before its reservation has been answered.
    assert legal - taken == {(ReservationState.QUEUED, Event.START)}
