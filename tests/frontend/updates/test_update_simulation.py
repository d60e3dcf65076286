"""Seeded updates, pauses and adapters under faults: each answer is that of the versions which its request names."""

import asyncio
import contextlib
import random

import pytest
from msgspec.structs import replace

from ekiden_frontend.config import LoraModule
from ekiden_frontend.fleet.crash_blame import PoisonedRequestError
from ekiden_frontend.router.policies import MODES
from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError
from tests.support.engines import make_info, random_tokens, request
from tests.support.fake_model import expected_answer, random_request
from tests.support.simulated_fleet import poison
from tests.support.simulated_updates import BAD, FIRST_WEIGHTS, UpdatingSimulation, with_weights

TOPOLOGIES = [["both"], ["both"] * 2, ["both"] * 3, ["prefill", "decode"], ["prefill", "decode", "decode"]]


def simulate(seed, operator, roles=None, **options):
    rng = random.Random(seed)
    engines = [(role, {"splits_outputs": True}) for role in roles or TOPOLOGIES[seed % len(TOPOLOGIES)]]
    return UpdatingSimulation(engines, operator, rng, **{"mode": rng.choice(list(MODES))} | options)


def long_request(id, max_tokens=60, **sampling):
    return request(id, random_tokens(0, 9, 40), seed=1, max_tokens=max_tokens, ignore_eos=True, **sampling)


def steady_requests(rng, count=40):
    """With when each arrives."""
    requests = [random_request(rng, str(index), make_info()) for index in range(count)]
    return requests, [0.001 + rng.random() * 4 for _ in requests]


def faults(rng, count):
    """Kills and freezes, which favour an engine that is being refilled."""
    left = [rng.choice(["kill", "kill", "freeze"]) for _ in range(count)]

    def meddle(simulation):
        client = rng.choice(list(simulation.fleet.members)).client
        if left and client.is_reachable and rng.random() < (0.1 if client.is_refilling else 0.015):
            if left.pop() == "kill":
                client.close("killed")
            else:
                client.is_frozen = True

    return meddle


async def update(simulation, weights):
    """As a trainer does, which tries again if every engine has died before it could check them."""
    while True:
        try:
            return await simulation.live.weights.update_from_folder(weights, None)
        except EngineUnavailableError:
            await asyncio.sleep(0.1)


def expected_tokens(simulation, each, choice, num_tokens):
    """Each range as its version makes it, from the tokens before."""
    token_ids = []
    for version, start, end in simulation.streams[each.request_id].history.spans(choice, num_tokens):
        assert start == len(token_ids)
        sampling = replace(each.sampling, max_tokens=end - start)
        rest = replace(each, prompt_token_ids=each.prompt_token_ids + token_ids, sampling=sampling)
        token_ids += expected_answer(rest, choice, with_weights(simulation.fleet.info, version.weights)).token_ids
    return token_ids


def assert_one_version_is_left(simulation, weights, adapters=()):
    assert [each.weights for each in simulation.fleet.members] == [weights] * len(simulation.engines)
    assert not any(each.is_updating for each in simulation.fleet.members)
    assert simulation.fleet.info.weights == weights
    assert set(+simulation.store.counts) == {FIRST_WEIGHTS, weights, *adapters}


@pytest.mark.parametrize("seed", range(40))
def test_a_roll_out_fails_no_request_and_gives_each_one_version(seed):
    rng, finished_s = random.Random(seed), {}

    async def roll_out_twice(simulation):
        for weights in ("40", "30"):
            await asyncio.sleep(rng.random())
            await update(simulation, weights)
            finished_s[weights] = simulation.network.now_s

    simulation = simulate(seed, roll_out_twice, start_s=rng.choice([0.05, 1]))
    requests, arrivals_s = steady_requests(rng)
    results = simulation.run(requests, faults(rng, 3), arrivals_s)
    for each, arrival_s, result in zip(requests, arrivals_s, results, strict=True):
        weights = simulation.streams[each.request_id].weights
        info = with_weights(simulation.fleet.info, weights)
        assert result == [expected_answer(each, choice, info) for choice in range(each.sampling.n)]
        assert all(int(weights) <= int(done) for done, done_s in finished_s.items() if arrival_s > done_s)
    assert_one_version_is_left(simulation, "30")


@pytest.mark.parametrize("seed", range(15))
def test_kept_requests_go_on_with_each_version_in_turn(seed):
    rng = random.Random(seed)

    async def train(simulation):
        for weights in ("40", "30", "20"):
            await asyncio.sleep(0.2 + rng.random() / 2)
            simulation.fleet.pause.begin("keep")
            num_steps = len(simulation.steps)
            await update(simulation, weights)
            assert len(simulation.steps) <= num_steps + 2 * len(simulation.engines)
            simulation.fleet.pause.end()

    simulation = simulate(seed, train)
    requests, arrivals_s = steady_requests(rng, 20)
    requests, arrivals_s = [long_request("long", 150, n=2), *requests], [0.001, *arrivals_s]
    for each, result in zip(requests, simulation.run(requests, faults(rng, 2), arrivals_s), strict=True):
        for choice, answer in enumerate(result):
            assert answer.token_ids == expected_tokens(simulation, each, choice, len(answer.token_ids))
    assert len(simulation.streams["long"].history.spans(0, 150)) > 1
    assert_one_version_is_left(simulation, "20")


@pytest.mark.parametrize("seed", range(10))
def test_an_engine_has_the_adapter_of_each_request_that_it_gets(seed):
    """The simulated engines assert that, while one name is replaced again and again."""
    rng = random.Random(seed)

    async def replace_adapters(simulation):
        for path in ("a", "b", "a", "c"):
            while getattr(simulation.live.adapters.by_name.get("policy"), "path", None) != path:
                with contextlib.suppress(EngineUnavailableError):
                    await simulation.live.adapters.load(LoraModule("policy", path), may_replace=True)
                await asyncio.sleep(rng.random())
        await asyncio.sleep(15)

    simulation = simulate(seed, replace_adapters)
    requests = [replace(long_request(str(index)), cache_salt="policy") for index in range(12)]
    results = simulation.run(requests, faults(rng, 3), [0.001 + index * 0.6 for index in range(12)])
    assert [len(each[0].token_ids) for each in results] == [60] * 12
    assert len({stream.request.adapter for stream in simulation.streams.values()}) > 1
    assert [each.client.adapters for each in simulation.fleet.members] == [{"c"}] * len(simulation.engines)
    assert_one_version_is_left(simulation, FIRST_WEIGHTS, ["c"])


def test_what_one_engine_refuses_is_left_on_none():
    async def offer(simulation):
        simulation.is_fussy = lambda client: client is simulation.fleet.members[1].client
        with pytest.raises(InvalidRequestError, match="does not fit"):
            await update(simulation, BAD)
        with pytest.raises(InvalidRequestError, match="does not fit"):
            await simulation.live.adapters.load(LoraModule("policy", BAD))

    simulation = simulate(0, offer, ["both"] * 3)
    simulation.run([long_request("a")], arrivals_s=[0.001])
    assert (simulation.fleet.version.number, simulation.live.adapters.by_name) == (0, {})
    assert not any(each.client.adapters for each in simulation.fleet.members)
    assert_one_version_is_left(simulation, FIRST_WEIGHTS)


@pytest.mark.parametrize(("num_deaths", "weights"), [(1, "40"), (2, FIRST_WEIGHTS)])
def test_an_update_outlives_a_lone_engine_but_does_not_kill_one_after_another(num_deaths, weights):
    async def update_once(simulation):
        updating = asyncio.create_task(simulation.live.weights.update_from_folder("40", None))
        while simulation.num_deaths < num_deaths:
            await asyncio.sleep(0)
            if (client := simulation.fleet.members[0].client).is_checking:
                client.close("killed")
        with contextlib.suppress(EngineUnavailableError):
            await updating

    simulation = simulate(0, update_once, ["both"])
    simulation.run([long_request("a")], arrivals_s=[0.001])
    assert_one_version_is_left(simulation, weights)


def test_callers_take_turns_and_one_that_hangs_up_matters_only_if_it_still_waits():
    async def call_together(simulation):
        calls = [asyncio.create_task(update(simulation, weights)) for weights in ("40", "30", "20", "10")]
        await asyncio.sleep(0.001)
        calls[0].cancel()
        calls[3].cancel()
        assert [(await each).label for each in calls[1:3]] == ["2", "3"]

    simulation = simulate(0, call_together, ["both"] * 2)
    simulation.run([long_request("a")], arrivals_s=[0.001])
    assert_one_version_is_left(simulation, "20")


def test_new_requests_do_not_wait_for_a_long_old_one_and_one_engine_is_refilled_at_a_time():
    async def roll_out(simulation):
        await asyncio.sleep(0.1)
        await update(simulation, "40")

    def watch(simulation):
        assert sum(each.is_updating for each in simulation.fleet.members) <= 1

    simulation = simulate(0, roll_out, ["both"] * 3, mode="round-robin")
    requests = [long_request("old", 190), long_request("a", 30), long_request("b", 30), long_request("new", 5)]
    simulation.run(requests, watch, [0.001, 0.001, 0.001, 2])
    assert [simulation.streams[id].weights for id in ("old", "new")] == [FIRST_WEIGHTS, "40"]
    assert simulation.steps[-1] == ["old"]


def test_a_lone_engine_keeps_new_requests_waiting_for_as_long_as_the_old_ones_take():
    async def roll_out(simulation):
        simulation.fleet._dispatcher.engine_wait_timeout_s = 0.5
        await asyncio.sleep(0.1)
        await update(simulation, "40")

    simulation, new = simulate(0, roll_out, ["both"]), long_request("new", 5)
    _, result = simulation.run([long_request("old", 190), new], arrivals_s=[0.001, 1])
    assert result == [expected_answer(new, 0, with_weights(simulation.fleet.info, "40"))]


@pytest.mark.parametrize("seed", range(10))
def test_a_request_that_kills_engines_is_found_during_a_roll_out(seed):
    async def roll_out(simulation):
        await asyncio.sleep(seed / 20)
        await update(simulation, "40")

    simulation, bystanders = simulate(seed, roll_out), [long_request(str(index)) for index in range(5)]
    killer = request("poison", poison(20), seed=0, ignore_eos=True)
    error, *results = simulation.run([killer, *bystanders], arrivals_s=[0.001, 0.001, 0.001, 0.5, 1, 1.5])
    assert isinstance(error, PoisonedRequestError)
    for each, (answer,) in zip(bystanders, results, strict=True):
        assert answer.token_ids == expected_tokens(simulation, each, 0, 60)
    assert_one_version_is_left(simulation, "40")
