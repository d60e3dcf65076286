"""Speculation may change nothing but the number of steps."""

import json
import shutil
from collections import Counter

import pytest
import torch
import transformers

from ekiden_engine.checkpoint.files import locate_model
from ekiden_engine.speculation.draft_lengths import DraftLengthPolicy
from ekiden_transport.errors import StartupError
from tests.support.engines import answer, make_engine, random_tokens, request, run
from tests.support.fake_model import SeededLengths, expected_answer, fake_engine
from tests.support.models import edit_json, load_in_float32, save_random_model

FEW_TOKENS = {"allowed_token_ids": tuple(range(2, 7))}  # So that the text repeats itself.
SCHEMA = {"type": "array", "items": {"enum": ["ab", "abc"]}, "minItems": 6, "maxItems": 9}
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0.3, "n": 3, "top_k": 3},
    {"min_tokens": 30, "frequency_penalty": 0.2, "repetition_penalty": 1.1, **FEW_TOKENS},
    {"bad_words_token_ids": ((3, 4), (5, 5, 6)), "ignore_eos": True, **FEW_TOKENS},
    {"stop_token_ids": (6,), "temperature": 2, **FEW_TOKENS},
    {"grammar": json.dumps({"grammars": [{"json_schema": SCHEMA}]})},
    {"grammar": 'start: word "c"\nword[max_tokens=9]: /[ab]+/'},
    {"grammar": json.dumps({"grammars": [{"lark_grammar": 'start: word "c"\nword[\tmax_tokens=9]: /[ab]+/'}]})},
]
REQUESTS = [
    request(str(seed), random_tokens(seed, 9 + 7 * seed) * 2, seed=seed, max_tokens=45, logprobs=2, **sampling)
    for seed, sampling in enumerate(SAMPLINGS)
]


@pytest.fixture(scope="module")
def near_twin(tiny_chat_folder, tmp_path_factory):
    model, folder = (
        load_in_float32(tiny_chat_folder),
        shutil.copytree(tiny_chat_folder, tmp_path_factory.mktemp("twin") / "m"),
    )
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight *= 0.7
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def plain(tiny_chat_folder):
    return run(make_engine(tiny_chat_folder), *REQUESTS)


@pytest.mark.parametrize("drafter", ["ngram", "model"])
@pytest.mark.parametrize("crowded", [False, True])
def test_the_answers_are_those_without_it(tiny_chat_folder, near_twin, plain, drafter, crowded):
    options = {"kv_tokens": 256, "max_num_batched_tokens": 24} if crowded else {"num_speculative_tokens": 3}
    engine = make_engine(tiny_chat_folder, speculative=near_twin if drafter == "model" else drafter, **options)
    engine._runner.runs_ahead = engine._runner._ops.runs_ahead = crowded
    engine._speculator._policy = SeededLengths(engine.info.max_draft_len)  # For the crowd, whose lengths are not fixed.
    assert run(engine, *REQUESTS) == plain
    assert {key: value for each in REQUESTS for key, value in run(engine, each).items()} == plain
    metrics = engine.metrics()
    assert 0 < sum(metrics.accepted_by_position.values()) == metrics.accepted_tokens < metrics.draft_tokens


def test_lengths_that_follow_real_timings_change_no_answer():
    engine, _ = fake_engine(max_draft_len=8, runs_ahead=True)
    engine._speculator._policy = DraftLengthPolicy(max_draft_len=8)
    requests = [request(str(seed), [1, seed], max_tokens=60, seed=seed, ignore_eos=True) for seed in range(4)]
    assert run(engine, *requests) == {(each.request_id, 0): expected_answer(each, 0, engine.info) for each in requests}
    assert engine.metrics().drafts > 0  # It tries any size of step that it has not yet timed.


def test_a_model_that_drafts_for_itself_is_always_right_even_when_sampling(tiny_folder):
    engine = make_engine(tiny_folder, speculative=str(tiny_folder), num_speculative_tokens=4, max_num_batched_tokens=64)
    for _ in range(2):  # The second time, its KV is found in cached blocks.
        answer(engine, random_tokens(0, 100), seed=1, max_tokens=40, presence_penalty=1, ignore_eos=True)
    assert engine.metrics().accepted_tokens == engine.metrics().draft_tokens > 50


@pytest.mark.slow
def test_smollm_360m_accepts_half_of_the_135m_drafts(smollm_folder):
    target = locate_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    engine = make_engine(target, speculative=str(smollm_folder), num_speculative_tokens=1)
    prompt = transformers.AutoTokenizer.from_pretrained(target).encode("The history of the relay race")
    requests = [request(str(heat), prompt, temperature=heat, seed=0, max_tokens=32, logprobs=1) for heat in (0, 0.8)]
    answers = run(engine, requests[0])
    assert engine.metrics().accepted_tokens >= engine.metrics().draft_tokens / 2 > 0
    answers |= run(engine, requests[1])
    engine._speculator = None
    assert run(engine, *requests) == answers


def test_another_vocabulary_is_refused(tiny_folder, tiny_chat_folder, near_twin, tmp_path):
    other = shutil.copytree(near_twin, tmp_path / "other")
    model = json.loads((other / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edit_json(other / "tokenizer.json", model=model)
    for target, draft in (
        (tiny_chat_folder, other),
        (tiny_folder, save_random_model(tmp_path / "big", vocab_size=302)),
    ):
        with pytest.raises(StartupError, match="another vocabulary"):
            make_engine(target, speculative=str(draft))


def test_draft_length_follows_acceptance_and_load_and_probes_are_rationed():
    policy, one = DraftLengthPolicy(max_draft_len=8), Counter([0])
    assert policy.best_lengths(1, one).by_kind[0] > 0
    for size in (*range(1, 16), 64, 128, 512):
        policy.steps.add(size, max(0.010, 0.002 * size))
    policy.draft_steps.add(1, 0.001)
    lengths = []
    for accepted, rejected in ((9, False), (1, True), (0, True)):
        for _ in range(100):
            policy.learn(0, accepted, rejected)
        lengths.append(policy.best_lengths(1, one).by_kind.get(0, 0))
        assert not policy.best_lengths(64, Counter({0: 64})).by_kind
    assert lengths[0] > lengths[1] > lengths[2] == 0
    probes = []
    for _ in range(1000):
        policy.add_probe_time(0.010)
        probes.append(policy.may_probe(1, 0))
    assert 0 < sum(probes) * 0.003 < 0.02 * 10
