"""More adapters than slots: no step has too many, and no request waits for ever or holds up those that fit."""

import random

import pytest
from msgspec.structs import replace

from ekiden_engine.runner.adapter_slots import NO_SLOT, SlotTable
from ekiden_engine.scheduling import admission
from tests.support.engines import Collector, request
from tests.support.fake_model import audit_blocks, expected_answer, fake_engine, random_request


def engine_with_slots(max_loras, **options):
    """It takes any adapter, and checks that the rows of each step find theirs in their slots."""
    engine, runner = fake_engine(max_loras=max_loras, **options)
    engine._intake._has_adapter = lambda digest: True
    engine.on_outputs = seen = Collector()
    contents, forward = {NO_SLOT: None}, runner.forward
    table = SlotTable(max_loras, contents.__setitem__)

    def checked_forward(plan, pause):
        adapters = [row.sequence.request.adapter for row in plan.rows]
        assert [contents[slot] for slot in table.place(adapters)] == adapters
        assert len(contents) <= 1 + max_loras
        return forward(plan, pause)

    runner.forward = checked_forward
    return engine, seen


def stream(request_id, adapter, max_tokens, priority=0):
    plain = request(request_id, [7, 8], priority, max_tokens=max_tokens, ignore_eos=True, seed=0)
    return replace(plain, adapter=adapter)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_flow_is_all_answered(seed, monkeypatch):
    monkeypatch.setattr(admission, "GRACE_STEPS", 3)
    rng = random.Random(seed)
    options = {"runs_ahead": seed % 2, "kv_tokens": rng.choice([100, 400]), "max_draft_len": rng.choice([0, 3])}
    engine, seen = engine_with_slots(rng.randint(1, 3), **options)
    sent = []
    for index in range(40):
        sent.append(replace(random_request(rng, str(index), engine.info), adapter=rng.choice([None, *"abcde"])))
        engine.add(sent[-1])
        for _ in range(rng.randrange(3)):
            engine.step()
            audit_blocks(engine)
    while engine.step():
        audit_blocks(engine)
    for each in sent:
        for choice in range(each.sampling.n):
            answer, expected = seen.answers[each.request_id, choice], expected_answer(each, choice, engine.info)
            assert (answer.token_ids, answer.finish_reason) == (expected.token_ids, expected.finish_reason)


def test_a_busy_adapter_gives_up_its_slot_in_turn_and_only_its_own_requests_give_way():
    engine, seen = engine_with_slots(1, kv_tokens=4000)
    for each in (
        stream("first", "a", 10),
        stream("waiting", "b", 1),
        stream("later", "a", 150),
        stream("base", None, 150),
    ):
        engine.add(each)
    while engine.is_open("first"):
        engine.step()
    assert seen.started == ["first", "later", "base"]
    engine.add(stream("too late", "a", 1))
    engine.add(stream("needs no slot", None, 1))
    for _ in range(admission.GRACE_STEPS):
        engine.step()
    assert seen.started[3:] == ["needs no slot"]
    assert engine.is_open("waiting")
    engine.step()
    assert not engine.is_open("waiting")
    assert engine.metrics().preemptions == 1


def test_a_higher_priority_takes_the_slot_of_the_least_urgent_adapter_at_once():
    engine, _ = engine_with_slots(2)
    for index, adapter in enumerate("abab"):
        engine.add(stream(str(index), adapter, 100))
    engine.add(stream("last", "a", 100))
    engine.step()
    engine.add(stream("urgent", "c", 5, priority=-1))
    engine.step()
    assert [each.request.request_id for each in engine._scheduler.waiting] == ["1", "3"]


def test_the_adapter_that_was_used_longest_ago_leaves_its_slot():
    fills = []
    table = SlotTable(2, lambda slot, digest: fills.append(digest))
    for step in ("ab", "a", "ca", "a", "ba"):
        table.place(step)
    assert fills == list("abcb")


def test_a_slot_whose_filling_failed_is_filled_again():
    outcomes = [MemoryError(), None]

    def fill(slot, digest):
        if error := outcomes.pop(0):
            raise error

    table = SlotTable(1, fill)
    with pytest.raises(MemoryError):
        table.place("a")
    assert (table.place("a"), outcomes) == ([0], [])
