"""A request that does not fit blocks none that do, and they do not starve it."""

import random
from unittest import mock

import pytest
from msgspec.structs import replace

from ekiden_engine.scheduling import admission
from ekiden_transport.protocol.messages import PrepRecv, RemoteSend
from tests.support.engines import Collector, random_tokens, request, run
from tests.support.fairness import audit_admission
from tests.support.fake_model import audit_blocks, expected_answer, fake_engine
from tests.support.network import Network

STREAM = request("stream", random_tokens(0, 40, 50), max_tokens=60, ignore_eos=True, seed=0)
TOO_LARGE = {
    "slots": request("large", [4, 5], n=8, max_tokens=3, seed=0),
    "blocks": request("large", random_tokens(1, 380, 50), max_tokens=3, seed=0),
}


def engine_with_a_stream(**options):
    engine, runner = fake_engine(max_model_len=400, **options)
    engine.on_outputs = seen = Collector()
    engine.add(STREAM)
    while not seen.answers:
        engine.step()
    return engine, runner, seen


def small(request_id, max_tokens=1, priority=0):
    return request(request_id, [7], priority, max_tokens=max_tokens, ignore_eos=True, seed=0)


def run_steps(engine, count):
    for _ in range(count):
        engine.step()


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("lacking", TOO_LARGE)
def test_a_steady_flow_passes_a_large_request_until_its_turn_comes(lacking, seed, monkeypatch):
    monkeypatch.setattr(admission, "GRACE_STEPS", 5)
    rng = random.Random(seed)
    engine, _, seen = engine_with_a_stream(runs_ahead=seed % 2)
    audit_admission(engine)
    sent = [STREAM, TOO_LARGE[lacking]]
    engine.add(sent[-1])

    def add_and_step():
        sent.append(small(str(len(sent)), rng.choice([1, 1, 3, 12])))
        engine.add(sent[-1])
        engine.step()
        audit_blocks(engine)

    while engine.is_open("stream"):
        add_and_step()
    assert len(seen.started) > 40
    assert "large" not in seen.started
    for _ in range(admission.GRACE_STEPS + 2):
        add_and_step()
    assert "large" in seen.started

    while engine.step():
        pass
    for each in sent:
        assert seen.answers[each.request_id, 0] == expected_answer(each, 0, engine.info)


@pytest.mark.parametrize(("priority", "num_steps"), [(0, admission.GRACE_STEPS), (1, 0)])
def test_an_overtaker_is_preempted_after_its_grace_or_at_once_if_its_priority_is_lower(priority, num_steps):
    engine, _, seen = engine_with_a_stream(kv_tokens=2000)
    engine.add(TOO_LARGE["slots"])
    engine.add(small("long", 300, priority))
    while engine.is_open("stream"):
        engine.step()
    run_steps(engine, num_steps)
    assert seen.started == ["stream", "long"]
    engine.step()
    assert (seen.started[-1], engine.metrics().preemptions) == ("large", 1)


def test_overtakers_go_in_order_of_priority():
    engine, _, seen = engine_with_a_stream(max_num_seqs=2)
    engine.add(replace(request("large", [4], n=2), priority=0))
    engine.add(small("second", priority=2))
    engine.add(small("first", priority=1))
    run_steps(engine, 2)
    assert seen.started == ["stream", "first", "second"]


def test_a_step_looks_at_a_bounded_part_of_a_long_queue_and_the_next_goes_on_from_there():
    engine, _, seen = engine_with_a_stream()
    for index in range(640):
        engine.add(replace(TOO_LARGE["blocks"], request_id=str(index)))
    engine.add(small("last"))
    pool = engine._scheduler.pool
    with mock.patch.object(pool, "match", wraps=pool.match) as match:
        run_steps(engine, 10)
    assert match.call_count < 10 * 70
    assert seen.started == ["stream", "last"]


def test_a_reservation_overtakes_and_gives_way_as_any_request_does():
    engine, _, seen = engine_with_a_stream()
    engine.add(PrepRecv(TOO_LARGE["slots"], -1))
    engine.add(PrepRecv(request("small", range(1, 20), max_tokens=2, seed=0), -1))
    engine.step()
    assert list(seen.reservations) == ["small"]
    while engine.step():
        pass
    assert list(seen.reservations) == ["small", "large"]
    for request_id in seen.reservations:
        engine.handoffs.start_generate(request_id, -1)
    assert run(engine)["small", 0].finish_reason == "length"


def test_overtakers_do_not_keep_pins_in_the_way():
    engine, _ = fake_engine(max_model_len=400)
    run(engine, replace(request("pinned", range(1, 41), max_tokens=1), pin_prompt=True))
    engine.on_outputs = seen = Collector()
    engine.add(TOO_LARGE["blocks"])
    for index in range(9):
        engine.add(small(str(index), 3))
        engine.step()
    assert "large" in seen.started


def test_overtakers_do_not_hide_that_two_engines_wait_for_each_other():
    network = Network()
    engines = [fake_engine(network, name, max_model_len=400)[0] for name in "ab"]
    seen = [Collector(), Collector()]
    subjects = [request(str(index), random_tokens(index, 240, 50), max_tokens=1) for index in range(2)]
    for engine, collector, subject in zip(engines, seen, subjects, strict=True):
        engine.on_outputs = collector
        engine.add(PrepRecv(subject, -1))
    for engine, collector, subject in zip(reversed(engines), seen, subjects, strict=True):
        engine.add(RemoteSend(subject, 0, -1, collector.reservations[subject.request_id].ticket))
    for index in range(9):
        for name, engine in network.engines.items():
            engine.add(small(f"small {index}", 3))
            engine.step()
            network.deliver(name)
    assert {"0", "1"} & {*seen[0].started, *seen[1].started}
