"""Seeded runs of a fleet under faults: each stream equals its undisturbed answer, or fails for its own reason."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from ekiden_frontend.fleet.crash_blame import PoisonedRequestError
from ekiden_frontend.fleet.drain import drain
from ekiden_frontend.router.base import Router
from ekiden_frontend.router.policies import MODES
from ekiden_transport.errors import EngineUnavailableError
from tests.support.engines import make_info, random_tokens, request
from tests.support.fake_model import LAYOUTS, count_drafts, expected_answer, random_request
from tests.support.simulated_fleet import Simulation, poison

ONE = [("both", {})]
THREE = [("prefill", {}), ("decode", {}), ("decode", {})]


class OwnRouter(Router):
    """A user's router, through which every output passes."""

    async def translate_request(self, request, request_id):
        prefill, decode = self.least_busy("prefill"), self.least_busy("decode")
        is_local = prefill is decode or request.sampling.prompt_logprobs is not None
        async for output in decode.generate(request) if is_local else self.hand_off(request, prefill, decode, -1):
            yield output


EVERY_MODE = [*MODES, OwnRouter]


def expected(each, info):
    if each.sampling.max_tokens is None:
        each = replace(each, sampling=replace(each.sampling, max_tokens=10**6))
    return [expected_answer(each, choice, info) for choice in range(each.sampling.n)]


def innocents(count, length=5, max_tokens=40, **sampling):
    return [
        request(
            str(seed), random_tokens(seed, length, 40), seed=seed, max_tokens=max_tokens, ignore_eos=True, **sampling
        )
        for seed in range(count)
    ]


def killer(num_tokens, id="poison", **sampling):
    return request(id, poison(num_tokens), seed=0, ignore_eos=True, **sampling)


def kill_after(*step_counts):
    """Kill the first engine whenever it has run the next number of steps."""
    counts = list(step_counts)

    def meddle(simulation):
        client = simulation.fleet.members[0].client
        if counts and client.is_reachable and client.engine.metrics().steps >= counts[0]:
            del counts[0]
            client.close("killed")

    return meddle


def survive_faults(seed, max_draft_len=0):
    """Check every answer of a random fleet with a backlog, and return the simulation."""
    rng, drains = random.Random(seed), []
    common = {"runs_ahead": seed % 2, "link": rng.choice(["shm", "tcp"]), "splits_outputs": True}
    common["layout"] = list(LAYOUTS)[seed // 2 % len(LAYOUTS)]
    engines = [
        (
            role,
            common
            | {
                "kv_tokens": rng.choice([64, 120, 800]),
                "max_num_seqs": rng.choice([4, 8]),
                "max_num_queued_reqs": rng.choice([5, 1000]),
                "max_draft_len": max_draft_len,
            },
        )
        for role in rng.choice([["both"], ["both"] * 2, ["prefill", "decode"], ["prefill", "decode", "decode"]])
    ]
    simulation = Simulation(engines, EVERY_MODE[seed % len(EVERY_MODE)], start_s=rng.choice([0.05, 1]))
    limits = replace(make_info(), kv_tokens=min(options["kv_tokens"] for _, options in engines), max_num_seqs=4)
    requests = [random_request(rng, str(index), limits) for index in range(rng.choice([6, 30]))]
    requests += [request("to the end", [1, 2], seed=seed, ignore_eos=True)] * (limits.kv_tokens < 200)
    poisons = [killer(rng.choice([0, 1, 7]), f"poison {index}", n=rng.choice([1, 2])) for index in range(seed % 3)]
    everything = rng.sample(requests + poisons, len(requests) + len(poisons))
    # Three deaths are too few to convict a request, even if each finds it alone.
    faults = [rng.choice(["kill", "kill", "cut", "freeze"]) for _ in range(1 if poisons else 3)]

    def meddle(simulation):
        members = simulation.fleet.members
        member, draw = rng.choice(list(members)), rng.random()
        if draw < 0.03 and faults and member.client.is_reachable:
            match faults.pop():
                case "kill":
                    member.client.close("killed")
                case "cut":
                    member.client.dies_after_outputs = rng.randrange(4)
                case "freeze":
                    member.client.is_frozen = True
        elif draw < 0.05:
            drains.append(asyncio.create_task(drain(member, members)))
        elif draw < 0.15:
            member.stop_draining()

    results = simulation.run(everything, meddle, [rng.choice([0, 0, rng.random()]) for _ in everything])
    for each, result in zip(everything, results, strict=True):
        if each in poisons:
            assert isinstance(result, PoisonedRequestError), each.request_id
        else:
            assert result == expected(each, simulation.fleet.info), each.request_id
    return simulation


@pytest.mark.parametrize("seed", range(90))
def test_no_fault_at_any_moment_changes_or_loses_an_answer(seed):
    survive_faults(seed)


def test_nor_does_one_while_the_engines_speculate():
    simulations = [survive_faults(seed, max_draft_len=4) for seed in range(90, 110)]
    num_accepted, num_wrong = count_drafts(*(e for each in simulations for e in each.network.engines.values()))
    assert num_accepted > 100
    assert num_wrong > 100


@pytest.mark.parametrize(("length", "max_num_seqs"), [(5, 8), (5, 64), (100, 64)])
def test_after_two_deaths_a_backlog_goes_on_as_a_batch(length, max_num_seqs):
    engines = [("both", {"max_num_seqs": max_num_seqs, "max_num_batched_tokens": 128, "kv_tokens": 10000})]
    requests = innocents(60, length, max_tokens=60)
    calm, disturbed = Simulation(engines), Simulation(engines)
    assert disturbed.run(requests, kill_after(6, 6)) == calm.run(requests)
    assert disturbed.num_deaths == 2
    assert len(disturbed.steps) <= 1.3 * len(calm.steps)


def test_only_what_was_in_the_fatal_steps_is_tried_and_in_two_halves():
    simulation = Simulation([("both", {"max_num_batched_tokens": 128})])
    simulation.run(innocents(30), kill_after(3, 3))
    assert [sorted(step) for step in simulation.steps[6:11]] == [list("0123")] * 4 + [list("4567")]


@pytest.mark.parametrize("mode", EVERY_MODE)
@pytest.mark.parametrize("num_tokens", [0, 5])
def test_a_request_that_kills_costs_as_many_engines_in_every_mode(mode, num_tokens):
    simulation = Simulation(THREE, mode)
    (error,) = simulation.run([killer(num_tokens)])
    assert (type(error), simulation.num_deaths) == (PoisonedRequestError, 4)


@pytest.mark.parametrize("engines", [ONE, THREE])
@pytest.mark.parametrize("place", [0, 13, 31])
def test_it_is_found_among_bystanders_by_halving_them(engines, place):
    engines = [(role, {"max_num_seqs": 32, "max_num_batched_tokens": 400, "kv_tokens": 4000}) for role, _ in engines]
    simulation, bystanders = Simulation(engines, start_s=20), innocents(31)  # The search outlasts any timeout.
    results = simulation.run([*bystanders[:place], killer(2), *bystanders[place:]])
    assert isinstance(results.pop(place), PoisonedRequestError)
    assert results == [expected(each, simulation.fleet.info) for each in bystanders]
    assert simulation.num_deaths <= 4 + 5
    tried_alone = {step[0] for step in simulation.steps if len(step) == 1}
    assert len(tried_alone - {"poison"}) <= 1 or engines != ONE


def test_the_search_costs_one_engine_of_a_fleet_and_spares_the_others():
    simulation = Simulation([("both", {"max_num_seqs": 32, "kv_tokens": 4000})] * 2)
    simulation.run([*innocents(15, max_tokens=150), killer(2)])
    assert min(member.incidents.restarts for member in simulation.fleet.members) <= 2 < simulation.num_deaths - 3


@pytest.mark.parametrize("engines", [ONE, THREE])
def test_a_suspect_still_goes_through_a_router_that_changes_requests(engines):
    def forbid_tokens(each):
        return replace(each, sampling=replace(each.sampling, allowed_token_ids=tuple(range(5, 15))))

    class Forbidding(OwnRouter):
        def translate_request(self, request, request_id):
            return super().translate_request(forbid_tokens(request), request_id)

    simulation, bystanders = Simulation(engines, Forbidding), innocents(12)
    error, *results = simulation.run([killer(2), *bystanders])
    assert isinstance(error, PoisonedRequestError)
    assert results == [expected(forbid_tokens(each), simulation.fleet.info) for each in bystanders]


def test_the_engine_of_a_trial_is_ready_for_the_router_of_its_suspect():
    class InsistsOnPrefill(Router):
        def translate_request(self, request, request_id):
            (prefill,) = [each for each in self.engines if each.role == "prefill" and each.state == "ready"]
            return self.hand_off(request, prefill, self.least_busy("decode"), -1)

    def kill_two_decoding_engines(simulation):
        for member in simulation.fleet.members:
            if simulation.num_deaths < 2 and member.num_decoding and member.client.engine.metrics().steps > 5:
                member.client.close("killed")

    simulation, (innocent,) = Simulation(THREE, InsistsOnPrefill, start_s=0.05), innocents(1)
    assert simulation.run([innocent], kill_two_decoding_engines) == [expected(innocent, simulation.fleet.info)]
    assert simulation.num_deaths == 2


def test_a_request_that_kills_only_after_a_while_is_found_too():
    def meddle(simulation):
        client = simulation.fleet.members[0].client
        if "slow" in simulation.steps[-1] and client.is_reachable and client.engine.metrics().steps > 12:
            client.close("it has leaked")

    simulation = Simulation(ONE)
    (error,) = simulation.run([request("slow", [1], seed=0, ignore_eos=True)], meddle)
    assert isinstance(error, PoisonedRequestError)


def test_engines_with_unequal_pools_give_one_answer():
    engines = [("both", {"kv_tokens": 160}), ("both", {"kv_tokens": 40})]
    same = [request(id, [1, 2, 3], seed=1, max_tokens=100, min_tokens=90, ignore_eos=True) for id in "ab"]
    (first,), (second,) = Simulation(engines).run(same, kill_after(30))
    assert first == second
    assert (len(first.token_ids), first.finish_reason) == (37, "length")


def test_a_death_between_the_choices_first_outputs_loses_no_prompt_logprobs():
    def meddle(simulation):
        if not simulation.num_deaths:
            simulation.fleet.members[0].client.dies_after_outputs = 1

    simulation = Simulation([("both", {"splits_outputs": True})] * 2)
    scored = request("scored", range(1, 40), n=3, seed=0, max_tokens=3, prompt_logprobs=0)
    assert simulation.run([scored], meddle) == [expected(scored, simulation.fleet.info)]
    assert simulation.num_deaths == 1


def test_the_queue_is_the_sum_of_the_engines_and_waits_in_the_frontend_when_one_is_lost():
    def meddle(simulation):
        if len(simulation.steps) == 4:
            with pytest.raises(EngineUnavailableError, match="limit of 12 requests"):
                simulation.fleet.check_available(1)
            simulation.fleet.members[0].client.close("killed")

    simulation, requests = Simulation([("both", {"max_num_queued_reqs": 6})] * 2, start_s=200), innocents(12, n=3)
    assert simulation.run(requests, meddle) == [expected(each, simulation.fleet.info) for each in requests]
    assert simulation.num_deaths == 1


def test_requests_fail_once_no_engine_has_been_ready_for_too_long():
    (error,) = Simulation(ONE, start_s=31).run(innocents(1), kill_after(2))
    assert (type(error), str(error)) == (EngineUnavailableError, "no engine has been ready for 30 s")
