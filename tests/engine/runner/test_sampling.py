import pytest
import torch
from safetensors.torch import load_file, save_file

from ekiden_engine.backends.cpu.ops import CpuOps
from tests.support.engines import Collector, answer, make_engine, random_tokens, request, run
from tests.support.models import all_logprobs, load_in_float32, save_random_model

PROMPT = random_tokens(0, 40)
EOS = 2


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return make_engine(tiny_folder)


def test_penalties_and_bias_follow_their_definitions(engine, tiny_folder):
    bias = dict.fromkeys(PROMPT[:6], 4.0)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    output = answer(
        engine, PROMPT, max_tokens=60, temperature=0, ignore_eos=True, logit_bias=bias, **penalties
    ).token_ids
    assert len(set(output)) < len(output)
    with torch.no_grad():
        all_logits = load_in_float32(tiny_folder)(torch.tensor([PROMPT + output])).logits[0, len(PROMPT) - 1 :]
    for index, (token_id, logits) in enumerate(zip(output, all_logits, strict=False)):
        logits[list(bias)] += 4
        seen = list({*PROMPT, *output[:index]})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        counts = torch.tensor(output[:index], dtype=torch.int64).bincount(minlength=len(logits))
        logits -= 0.3 * counts + 0.4 * (counts > 0)
        assert logits[token_id] >= logits.max() - 0.02


def test_logprobs_are_the_models_own_whatever_the_filters(engine, tiny_folder):
    (reported,) = answer(
        engine, PROMPT, max_tokens=1, temperature=0.1, top_k=2, logit_bias={9: 100}, logprobs=4
    ).logprobs
    expected = all_logprobs(load_in_float32(tiny_folder), PROMPT)[-1]
    assert (reported.token_id, reported.rank) == (9, 1 + (expected > expected[9]).sum())
    assert reported.logprob == pytest.approx(expected[9].item(), abs=0.01)
    assert [token_id for token_id, _ in reported.top] == expected.topk(4).indices.tolist()


@pytest.mark.parametrize("options", [{"temperature": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_the_tightest_filters_are_greedy(engine, options):
    assert answer(engine, PROMPT, max_tokens=10, **options) == answer(engine, PROMPT, max_tokens=10, temperature=0)


@pytest.mark.parametrize(
    ("options", "length", "reason"),
    [
        ({"logit_bias": {EOS: 100}}, 1, "stop"),
        ({"logit_bias": {EOS: 100}, "min_tokens": 3}, 4, "stop"),
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, 8, "length"),
        ({"logit_bias": {9: 100}, "ignore_eos": True, "stop_token_ids": (9,)}, 1, "stop"),
        ({"logit_bias": {9: 100}, "stop_token_ids": (9,), "min_tokens": 8}, 8, "length"),
    ],
)
def test_stops(engine, options, length, reason):
    result = answer(engine, PROMPT, max_tokens=8, temperature=0, **options)
    assert (len(result.token_ids), result.finish_reason) == (length, reason)


def test_every_choice_sees_the_prompt_from_its_first_token(engine):
    penalized = request("r", range(3, 290), n=3, max_tokens=1, temperature=0, repetition_penalty=100)
    assert len({answer.token_ids[0] for answer in run(engine, penalized).values()}) == 1


def test_a_choice_is_the_same_whichever_one_computes_the_prompt(engine):
    both = request("r", PROMPT, n=2, max_tokens=8, seed=3, temperature=3)
    engine.on_outputs = Collector()
    engine.add(both)
    engine.abort("r", 0)
    assert run(engine)["r", 1] == run(engine, both)["r", 1]


def test_only_allowed_tokens_are_drawn(engine):
    assert set(
        answer(engine, PROMPT, max_tokens=60, temperature=9, allowed_token_ids=(31, 32, 300), seed=0).token_ids
    ) == {31, 32, 300}


def finish_beside_a_bad_request(engine, bad):
    engine.on_outputs = collector = Collector()
    engine.add(bad)
    engine.add(request("good", [4, 5, 6], max_tokens=5, temperature=0))
    while not engine.is_empty():
        engine.step()
    assert collector.answers["good", 0] == answer(engine, [4, 5, 6], max_tokens=5, temperature=0)
    return collector.failures["bad"].message


def test_a_request_that_gives_nan_fails_alone(tmp_path):
    path = save_random_model(tmp_path) / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][300] = torch.nan
    save_file(weights, path)
    assert "finite" in finish_beside_a_bad_request(make_engine(tmp_path), request("bad", [7, 300]))


@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_request_that_raises_fails_alone(tiny_folder, is_ahead):
    class FaultyOps(CpuOps):
        runs_ahead = is_ahead

        def sample(self, logits, sampling):
            if 13 in sampling.top_k:
                raise RuntimeError("unlucky")
            return super().sample(logits, sampling)

    assert "unlucky" in finish_beside_a_bad_request(
        make_engine(tiny_folder, FaultyOps(2)), request("bad", [7], top_k=13)
    )
