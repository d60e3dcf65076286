import itertools
import random

import pytest

from ekiden_engine.scheduling import admission
from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError
from tests.support.engines import Collector, request, run
from tests.support.fairness import audit_admission
from tests.support.fake_model import LAYOUTS, audit_blocks, count_drafts, expected_answer, fake_engine, random_request


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(each, marks=pytest.mark.slow) for each in range(60, 300))])
def test_simulation_keeps_blocks_counted_admission_fair_and_answers_right(seed, layout, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(admission, "GRACE_STEPS", (0, 2, 64, 5, 1)[seed % 5])
    engine, runner = fake_engine(
        kv_tokens=4 * rng.choice([3, 14, 30, 200]),
        max_num_seqs=rng.choice([1, 4, 16]),
        max_num_batched_tokens=rng.choice([1, 3, 16, 64]),
        enable_prefix_caching=rng.random() < 0.8,
        runs_ahead=seed % 2,
        max_draft_len=(0, 2, 6)[seed % 3],
        layout=layout,
    )
    runner.is_put_off = lambda: rng.random() < 0.05
    runner.is_spoiled = lambda: rng.random() < 0.03
    engine.on_outputs = collector = Collector()
    audit_admission(engine)
    unsent = [random_request(rng, str(index), engine.info) for index in range(25)]
    sent, aborted, released = [], set(), set()

    def meddle():
        while unsent and rng.random() < 0.15:
            sent.append(unsent.pop())
            engine.add(sent[-1])
        if sent and rng.random() < 0.03:
            victim = rng.choice(sent[-5:])
            engine.abort(victim.request_id, rng.choice([None, 0, 1]))
            aborted.add(victim.request_id)
        if sent and rng.random() < 0.005:
            runner.poisoned.add(rng.choice(sent[-5:]).request_id)
        if sent and rng.random() < 0.01:
            engine.migrate(rng.choice(sent[-5:]).request_id)

    def moved():
        return {id for id, failure in collector.failures.items() if failure.kind == "moved"}

    engine.on_pause = meddle
    while unsent or not engine.is_empty():
        meddle()
        has_advanced = engine.is_empty() or engine.step()
        audit_blocks(engine)
        just_moved = sorted(moved() - released)
        assert has_advanced or just_moved, "some request must always advance"
        for request_id in just_moved:  # Nobody will come for their KV.
            engine.abort(request_id)
            released.add(request_id)

    assert engine.metrics().held_blocks == 0
    assert collector.failures.keys() <= runner.poisoned | moved()
    info = engine.info
    if info.max_draft_len and info.max_num_batched_tokens >= 16 and info.kv_tokens >= 120:  # Drafts have room.
        assert min(count_drafts(engine)) > 0
    for each in sent:
        for choice in range(each.sampling.n):
            answer, expected = collector.answers[each.request_id, choice], expected_answer(each, choice, info)
            if answer.finish_reason in ("abort", None):
                assert each.request_id in (aborted if answer.finish_reason else collector.failures)
                assert answer.token_ids == expected.token_ids[: len(answer.token_ids)]
                continue
            assert (answer.token_ids, answer.finish_reason) == (expected.token_ids, expected.finish_reason)
            assert answer.prompt_logprobs == expected.prompt_logprobs or (choice > 0 and not answer.prompt_logprobs)


def test_a_verification_is_one_row_and_counts_as_a_decode_of_each_of_its_tokens():
    engine, runner = fake_engine(max_draft_len=4)
    subject = request("r", [1, 2], max_tokens=190, seed=0, ignore_eos=True)
    assert run(engine, subject)["r", 0] == expected_answer(subject, 0, engine.info)
    decodes = [row for (row,) in runner.plans[1:]]
    lengths = [end - start for _, start, end in decodes]
    num_yielded = [next_start - start for (_, start, _), (_, next_start, _) in itertools.pairwise(decodes)]
    assert set(lengths) == set(num_yielded) == {1, 2, 3, 4, 5}
    metrics = engine.metrics()
    assert metrics.decode_tokens == sum(lengths) == len(decodes) + metrics.draft_tokens
    assert metrics.drafts == sum(length > 1 for length in lengths)
    assert metrics.generation_tokens == len(runner.plans) + metrics.accepted_tokens == 190


def test_running_ahead_plans_a_decode_before_its_token_is_known():
    engine, runner = fake_engine(runs_ahead=True)
    engine.on_outputs = lambda outputs: launched.extend(len(runner.plans) for _ in outputs.tokens)
    launched = []
    engine.add(request("r", [1, 2], max_tokens=4, ignore_eos=True))
    while engine.step():
        pass
    assert launched == [2, 3, 4, 4]  # And no step past max_tokens.


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(runs_ahead):
    engine, _ = fake_engine(max_num_batched_tokens=64, runs_ahead=runs_ahead)
    run(engine, *(request(str(last), [*range(1, 41), last], max_tokens=1) for last in range(6)))
    assert engine.metrics().prefill_tokens == 40 + 6
    assert engine.metrics().prefix_cache_hits == 5 * 40


@pytest.mark.parametrize(("salts", "hits"), [((None, None), 40), (("a", "a"), 40), (("a", "b"), 0), ((None, "a"), 0)])
def test_a_salt_partitions_the_cache(salts, hits):
    engine, _ = fake_engine()
    for salt in salts:
        run(engine, request("r", range(1, 42), cache_salt=salt, max_tokens=1))
    assert engine.metrics().prefix_cache_hits == hits


def test_choices_share_one_prefill_even_without_the_cache():
    engine, _ = fake_engine(enable_prefix_caching=False)
    assert len(run(engine, request("r", range(1, 31), n=5, max_tokens=4))) == 5
    assert engine.metrics().prefill_tokens == 30


def test_decodes_come_first_and_a_prompt_is_chunked_into_the_rest():
    engine, runner = fake_engine(max_num_batched_tokens=10)
    engine.add(request("chat", [1, 2], max_tokens=9, ignore_eos=True))
    engine.step()
    run(engine, request("long", range(1, 21), max_tokens=1))
    assert runner.plans[1:4] == [
        [("chat", 2 + step, 3 + step), ("long", 9 * step, min(20, 9 * step + 9))] for step in range(3)
    ]


def test_an_urgent_request_preempts_a_running_one():
    engine, runner = fake_engine(max_num_seqs=1)
    engine.add(request("slow", [1], priority=5, max_tokens=20, ignore_eos=True))
    engine.step()
    run(engine, request("urgent", [2], priority=1, max_tokens=2, ignore_eos=True))
    assert [plan[0][0] for plan in runner.plans[:4]] == ["slow", "urgent", "urgent", "slow"]
    assert engine.metrics().preemptions == 1


def test_an_abort_stops_a_prefill_at_the_next_chunk():
    engine, runner = fake_engine(max_num_batched_tokens=8)
    engine.add(request("r", range(1, 41)))
    engine.step()
    engine.abort("r")
    engine.step()
    assert runner.plans == [[("r", 0, 8)]]
    assert engine.metrics().held_blocks == 0


def test_a_request_ends_when_it_fills_the_pool_and_a_larger_one_is_refused():
    engine, _ = fake_engine(kv_tokens=20)
    answer = run(engine, request("r", range(1, 11), ignore_eos=True))["r", 0]
    assert (len(answer.token_ids), answer.finish_reason) == (10, "length")
    with pytest.raises(InvalidRequestError, match=r"30 tokens.*holds 20"):
        engine.add(request("r", range(30)))


def test_the_queue_is_bounded_and_ids_are_unique():
    engine, _ = fake_engine(max_num_queued_reqs=1)
    engine.add(request("a", [1]))
    with pytest.raises(InvalidRequestError, match="still open"):
        engine.add(request("a", [1]))
    with pytest.raises(EngineUnavailableError, match="limit of 1"):
        engine.add(request("b", [1]))


def test_reset_aborts_everything_and_empties_the_cache():
    engine, _ = fake_engine()
    run(engine, request("warm", range(1, 20), max_tokens=1))
    engine.on_outputs = collector = Collector()
    engine.add(request("open", [1], n=2))
    engine.reset()
    assert [answer.finish_reason for answer in collector.answers.values()] == ["abort", "abort"]
    run(engine, request("warm", range(1, 20), max_tokens=1))
    assert (engine.metrics().prefix_cache_hits, engine.metrics().prefill_tokens) == (0, 19)
