"""Real models give the same bits from each tier as from cold, with each kind of cache."""

import random

import pytest
from msgspec.structs import replace

from ekiden_engine.tiers.tier import Tier
from tests.engine.test_same_answer_by_cache import KINDS, soiled_engine
from tests.support.adapters import save_adapter
from tests.support.engines import make_engine, random_tokens, request, run
from tests.support.families import save_family
from tests.support.models import load_in_float32, save_random_model
from tests.support.tiers import damage, finish_writing, kv_files
from tests.support.updates import load_adapter, update

ASKED = request("r", random_tokens(4, 83), max_tokens=70, seed=2, logprobs=2, ignore_eos=True)
QUICK = "dense", "delta rule", "windows and shared KV"


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """These models compute so fast that a busy host could make reading the slower way."""
    monkeypatch.setattr(Tier, "seconds_per_byte", lambda tier, now_s: 0.0)


def answer_and_work(engine, asked=ASKED):
    """From an empty and soiled pool: the answer's logprobs, and how many tokens were computed for its prompt."""
    engine.reset(keeps_tiers=True)
    engine._runner.pool.blocks[:] = 255
    logprobs = run(engine, asked)["r", 0].logprobs
    finish_writing(engine)
    return logprobs, engine.metrics().prefill_tokens


@pytest.mark.parametrize(
    "kind", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in KINDS if each not in QUICK)]
)
def test_from_memory_from_disk_in_mid_reply_and_past_damage(tmp_path, tiny_folder, kind):
    folder = tiny_folder if kind == "dense" else save_family(KINDS[kind], tmp_path / "model")
    disk = {"kv_cache_dir": str(tmp_path / "kv")}
    cold = run(make_engine(folder, enable_prefix_caching=False), ASKED)["r", 0]
    both = soiled_engine(folder, kv_offloading_size=0.05, kv_offloading_id=f"test-{random.getrandbits(64)}", **disk)
    assert answer_and_work(both) == (cold.logprobs, 83)
    assert answer_and_work(both) == (cold.logprobs, 3)
    assert both.metrics().kv_tier_hits == {"memory": 80, "disk": 0}

    later = soiled_engine(folder, runs_ahead=True, speculative="ngram", max_num_batched_tokens=40, **disk)
    assert answer_and_work(later) == (cold.logprobs, 3)
    assert later.metrics().kv_tier_hits == {"disk": 80}
    assert answer_and_work(later, replace(ASKED, output_token_ids=cold.token_ids[:50])) == (cold.logprobs[50:], 5)

    rng = random.Random(0)
    for file_kind in ("main", "window", "state"):
        for path in kv_files(tmp_path / "kv", file_kind):
            damage(path, rng)
        assert answer_and_work(later)[0] == cold.logprobs
        assert later.metrics().kv_tier_errors["disk"] > 0 or not kv_files(tmp_path / "kv", file_kind)


def test_each_version_of_the_weights_and_each_adapter_has_its_own_files(tmp_path, tiny_folder):
    new_folder = tmp_path / "new"
    save_random_model(new_folder, seed=1)
    save_adapter(load_in_float32(tiny_folder), tmp_path / "adapter")
    engine = make_engine(tiny_folder, enable_weight_updates=True, enable_lora=True, kv_cache_dir=str(tmp_path / "kv"))
    adapted = replace(ASKED, adapter=load_adapter(engine, tmp_path / "adapter", "a"))
    old = run(engine, ASKED)["r", 0].logprobs  # The update comes while its last blocks are still on their way.
    update(engine, new_folder)
    assert answer_and_work(engine) == (run(make_engine(new_folder), ASKED)["r", 0].logprobs, 83)
    update(engine, tiny_folder)
    assert answer_and_work(engine) == (old, 3)
    logprobs, num_computed = answer_and_work(engine, adapted)
    assert (logprobs != old, num_computed) == (True, 83)
    assert answer_and_work(engine, adapted) == (logprobs, 3)
