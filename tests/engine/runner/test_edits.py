"""A step's edits and masks are what their definitions say, and their cost does not grow with the number of choices."""

import math
import random
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from ekiden_engine import grammar
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.runner import sampler
from ekiden_engine.runner.sampler import Draw, Sampler
from ekiden_engine.scheduling.held_request import hold
from ekiden_engine.scheduling.plan import RowResult
from ekiden_engine.scheduling.sequence import Sequence
from tests.support.engines import make_engine, make_info, random_tokens, request, run

INFO = make_info(vocab_size=12, max_num_seqs=256)


def sequence_of(submit, choice=0):
    return Sequence(hold(submit, INFO), choice, 0, INFO)


def describe(sequences, drafts=()):
    draws = [Draw(each, each.choice, drafts, RowResult()) for each in sequences]
    return Sampler(ReferenceOps()).describe(draws, [0] * len(draws), INFO.vocab_size)


def edit(logit, bias, repetition, penalty):
    biased = logit + np.float32(bias)
    return (biased / np.float32(repetition) if biased > 0 else biased * np.float32(repetition)) - np.float32(penalty)


def edited_by_definition(logits, submit, output):
    params, seen = submit.sampling, {*submit.prompt_token_ids, *output}
    banned = {*params.stop_token_ids, *INFO.eos_token_ids} if len(output) < params.min_tokens else set()
    banned |= {
        last for *start, last in params.bad_words_token_ids if output[max(0, len(output) - len(start)) :] == start
    }
    if banned.issuperset(params.allowed_token_ids or [None]):
        banned = set()
    return [
        edit(
            logit,
            -math.inf if token_id in banned else params.logit_bias.get(token_id, 0),
            params.repetition_penalty if token_id in seen else 1,
            params.frequency_penalty * output.count(token_id) + params.presence_penalty * (token_id in output),
        )
        for token_id, logit in enumerate(logits)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_the_passes_give_the_bits_of_one_edit_for_each_token(seed):
    rng = random.Random(seed)

    def tokens(low, high):
        return tuple(rng.choices(range(INFO.vocab_size), k=rng.randint(low, high)))

    submit = request(
        "r",
        tokens(1, 6),
        seed=0,
        logit_bias={token_id: rng.uniform(-3, 3) for token_id in tokens(0, 6)},
        allowed_token_ids=rng.choice([None, tokens(1, 3)]),
        bad_words_token_ids=tuple(tokens(1, 3) for _ in range(rng.choice([0, 12]))),
        stop_token_ids=tokens(0, 2),
        min_tokens=rng.choice([0, 9]),
        repetition_penalty=rng.choice([1, 0.7, 1.3]),
        presence_penalty=rng.choice([0, 0.3]),
        frequency_penalty=rng.choice([0, -0.1]),
    )
    sequence = sequence_of(submit)
    for _ in range(12):
        drafts = tokens(0, 3)
        sampling = describe([sequence], drafts)
        logits = [np.float32(rng.gauss(0, 3)) for _ in range(INFO.vocab_size)]
        expected = edited_by_definition(logits, submit, [*sequence.output_token_ids, *drafts])
        for start, end in sampling.edit_ranges[0].tolist():
            for token_id, values in zip(sampling.edit_token_ids[start:end], sampling.edits[start:end], strict=True):
                logits[token_id] = edit(logits[token_id], *values.tolist())
        assert logits == expected
        sequence.extend(list(tokens(1, 3)))


def test_choices_that_came_apart_share_the_edits_of_their_bias_and_their_prompt():
    bias = dict.fromkeys(range(12), 1.0)
    resumed = [request(str(each), range(9), seed=0, logit_bias=bias.copy(), repetition_penalty=2) for each in range(99)]
    assert len(describe(list(map(sequence_of, resumed))).edits) == 12 + 9


def test_a_step_does_not_reuse_the_mask_of_a_request_that_differs_only_in_that():
    reusing = Sampler(ReferenceOps())
    for token_id in (3, 4):
        sequence = sequence_of(request("r", [1], seed=0, allowed_token_ids=(token_id,)))
        assert reusing.describe([Draw(sequence, 0, (), RowResult())], [0], 12).masks.tolist() == [[1 << token_id]]


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "drafting"])
def engine(request, tiny_chat_folder):
    drafting = {"speculative": str(tiny_chat_folder), "num_speculative_tokens": 3} if request.param else {}
    return make_engine(tiny_chat_folder, threads=1, **drafting)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("masks_per_step", [0, 2])
def test_masks_beyond_a_steps_time_are_put_off_and_change_no_answer(engine, monkeypatch, runs_ahead, masks_per_step):
    options = {"max_tokens": 20, "seed": 1, "logprobs": 1}
    structured = request("r", random_tokens(0, 9), n=4, grammar="start: /(ab|ba){200}/", **options)
    plain = request("plain", random_tokens(1, 9), ignore_eos=True, **options)
    expected = run(engine, structured, plain)
    resumed = replace(structured, request_id="resumed", sampling=replace(structured.sampling, n=1), first_choice=2)
    resumed = replace(resumed, output_token_ids=expected["r", 2].token_ids[:5])

    monkeypatch.setattr(engine._runner, "runs_ahead", runs_ahead)
    monkeypatch.setattr(engine._runner._ops, "runs_ahead", runs_ahead)
    monkeypatch.setattr(grammar, "_SLOW_MASK_S", math.inf)
    monkeypatch.setattr(sampler, "time", mock.Mock(thread_time=iter(range(10**9)).__next__))  # Each mask takes 1 s.
    monkeypatch.setattr(sampler, "_MASK_TIME_PER_STEP_S", masks_per_step)
    with mock.patch.object(engine._scheduler, "take_back", wraps=engine._scheduler.take_back) as take_back:
        answers = run(engine, structured, plain, resumed)
    assert take_back.call_count > 0
    assert answers.pop(("resumed", 0)).logprobs == expected["r", 2].logprobs[5:]
    assert answers == expected
