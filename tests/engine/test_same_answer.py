"""Tokens and logprobs are compared with ==, so these hold bit for bit."""

import itertools

import pytest

from ekiden_engine.backends.cpu.ops import CpuOps
from tests.support.engines import Collector, make_engine, random_tokens, request, run
from tests.support.models import save_random_model

COMMON = {"max_tokens": 24, "ignore_eos": True, "logprobs": 3}
SUBJECTS = [
    request("greedy", random_tokens(1, 270), temperature=0, **COMMON),
    request("seeded", random_tokens(2, 45), seed=7, n=2, top_p=0.9, top_k=50, repetition_penalty=1.2, **COMMON),
    request("scored", random_tokens(3, 30), seed=8, prompt_logprobs=2, frequency_penalty=0.5, **COMMON),
]
CROWD = [request(f"other-{i}", random_tokens(10 + i, 1 + i), max_tokens=5 + i, ignore_eos=True) for i in range(32)]


@pytest.fixture(scope="module", params=["smollm", "windowed"])
def folder(request, smollm_folder, tmp_path_factory):
    if request.param == "smollm":
        return smollm_folder
    return save_random_model(tmp_path_factory.mktemp("windowed"), "Mistral", sliding_window=21)


@pytest.fixture(scope="module")
def alone(folder):
    engine = make_engine(folder, enable_prefix_caching=False)
    return {key: answer for each in SUBJECTS for key, answer in run(engine, each).items()}


def subjects_of(answers):
    return {key: answer for key, answer in answers.items() if not key[0].startswith("other")}


def test_among_32_others_and_then_from_the_cache(folder, alone):
    engine = make_engine(folder)
    assert subjects_of(run(engine, *CROWD[:16], *SUBJECTS, *CROWD[16:])) == alone
    assert engine.metrics().prefix_cache_hits == 0
    assert run(engine, *SUBJECTS) == alone
    assert engine.metrics().prefix_cache_hits == 256 + 32


@pytest.mark.parametrize(("chunk", "threads"), [(1, 2), (7, 1), (100, 3)])
def test_with_any_chunk_size_and_thread_count(folder, alone, chunk, threads):
    assert run(make_engine(folder, max_num_batched_tokens=chunk, threads=threads), *SUBJECTS) == alone


@pytest.mark.parametrize("caching", [False, True])
def test_across_preemption(folder, alone, caching):
    engine = make_engine(folder, kv_tokens=336, enable_prefix_caching=caching)
    assert run(engine, *SUBJECTS) == alone
    assert engine.metrics().preemptions > 0


def test_seeds_and_choices_differ(folder, alone):
    assert alone["seeded", 0].token_ids != alone["seeded", 1].token_ids
    unseeded = [request(name, [5, 6], max_tokens=24, ignore_eos=True, temperature=2) for name in "ab"]
    first, second = run(make_engine(folder), *unseeded).values()
    assert first.token_ids != second.token_ids


@pytest.mark.parametrize("kv_tokens", [336, 4096])
def test_with_the_host_one_step_ahead_through_stops_aborts_and_preemption(folder, alone, kv_tokens):
    ops = CpuOps(2)
    ops.runs_ahead = True
    engine = make_engine(folder, ops, kv_tokens=kv_tokens, max_num_batched_tokens=100)
    greedy = alone["greedy", 0].token_ids
    stopped = request(
        "other-stopped", SUBJECTS[0].prompt_token_ids, temperature=0, stop_token_ids=(greedy[5],), **COMMON
    )
    engine.on_outputs = collector = Collector()
    for each in (*CROWD[:3], *SUBJECTS, stopped):
        engine.add(each)
    for count in itertools.count():
        if count in (1, 4):
            engine.abort(f"other-{count // 2}")
        if not engine.step():
            break
    assert subjects_of(collector.answers) == alone
    assert collector.answers["other-stopped", 0].token_ids == greedy[: greedy.index(greedy[5]) + 1]
    assert (engine.metrics().preemptions > 0, engine.metrics().held_blocks) == (kv_tokens == 336, 0)


def test_in_int8_alone_and_among_others(tiny_folder):
    engine = make_engine(tiny_folder, quantization="int8", enable_prefix_caching=False)
    alone = {key: answer for each in SUBJECTS for key, answer in run(engine, each).items()}
    crowded = make_engine(tiny_folder, quantization="int8", max_num_batched_tokens=50, threads=3)
    assert subjects_of(run(crowded, *CROWD, *SUBJECTS)) == alone != run(make_engine(tiny_folder), *SUBJECTS)
