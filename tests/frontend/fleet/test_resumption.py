"""The fleet over engines in this process, which a chosen request can kill and a seeded hand can drain."""

import asyncio
import random

import pytest

from ekiden_frontend.fleet.crash_blame import PoisonedRequestError
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.health import drain
from ekiden_frontend.router.policies import MODES
from ekiden_transport.client.streams import EngineClient
from tests.support.engines import request
from tests.support.fake_model import audit_blocks, count_drafts, expected_answer, fake_engine, random_request
from tests.support.network import Network

POISON = [13] * 9


class LocalClient(EngineClient):
    reset = reset_prefix_cache = debug = None

    def __init__(self, network, **options):
        super().__init__()
        self.name = str(len(network.engines))
        self.engine, _ = fake_engine(network, self.name, **options)
        self.engine.on_outputs, self.info = self._deliver, self.engine.info
        self._inbox = []

    async def metrics(self):
        return self.engine.metrics()

    def step(self):
        messages, self._inbox = self._inbox, []
        for message in messages:
            self.engine.handle(message)
        self.engine.step()
        audit_blocks(self.engine)
        if any(each.token_ids[:9] == POISON and each.num_generated > 2 for each in self.engine._scheduler.running):
            self.close("poisoned")

    def _send(self, message):
        self._inbox.append(message)

    def _disconnect(self, reason):
        pass


async def simulate(requests, roles, mode, meddle=lambda fleet: None, **options):
    """Each request's tokens by choice, or its error."""
    network = Network()
    fleet = Fleet([LocalClient(network, **options) for _ in roles], roles, MODES[mode], 0)

    async def read(each):
        stream, tokens = fleet.start(each, []), [[] for _ in range(each.sampling.n)]
        try:
            async for output in stream:
                tokens[output.choice] += output.token_ids
            return tokens
        finally:
            stream.close()

    reading = asyncio.gather(*map(read, requests), return_exceptions=True)
    while not (reading.done() and all(member.client.engine.is_empty() for member in fleet.members)):
        network.now_s += 0.1
        for member in fleet.members:
            if member.state == "dead":
                member.attach(LocalClient(network, **options))
                member.incidents.restarts += 1
            network.deliver(member.client.name)
            member.client.step()
        if not reading.done():
            meddle(fleet)
        await asyncio.sleep(0)
    assert not fleet.members.open_attempts
    assert not any(member.client.engine.metrics().held_blocks for member in fleet.members)
    return reading.result(), fleet


def expected(each, info):
    return [expected_answer(each, choice, info).token_ids for choice in range(each.sampling.n)]


def survive_kills_and_drains(seed, max_draft_len):
    """Check the answers, and return the counts of good and wrong drafts on the engines that are left."""
    rng, drains, kills = random.Random(seed), [], iter(range(3))

    def meddle(fleet):
        member = rng.choice(list(fleet.members))
        if rng.random() < 0.05 and next(kills, None) is not None:
            member.client.close()
        elif rng.random() < 0.1:
            member.is_draining = False
        elif rng.random() < 0.1:
            drains.append(asyncio.create_task(drain(member, fleet.members)))

    info = fake_engine(kv_tokens=(kv_tokens := rng.choice([120, 800])))[0].info
    requests = [random_request(rng, str(index), info) for index in range(12)]
    options = {"kv_tokens": kv_tokens, "runs_ahead": seed % 2, "link": rng.choice(["shm", "tcp"])}
    answers, fleet = asyncio.run(
        simulate(
            requests,
            ["prefill", "decode", "decode"],
            rng.choice(list(MODES)),
            meddle,
            max_draft_len=max_draft_len,
            **options,
        )
    )
    assert answers == [expected(each, info) for each in requests]
    return count_drafts(*(member.client.engine for member in fleet.members))


@pytest.mark.parametrize("seed", range(40))
def test_kills_and_drains_at_any_moment_change_no_answer(seed):
    assert survive_kills_and_drains(seed, max_draft_len=0) == (0, 0)


def test_nor_do_they_while_the_engines_speculate():
    counts = [survive_kills_and_drains(seed, max_draft_len=4) for seed in range(40, 70)]
    num_accepted, num_wrong = map(sum, zip(*counts, strict=True))
    assert num_accepted > 100
    assert num_wrong > 100


@pytest.mark.parametrize("num_engines", [1, 2])
def test_a_request_that_kills_engines_fails_alone(num_engines):
    innocent = [request(str(seed), [seed], n=2, seed=seed, max_tokens=60, ignore_eos=True) for seed in range(3)]
    requests = [*innocent, request("poison", POISON, seed=0, ignore_eos=True)]
    (*answers, error), fleet = asyncio.run(simulate(requests, ["both"] * num_engines, "round-robin"))
    assert isinstance(error, PoisonedRequestError)
    assert answers == [expected(each, fleet.info) for each in innocent]
    assert sum(member.incidents.restarts for member in fleet.members) <= 5
