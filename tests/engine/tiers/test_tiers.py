"""What an engine writes to its tiers and reads from them, with a fake model and real files."""

import errno
import random

import pytest
from msgspec.structs import replace

from ekiden_engine.tiers import saver
from ekiden_transport.kv.events import BlockRemoved, BlockStored
from ekiden_transport.protocol.messages import Image, ImageFormat
from tests.support.engines import Collector, random_tokens, request, run
from tests.support.fake_model import LAYOUTS, audit_blocks, expected_answer, fake_engine
from tests.support.network import Network
from tests.support.tiers import LatePool, damage, finish_writing, inline_tier, kv_files, workers_of

ASKED = request("r", random_tokens(0, 42, 49), max_tokens=3, seed=1, ignore_eos=True)
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def tiered(folder, *names, max_bytes=1 << 30, **options):
    tiers = [inline_tier(folder, name, max_bytes) for name in names or ["disk"]]
    return fake_engine(tiers=tiers, **options)[0], *tiers


def ask(engine, asked=ASKED):
    """Check the answer, and return how many tokens were computed for its prompt."""
    before = engine.metrics().prefill_tokens
    answer = run(engine, asked)[asked.request_id, 0]
    expected = expected_answer(asked, 0, engine.info)
    assert [*asked.output_token_ids, *answer.token_ids] == expected.token_ids
    assert answer.prompt_logprobs == expected.prompt_logprobs
    finish_writing(engine)
    return engine.metrics().prefill_tokens - before


@every_layout
def test_another_engine_computes_only_the_last_block_and_says_so(tmp_path, layout):
    assert ask(tiered(tmp_path, layout=layout)[0]) == 42
    engine, _ = tiered(tmp_path, layout=layout)
    outputs = []
    engine.on_outputs = lambda each: outputs.extend(each.tokens)
    engine.add(ASKED)
    while not engine.is_empty():
        engine.step()
    metrics = engine.metrics()
    assert (outputs[0].num_cached_tokens, metrics.prefill_tokens, metrics.prefix_cache_hits) == (40, 2, 0)
    assert (metrics.kv_tier_queries, metrics.kv_tier_hits) == (42, {"disk": 40})
    finish_writing(engine)
    assert engine.metrics().kv_tier_written_bytes == {"disk": 0}


@every_layout
def test_after_a_failover_at_any_token_few_are_computed(tmp_path, layout):
    asked = replace(ASKED, sampling=replace(ASKED.sampling, max_tokens=90))
    engine, _ = tiered(tmp_path, layout=layout)
    engine.on_outputs = seen = Collector()
    engine.add(asked)
    while len(token_ids := seen.answers["r", 0].token_ids) < 85:
        engine.step()
        finish_writing(engine)
        if len(token_ids) % 7 == 1:
            successor, tier = tiered(tmp_path, layout=layout)
            tier.store.write = lambda *arguments: False
            most = 16 + 4 if "state" in layout else 4
            assert ask(successor, replace(asked, output_token_ids=token_ids.copy())) <= most
    # Two at the prompt's end, and of the reply's, the last and those at every 16th block.
    assert len(kv_files(tmp_path, "state")) == (4 if "state" in layout else 0)


@pytest.mark.parametrize("layout", ["windows", "state"])
def test_a_shared_system_prompt_gets_a_tail_once_a_second_prompt_has_left_it(tmp_path, layout):
    computed = []
    for seed in range(3):
        asked = replace(ASKED, prompt_token_ids=ASKED.prompt_token_ids[:24] + random_tokens(seed + 1, 30, 49))
        computed.append(ask(tiered(tmp_path, layout=layout)[0], asked))
    assert computed == [54, 54, 30]


def test_the_fastest_tier_serves_each_block_and_what_is_read_is_passed_up(tmp_path):
    ask(tiered(tmp_path, "memory", "disk")[0])
    for path in kv_files(tmp_path / "memory")[4:]:
        path.unlink()
    for expected in ({"memory": 16, "disk": 24}, {"memory": 40, "disk": 0}):
        engine, *_ = tiered(tmp_path, "memory", "disk")
        ask(engine)
        assert engine.metrics().kv_tier_hits == expected


@every_layout
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, layout):
    ask(tiered(tmp_path, layout=layout)[0])
    rng = random.Random(0)
    for path in kv_files(tmp_path, "main")[:10:3]:
        damage(path, rng)
        engine, _ = tiered(tmp_path, layout=layout)
        assert ask(engine) > 2
        assert engine.metrics().kv_tier_errors == {"disk": 1}
        assert ask(tiered(tmp_path, layout=layout)[0]) == 2


def test_one_request_mends_all_the_files_that_a_power_cut_has_emptied(tmp_path):
    ask(tiered(tmp_path)[0])
    for path in kv_files(tmp_path):
        path.write_bytes(b"")
    engine, tier = tiered(tmp_path)
    tier.store.read = lambda *arguments: 1 / 0  # Reading would remove each.
    assert (ask(engine), ask(tiered(tmp_path)[0])) == (42, 2)


def test_a_file_that_is_damaged_in_memory_is_read_from_disk(tmp_path):
    ask(tiered(tmp_path, "memory", "disk")[0])
    damage(kv_files(tmp_path / "memory")[3], random.Random(0))
    assert ask(tiered(tmp_path, "memory", "disk")[0]) == 2


def test_nothing_is_shared_across_salts_adapters_pictures_or_fingerprints(tmp_path):
    picture = replace(ASKED, prompt_token_ids=[49, 49, *ASKED.prompt_token_ids[2:]])
    variants = [ASKED, replace(ASKED, cache_salt="a"), replace(ASKED, adapter="a"), replace(ASKED, adapter="b")]
    variants += [replace(picture, images=[Image([bytes(3)], bytes([byte]) * 32)]) for byte in (0, 1)]
    for expected in (42, 2):
        for fingerprint in ({"weights": "a"}, {"weights": "b"}, {"weights": "a", "backend": "other"}):
            image_format = ImageFormat(49, tokens_per_tile=2, tile_size=1, longest_edge=1, splits=False)
            engine, _ = tiered(tmp_path, fingerprint=fingerprint, max_loras=1, image_format=image_format)
            engine._intake._has_adapter = lambda digest: True
            assert [ask(engine, each) for each in variants] == [expected] * len(variants)


def test_prompt_logprobs_read_nothing(tmp_path):
    ask(tiered(tmp_path)[0])
    assert ask(tiered(tmp_path)[0], replace(ASKED, sampling=replace(ASKED.sampling, prompt_logprobs=0))) == 42


def test_requests_that_come_together_read_their_prefix_once(tmp_path):
    ask(tiered(tmp_path)[0])
    engine, _ = tiered(tmp_path)
    run(engine, *(replace(ASKED, request_id=str(index)) for index in range(4)))
    assert (engine.metrics().kv_tier_hits, engine.metrics().prefix_cache_hits) == ({"disk": 40}, 120)


def test_prefixes_four_times_the_pool_still_hit(tmp_path):
    engine, _ = tiered(tmp_path, kv_tokens=100)
    asked = [replace(ASKED, prompt_token_ids=random_tokens(seed, 41, 49)) for seed in range(10)]
    assert [ask(engine, each) for each in asked * 2] == [41] * 10 + [1] * 10


def test_eviction_takes_the_end_of_the_prefix_that_was_used_least_recently(tmp_path):
    first, second, third = (replace(ASKED, prompt_token_ids=random_tokens(seed, 41, 49)) for seed in range(3))
    engine, _ = tiered(tmp_path, max_bytes=24 * 4096)
    events = engine.watch_cache()
    for each in (first, second, first, third):  # The pool serves the first again, which counts as a use.
        ask(engine, each)
    stored = [each for each in events if isinstance(each, BlockStored) and each.medium == "STORAGE"]
    removed = [each for each in events if isinstance(each, BlockRemoved)]
    assert [token for each in stored[:10] for token in each.token_ids] == first.prompt_token_ids[:40]
    assert removed == [BlockRemoved(each.block_hashes, "STORAGE") for each in stored[19:13:-1]]
    assert [ask(tiered(tmp_path)[0], each) for each in (first, second, third)] == [1, 25, 1]


def test_a_reset_removes_the_files_of_its_own_fingerprint_and_reads_none_meanwhile(tmp_path):
    other = {"weights": "other"}
    ask(tiered(tmp_path, fingerprint=other)[0])
    engine, tier = tiered(tmp_path)
    ask(engine)
    engine.reset(keeps_tiers=True)
    assert ask(engine) == 2
    tier.writer.is_held = True
    assert engine.reset_prefix_cache(force=False)
    run(engine, ASKED)
    assert engine.metrics().prefill_tokens == 2 + 42
    tier.writer.run(1)
    assert len(kv_files(tmp_path)) == 11
    assert ask(tiered(tmp_path, fingerprint=other)[0]) == 2


@every_layout
@pytest.mark.parametrize("hung", ["finder", "reader"])
def test_a_hung_tier_delays_one_request_and_is_used_again_once_it_answers(tmp_path, layout, hung):
    ask(tiered(tmp_path, layout=layout)[0])
    network = Network()
    engine, tier = tiered(tmp_path, layout=layout, network=network)
    worker = getattr(tier, hung)
    worker.is_held = True
    engine.on_outputs = seen = Collector()
    engine.add(ASKED)
    while not engine.is_empty():
        network.now_s += 0.1
        engine.step()
    assert seen.answers["r", 0].token_ids == expected_answer(ASKED, 0, engine.info).token_ids
    assert (network.now_s < 3, engine.metrics().kv_tier_errors) == (True, {"disk": 1})
    engine.reset(keeps_tiers=True)
    assert ask(engine) == 42  # The clock stands still, so it has not waited.
    engine.reset(keeps_tiers=True)
    worker.is_held = False
    worker.run(100)
    assert ask(engine) == 2


def test_a_hung_writer_holds_no_block_and_only_so_many_bytes(tmp_path, monkeypatch):
    engine, tier = tiered(tmp_path)
    monkeypatch.setattr(saver, "_MOST_BYTES_UNWRITTEN", 3 * engine._runner.pool.block_bytes)
    tier.writer.is_held = True
    run(engine, ASKED)
    tier.writer.run(1)  # It says what it lacks, and then hangs.
    for seed in range(20):
        run(engine, replace(ASKED, prompt_token_ids=random_tokens(seed, 41, 49)))
    assert len(tier.writer.jobs) == 3 + 1


def test_a_tier_is_read_only_while_that_is_quicker_than_computing(tmp_path, monkeypatch):
    ask(tiered(tmp_path)[0])
    network = Network()
    engine, tier = tiered(tmp_path, network=network)
    monkeypatch.setattr(engine.recorder, "seconds_per_token", lambda: 0.01)
    read = tier.store.read

    def computed_at(seconds_per_block):
        def slow_read(*arguments):
            network.now_s += seconds_per_block
            return read(*arguments)

        tier.store.read = slow_read
        engine.reset(keeps_tiers=True)
        return ask(engine)

    assert [computed_at(0.03), computed_at(0.05), computed_at(0.01)] == [2, 2, 42]
    network.now_s += 60
    assert computed_at(0.01) == 2


def test_a_full_disk_costs_only_the_caching(tmp_path, caplog):
    engine, tier = tiered(tmp_path)

    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    tier.store.write = fail
    assert (ask(engine), ask(engine)) == (42, 2)
    assert engine.metrics().kv_tier_errors["disk"] >= 11
    assert 0 < caplog.text.count("No space left on device") <= 5


@every_layout
def test_a_block_that_is_reused_while_it_is_copied_out_is_not_written(tmp_path, layout):
    is_due = []
    engine, _ = tiered(tmp_path, layout=layout, kv_tokens=48, wrap_pool=lambda pool: LatePool(pool, lambda: is_due))
    run(engine, ASKED)
    run(engine, replace(ASKED, prompt_token_ids=random_tokens(1, 42, 49)))
    is_due.append(True)
    finish_writing(engine)
    assert ask(tiered(tmp_path, layout=layout)[0]) > 2


@every_layout
@pytest.mark.parametrize("end", ["abort", "migrate"])
def test_a_request_may_end_at_any_point_of_its_load(tmp_path, layout, end):
    ask(tiered(tmp_path, layout=layout)[0])
    for num_files in range(0, 14, 3):
        engine, tier = tiered(tmp_path, layout=layout)
        tier.reader.is_held = True
        engine.on_outputs = seen = Collector()
        engine.add(ASKED)
        engine.step()
        tier.reader.run(min(num_files, len(tier.reader.jobs) - 1))
        engine.step()
        getattr(engine, end)("r")
        engine.step()
        for worker in workers_of(tier):
            worker.is_held = False
            worker.run(100)
        audit_blocks(engine)
        assert (engine.is_empty(), engine.metrics().held_blocks) == (True, 0)
        assert end == "abort" or seen.failures["r"].tickets == {}
        assert ask(engine) == 2
