"""The bounds on fields that multiply each other, and on a reply that is held until it is whole."""

import asyncio
import random

import pytest

from ekiden import InvalidRequestError, TokenLogprobs
from ekiden_frontend.budget import Account, Budget, RequestTooLargeError
from ekiden_frontend.generation.collected import CollectedChoice, charge_for_tokens, check_reply_fits
from ekiden_frontend.generation.outputs import Output, join_outputs
from ekiden_frontend.generation.request import RequestBuilder, RequestSpec, TokenPrompt
from ekiden_transport.protocol import validation
from tests.support.engines import make_info

INFO = make_info(vocab_size=50_000, max_model_len=100_000, kv_tokens=100_000, max_num_seqs=256)


def build(options, num_prompts=1, length=1, **spec):
    prompts = [TokenPrompt([5] * length)] * num_prompts
    builder = RequestBuilder(INFO, None, "there is none")
    return asyncio.run(builder.build(RequestSpec(prompts=prompts, options=options, **spec)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("logit_bias", {"logit_bias": dict.fromkeys(range(32_768), 1)}),
        ("allowed_token_ids", {"allowed_token_ids": [5] * 32_768}),
        ("bad_words", {"bad_words_token_ids": [[5] * 1024] * 32}),
    ],
)
def test_a_sampling_is_bounded_over_all_the_prompts_that_copy_it(name, options):
    assert len(build(options, 32).submits) == 32
    with pytest.raises(InvalidRequestError, match=f"{name} is too large for 33 prompts.* 1048576"):
        build(options, 33)


def test_a_shared_sampling_is_checked_once_and_each_prompt_keeps_its_own_checks(monkeypatch):
    checked = []
    monkeypatch.setattr(validation, "check_sampling", lambda *arguments: checked.append(arguments))
    assert len({submit.sampling.seed for submit in build({}, 20).submits}) == 20
    assert len(checked) == 1
    with pytest.raises(InvalidRequestError, match="min_tokens is above max_tokens"):
        build({"min_tokens": 3, "max_tokens": 2})


def test_prompt_logprobs_count_once_for_each_time_that_the_reply_has_them():
    options = {"prompt_logprobs": 9, "n": 2}
    build(options, 2, 50_000)
    for num_prompts, repeats in [(3, False), (2, True)]:
        with pytest.raises(InvalidRequestError, match=r"prompt_logprobs asks for too much.* 1000000"):
            build(options, num_prompts, 50_000, repeats_prompt_logprobs=repeats)


@pytest.mark.parametrize(
    ("options", "is_certain"),
    [
        ({}, False),
        ({"max_tokens": 90_000}, False),
        ({"ignore_eos": True, "stop_token_ids": [7]}, False),
        ({"ignore_eos": True, "max_tokens": 2000}, False),
        ({"ignore_eos": True}, True),
        ({"min_tokens": 3000}, True),
    ],
)
def test_a_whole_reply_is_refused_at_once_only_if_it_is_certain_to_be_too_large(options, is_certain):
    prepared, account = build({"n": 256, "logprobs": 20} | options), Account(Budget())
    with account.as_current():
        if is_certain:
            with pytest.raises(RequestTooLargeError, match=r"n \* max_tokens.* 256 MiB"):
                check_reply_fits(prepared, INFO.max_sequence_len)
        else:
            check_reply_fits(prepared, INFO.max_sequence_len)
    assert account.num_bytes == 0


def random_piece(rng, is_last):
    token_ids = rng.choices(range(200_000), k=rng.randrange(4))
    top = [(rng.randrange(200_000), rng.choice([-rng.random(), float("-inf")])) for _ in range(20)]
    return Output(
        request_id="a",
        index=0,
        token_ids=token_ids,
        text="".join(rng.choices("aé😀", k=len(token_ids))),
        text_offsets=token_ids,
        logprobs=[TokenLogprobs(each, -rng.random(), each, top) for each in token_ids],
        finish_reason="stop" if is_last else None,
        stop_reason="x" if is_last else None,
        prompt_logprobs=None,
        num_cached_tokens=0,
    )


def test_a_packed_choice_equals_its_pieces_and_is_charged_for_no_less_than_it_takes():
    rng = random.Random(0)
    pieces = [random_piece(rng, index == 99) for index in range(100)]
    choice, (joined,) = CollectedChoice(pieces[0]), join_outputs(pieces)
    for piece in pieces:
        choice.add(piece)
    whole = choice.whole()
    for name in Output.__struct_fields__:
        assert (list(whole.logprobs) if name == "logprobs" else getattr(whole, name)) == getattr(joined, name)
    for start in (0, 7, 10**6):
        assert list(whole.logprobs[start:]) == joined.logprobs[start:]

    account = Account(Budget())
    with account.as_current():
        charge_for_tokens(len(joined.token_ids), build({"logprobs": 20}).sampling)
    assert len(choice.logprobs._data) < account.num_bytes < 500 * len(joined.token_ids)
