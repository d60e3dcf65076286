"""`--logprobs-mode processed_logprobs`: those of the distribution that each token is really drawn from."""

import math
import random
from collections import Counter

import pytest
import torch
import transformers

from ekiden_engine.backends.reference import ReferenceOps
from tests.support.engines import answer, make_engine, random_tokens, request, run
from tests.support.models import TINY, load_in_float32

PROMPT = random_tokens(0, 12) * 3
MODE = {"logprobs_mode": "processed_logprobs", "max_logprobs": TINY["vocab_size"]}


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return make_engine(tiny_folder, **MODE)


def random_options(rng):
    return {
        "temperature": rng.choice([0, 0.01, 0.7, 1, 1.5]),
        "top_k": rng.choice([0, 0, 1, 7]),
        "top_p": rng.choice([1, 1, 0.6]),
        "min_p": rng.choice([0, 0, 0.1]),
        "repetition_penalty": rng.choice([1, 1.3]),
        "logit_bias": rng.choice([{}, {9: 2.5}]),
        "allowed_token_ids": rng.choice([None, None, (5, 9, 200)]),
        "logprobs": rng.choice([0, 3, 100]),
        "seed": rng.randrange(1000),
    }


@pytest.fixture(scope="module")
def raw_logits(tiny_folder):
    with torch.no_grad():
        return load_in_float32(tiny_folder)(torch.tensor([PROMPT])).logits[:, -1]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({"temperature": 0.7}, [transformers.TemperatureLogitsWarper(0.7)]),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        (
            {"repetition_penalty": 1.5, "temperature": 0.5, "top_p": 0.5},
            [
                transformers.RepetitionPenaltyLogitsProcessor(1.5),
                transformers.TemperatureLogitsWarper(0.5),
                transformers.TopPLogitsWarper(0.5),
            ],
        ),
        ({"temperature": 0, "top_k": 5, "min_tokens": 1}, [transformers.SuppressTokensLogitsProcessor([2])]),
    ],
    ids=["temperature", "top-k", "min-p", "penalty and top-p", "greedy"],
)
def test_they_are_what_transformers_samples_from(engine, tiny_folder, raw_logits, backend, options, processors):
    engine = engine if backend == "cpu" else make_engine(tiny_folder, ReferenceOps(), **MODE)
    (reported,) = answer(engine, PROMPT, max_tokens=1, seed=0, logprobs=TINY["vocab_size"], **options).logprobs
    logits = transformers.LogitsProcessorList(processors)(torch.tensor([PROMPT]), raw_logits)[0]
    expected = {token_id: each for token_id, each in enumerate(logits.log_softmax(-1).tolist()) if each > -math.inf}
    assert dict(reported.top) == pytest.approx(expected, abs=0.02)
    assert reported.top[reported.rank - 1] == (reported.token_id, reported.logprob)


def test_tokens_are_drawn_as_often_as_they_say(engine):
    options = {"max_tokens": 1, "n": 100, "temperature": 0.8, "top_p": 0.3, "logit_bias": {9: 4}, "logprobs": 100}
    answers = run(engine, *(request(str(seed), PROMPT, seed=seed, **options) for seed in range(20))).values()
    counts, (top,) = Counter(each.token_ids[0] for each in answers), {tuple(each.logprobs[0].top) for each in answers}
    assert counts.keys() == dict(top).keys()
    for token_id, logprob in top:
        expected = 2000 * math.exp(logprob)
        assert abs(counts[token_id] - expected) < 4 * math.sqrt(expected)


def test_they_have_the_same_bits_alone_batched_and_speculated_and_change_no_token(engine, tiny_folder):
    rng = random.Random(0)
    requests = [
        request(str(index), PROMPT, max_tokens=12, prompt_logprobs=1, **random_options(rng)) for index in range(30)
    ]
    together = run(engine, *requests)
    assert together == {key: value for each in requests for key, value in run(engine, each).items()}
    speculating = make_engine(tiny_folder, speculative="ngram", num_speculative_tokens=3, **MODE)
    assert run(speculating, *requests) == together
    assert speculating.metrics().accepted_tokens > 0

    for key, raw in run(make_engine(tiny_folder, max_logprobs=100), *requests).items():
        assert (raw.token_ids, raw.prompt_logprobs) == (together[key].token_ids, together[key].prompt_logprobs)
        for each in together[key].logprobs:
            assert all(map(math.isfinite, [each.logprob, *dict(each.top).values()]))
