"""What is kept of windows and recurrent states, and what the prefix cache then serves."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.placement import place_caches
from ekiden_engine.cache.specs import KvSpec, StateSpec
from tests.engine.handoff.test_handoff import Pair
from tests.support.engines import random_tokens, request, run
from tests.support.fake_model import LAYOUTS, expected_answer, fake_engine

WITH_TAILS = [name for name in LAYOUTS if name != "plain"]
STEM = random_tokens(0, 40, vocab_size=50)


def prefill_tokens(engine, *prompts):
    """How many tokens it takes to answer these prompts at once, which must be answered rightly."""
    before = engine.metrics().prefill_tokens
    requests = [request(str(index), prompt, max_tokens=3, seed=0) for index, prompt in enumerate(prompts)]
    assert run(engine, *requests) == {(each.request_id, 0): expected_answer(each, 0, engine.info) for each in requests}
    return engine.metrics().prefill_tokens - before


def test_a_sequence_holds_only_its_window_of_the_layers_that_have_one():
    engine, _ = fake_engine(layout="windows", max_num_batched_tokens=8)
    engine.add(request("r", STEM * 2, max_tokens=100, ignore_eos=True))
    beyond_main_table = []
    while engine.step() and engine._scheduler.running:
        beyond_main_table.append(engine.metrics().held_blocks - len(engine._scheduler.running[0].block_ids))
    assert max(beyond_main_table) == 2 * 3  # Two tables, in each of which a window of 6 reaches into 3 blocks of 4.


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("chunk", [16, 200])
@pytest.mark.parametrize("layout", WITH_TAILS)
def test_requests_that_arrive_together_compute_their_shared_prefix_once(layout, chunk, runs_ahead):
    engine, _ = fake_engine(layout=layout, max_num_batched_tokens=chunk, runs_ahead=runs_ahead)
    assert prefill_tokens(engine, *(STEM + [last] * 21 for last in range(5))) == 40 + 5 * 21


def test_a_state_is_kept_where_a_second_prompt_branched_off():
    engine, _ = fake_engine(layout="state")
    assert [prefill_tokens(engine, STEM + [last] * 21) for last in range(3)] == [61, 61, 21]


@pytest.mark.parametrize("layout", WITH_TAILS)
def test_the_next_turn_may_drop_the_last_few_tokens_of_a_prompt(layout):
    engine, _ = fake_engine(layout=layout)
    prefill_tokens(engine, [*STEM, 1, 2])
    assert prefill_tokens(engine, [*STEM[:38], 3, 3, 3, 3]) == 42 - 36


@pytest.mark.parametrize("layout", WITH_TAILS)
def test_a_pinned_prompt_keeps_its_tail(layout):
    engine, _ = fake_engine(layout=layout, kv_tokens=160)
    run(engine, replace(request("pinned", [*STEM, 1], max_tokens=1), pin_prompt=True))
    for seed in range(1, 9):
        prefill_tokens(engine, random_tokens(seed, 50, vocab_size=50))
    assert [prefill_tokens(engine, each) for each in ([*STEM, 2], [*STEM[:38], 3])] == [1, 3]


def test_requests_that_share_their_windows_run_together_in_a_small_pool():
    engine, runner = fake_engine(layout="windows", kv_tokens=64)
    prefill_tokens(engine, [*STEM, 9])
    runner.plans.clear()
    prefill_tokens(engine, *([*STEM, last] for last in range(3)))
    assert max(map(len, runner.plans)) == 3


def test_the_window_of_a_prefix_that_is_often_hit_stays_cached():
    engine, _ = fake_engine(layout="windows", kv_tokens=240, max_num_batched_tokens=8)
    counts = [prefill_tokens(engine, STEM + random_tokens(seed, 30, vocab_size=50)) for seed in range(1, 12)]
    assert counts[2:] == [30] * 9


@pytest.mark.parametrize("layout", WITH_TAILS)
@pytest.mark.parametrize("num_exchanges", range(1, 16))
def test_an_exporter_does_not_write_to_a_tail_that_is_partly_sent(layout, num_exchanges):
    pair, subject = Pair(layout=layout, blocks_per_pull=1), request("r", STEM[:11], max_tokens=30, seed=1)
    pair.prefill.add(replace(subject, export_kv=True))
    while not pair.sent.tickets:
        pair.prefill.step()
    pair.decode.add(replace(subject, kv_ticket=pair.sent.tickets["r"]))
    for name in "pd" * num_exchanges:
        pair.network.deliver(name)
    while pair.prefill.step():
        pass
    pair.settle()
    assert pair.seen.answers["r", 0] == expected_answer(subject, 0, pair.decode.info)
    assert pair.decode.metrics().handoff_fallbacks == 0


@pytest.mark.parametrize("layout", WITH_TAILS)
def test_both_ends_of_a_handoff_serve_the_next_turn_from_their_caches(layout):
    pair, prompt = Pair(layout=layout), [*STEM, 1, 2, 3]
    pair.send(request("r", prompt, max_tokens=9, seed=0))
    pair.settle()
    pair.start()
    assert [prefill_tokens(each, [*prompt, 4]) for each in (pair.prefill, pair.decode)] == [4, 4]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_as_many_exports_as_the_engine_says_it_can_hold_are_held_together(layout):
    engine, runner = fake_engine(layout=layout)
    info = replace(engine.info, kv_blocks=runner.pool.num_blocks, tail_size=runner.layout.tail_size)
    count = max(count for count in range(99) if info.can_hold([15 + info.block_size] * count))
    for index in range(count):
        engine.add(replace(request(str(index), random_tokens(index, 15, vocab_size=50), max_tokens=1), export_kv=True))
    while engine.step():
        pass
    assert engine.metrics().leases == count > 5
    assert not any(engine.is_open(str(index)) for index in range(count))


def test_a_snapshot_is_given_up_if_there_is_no_room_to_copy_it():
    engine, _ = fake_engine(layout="state", kv_tokens=60)
    assert [prefill_tokens(engine, [*STEM, *[1] * count]) for count in (1, 15)] == [41, 15]


@given(st.integers(1, 300), st.integers(0, 5), st.integers(0, 9), st.integers(1, 99), st.integers(0, 400))
def test_a_pool_holds_the_longest_sequence_that_it_claims_and_no_longer(window, tables, state, chunk, num_blocks):
    layout = CacheLayout(window, tables, state)
    length = layout.num_tokens(num_blocks, chunk)
    assert length == 0 or layout.num_blocks(length, chunk) <= num_blocks
    assert layout.num_blocks(length + 1, chunk) > num_blocks


SPECS = [KvSpec(4, 8), KvSpec(1, 32), KvSpec(4, 8, window=9), KvSpec(1, 24, latent_dim=16), StateSpec(3, 16, 16)]


@given(st.lists(st.sampled_from(SPECS), min_size=1, max_size=20))
def test_no_two_layers_share_a_byte(specs):
    placement = place_caches(specs, lambda spec: spec.page_bytes if isinstance(spec, StateSpec) else spec.width)
    layout, taken = placement.layout, []
    for spec, head_bytes, start, table in placement.places:
        if isinstance(spec, StateSpec):
            taken += [("state", page) for page in range(start, start + spec.num_heads)]
            assert start + spec.num_heads <= layout.num_state_blocks * (placement.block_bytes // head_bytes)
        else:
            taken += [(table, at) for at in range(start, start + spec.num_heads * head_bytes)]
            assert start + spec.num_heads * head_bytes <= placement.block_bytes
            assert table is None or (spec.window == layout.window and table < layout.num_window_tables)
    assert len(taken) == len(set(taken))
