"""Each kind of cache gives the same bits, whatever happens to its sequence."""

import itertools
import random

import pytest
from msgspec.structs import replace

from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.runner.sampler import Sampler
from ekiden_transport.errors import StartupError
from tests.engine.handoff.test_handoff import Pair
from tests.engine.test_same_answer import CROWD, SUBJECTS, subjects_of
from tests.support.engines import Collector, make_engine, random_tokens, request, run
from tests.support.fake_model import SeededLengths, audit_blocks
from tests.support.families import save_family

KINDS = {
    "delta rule": "qwen3.5-moe",
    "mamba": "nemotron-h",
    "windows and shared KV": "gemma4-e",
    "windows and sinks": "gpt-oss-mxfp4",
    "latent": "deepseek-v3",
}
LONG = request("r", random_tokens(4, 83), max_tokens=45, seed=2, logprobs=2, ignore_eos=True)
REPEATING = replace(LONG, sampling=replace(LONG.sampling, allowed_token_ids=(5, 6, 7), n=2))


@pytest.fixture(scope="module", params=KINDS.values(), ids=KINDS)
def folder(request, tmp_path_factory):
    return save_family(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def plain(folder):
    """An engine that caches nothing, and is given one request at a time."""
    return make_engine(folder, enable_prefix_caching=False)


@pytest.fixture(scope="module")
def alone(plain):
    return {key: answer for each in SUBJECTS for key, answer in run(plain, each).items()}


def soiled_engine(folder, runs_ahead=False, **options):
    """An engine whose blocks start full of NaN, as one kind of cache may leave them for another."""
    ops = CpuOps(options.pop("threads", 2), "auto")
    ops.runs_ahead = runs_ahead
    engine = make_engine(folder, ops, **{"kv_tokens": 4096} | options)
    engine._runner.pool.blocks[:] = 255
    return engine


def test_in_a_crowd_and_then_from_the_cache(folder, alone):
    engine = soiled_engine(folder, kv_tokens=65536)
    assert subjects_of(run(engine, *CROWD[:16], *SUBJECTS, *CROWD[16:])) == alone
    assert engine.metrics().prefix_cache_hits == 0
    assert run(engine, *SUBJECTS) == alone
    assert engine.metrics().prefix_cache_hits == 256 + 32


@pytest.mark.parametrize(("chunk", "threads", "runs_ahead"), [(1, 2, False), (7, 1, True), (100, 3, True)])
def test_with_any_chunk_size_and_with_the_host_ahead(folder, alone, chunk, threads, runs_ahead):
    assert run(soiled_engine(folder, runs_ahead, max_num_batched_tokens=chunk, threads=threads), *SUBJECTS) == alone


@pytest.mark.parametrize("caching", [False, True])
def test_across_preemption(folder, plain, caching):
    requests = [request(str(seed), [5, 6, seed], max_tokens=200, seed=seed, n=2, ignore_eos=True) for seed in range(3)]
    engine = soiled_engine(folder, caching, kv_tokens=320, enable_prefix_caching=caching)
    assert run(engine, *requests) == run(plain, *requests)
    assert engine.metrics().preemptions > 0


@pytest.mark.parametrize("drafter", ["ngram", "itself"])
def test_with_drafts_of_any_length(folder, plain, drafter):
    speculative = str(folder) if drafter == "itself" else drafter
    engine = soiled_engine(folder, runs_ahead=True, speculative=speculative, max_num_batched_tokens=40)
    engine._speculator._policy = SeededLengths(15)
    expected = run(plain, REPEATING)
    assert run(engine, REPEATING) == run(engine, REPEATING) == expected
    metrics = engine.metrics()
    assert metrics.accepted_tokens > 0
    assert (metrics.accepted_tokens == metrics.draft_tokens) == (drafter == "itself")


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_handed_off_at_any_position(folder, plain, link):
    pair = Pair(lambda network, name: soiled_engine(folder, peers=network.peers(name), kv_link=link))
    expected, length = run(plain, LONG)["r", 0], len(LONG.prompt_token_ids)
    for end in range(1, length) if link == "shm" else (1, 16, 50, length - 1):
        pair.decode.reset()
        pair.sent.answers.clear()
        pair.send(replace(LONG, sampling=replace(LONG.sampling, max_tokens=3)), end)
        pair.settle()
        assert pair.start(end).logprobs == expected.logprobs[:3]
        assert pair.decode.metrics().prefill_tokens == length - end
        assert pair.held_blocks() == (0, 0)


def test_moved_after_any_step(folder, plain):
    pair = Pair(lambda network, name: soiled_engine(folder, peers=network.peers(name), max_num_batched_tokens=30))
    expected = run(plain, LONG)["r", 0]
    for num_steps in (1, 2, 4, 5, 9, 17, 18, 30):
        pair.prefill.reset()
        pair.decode.reset()
        pair.prefill.add(LONG)
        for _ in range(num_steps):
            pair.prefill.step()
        pair.prefill.migrate("r")
        pair.prefill.step()
        before = pair.sent.answers["r", 0]
        pair.decode.add(replace(LONG, output_token_ids=before.token_ids, kv_ticket=pair.sent.failures["r"].tickets[0]))
        pair.settle()
        assert before.logprobs + pair.seen.answers.pop(("r", 0)).logprobs == expected.logprobs
        assert pair.prefill.metrics().prefill_tokens + pair.decode.metrics().prefill_tokens == len(
            LONG.prompt_token_ids
        )
        pair.prefill.on_outputs = pair.sent = Collector()


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_step_that_fails_or_a_draw_that_is_put_off_applies_no_token_twice(folder, plain, monkeypatch, runs_ahead):
    expected = run(plain, REPEATING) | run(plain, SUBJECTS[0])
    engine = soiled_engine(folder, runs_ahead, speculative="ngram", max_num_batched_tokens=50)
    engine._speculator._policy = SeededLengths(11)
    runner, rng, steps = engine._runner, random.Random(0), itertools.count()
    forward, describe = runner._forward, Sampler.describe

    def fail_after_the_work(rows, pause):
        hidden = forward(rows, pause)
        if len(rows) > 1 and (step := next(steps)) in (1, *range(20, 200, 3)):
            raise RuntimeError(f"step {step} fails")
        return hidden

    def put_some_off(sampler, draws, *arguments):
        for draw in draws:
            draw.result.is_put_off |= rng.random() < 0.1
        return describe(sampler, draws, *arguments)

    monkeypatch.setattr(runner, "_forward", fail_after_the_work)
    monkeypatch.setattr(Sampler, "describe", put_some_off)
    assert run(engine, REPEATING, SUBJECTS[0]) == expected
    assert next(steps) > 21
    audit_blocks(engine)


@pytest.mark.parametrize("length", [70, 80, 81, 95])
def test_a_second_turn_computes_only_what_follows_the_first_prompts_last_full_block(folder, plain, length):
    engine, prompt = soiled_engine(folder), random_tokens(length, length)
    run(engine, request("first", prompt, max_tokens=100, ignore_eos=True))
    second = request("second", prompt + random_tokens(0, 30), max_tokens=3, seed=0, logprobs=1)
    assert run(engine, second) == run(plain, second)
    assert engine.metrics().prefill_tokens == length + length % 16 + 30


def test_a_long_reply_is_cached_too(folder, plain):
    engine, prompt = soiled_engine(folder, speculative="ngram", num_speculative_tokens=7), random_tokens(0, 20)
    first = request("first", prompt, max_tokens=260, ignore_eos=True, allowed_token_ids=(5, 6), seed=0)
    second = request("second", prompt + run(engine, first)["first", 0].token_ids, max_tokens=3, seed=0, logprobs=1)
    assert run(engine, second) == run(plain, second)
    assert engine.metrics().prefix_cache_hits >= 256


def test_what_a_state_cannot_do_is_refused_at_the_start(tmp_path, tiny_folder):
    folder = save_family("qwen3.5", tmp_path)
    with pytest.raises(StartupError, match="--num-speculative-tokens must be at most 15"):
        make_engine(folder, speculative="ngram", num_speculative_tokens=16)
    with pytest.raises(StartupError, match="--allow-mixed-tensor-parallel needs"):
        make_engine(folder, allow_mixed_tensor_parallel=True)
    with pytest.raises(StartupError, match="has a recurrent state, so its target"):
        make_engine(tiny_folder, speculative=str(folder))
