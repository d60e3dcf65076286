"""The one request builder, and its one list of options."""

import asyncio

import msgspec
import pytest

from ekiden import InvalidRequestError, SamplingParams, Submit
from ekiden_frontend.api.openai.chat_input import ChatBody
from ekiden_frontend.api.openai.completions import CompletionBody
from ekiden_frontend.api.vllm.tokens import TokensSampling
from ekiden_frontend.generation.options import Options, SamplingOptions
from ekiden_frontend.generation.outputs import TextOptions
from ekiden_frontend.generation.request import RequestBuilder, RequestSpec, TokenPrompt
from tests.support.engines import make_info

OPTIONS = {
    "n": 2,
    "max_tokens": 9,
    "min_tokens": 3,
    "temperature": 0.5,
    "top_p": 0.75,
    "top_k": 7,
    "min_p": 0.25,
    "seed": 11,
    "logit_bias": {4: 1.5},
    "allowed_token_ids": (4, 5, 6),
    "bad_words_token_ids": ((5, 6),),
    "repetition_penalty": 1.25,
    "presence_penalty": 0.125,
    "frequency_penalty": 0.375,
    "prompt_logprobs": 1,
    "stop_token_ids": (6,),
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "logprobs": 2,
    "priority": -3,
    "cache_salt": "salt",
    "request_id": "mine",
    "adapter": "0123abcd",
}
NEED_A_TOKENIZER = {"stop": "x", "bad_words": ["x"], "structured_outputs": {"regex": "x"}}


def build(options, prompt=(1, 2, 3), **spec):
    builder = RequestBuilder(make_info(max_loras=1), None, "there is none")
    return asyncio.run(builder.build(RequestSpec(prompts=[TokenPrompt(list(prompt))], options=options, **spec)))


def test_every_option_reaches_the_field_of_its_name():
    assert OPTIONS.keys() | NEED_A_TOKENIZER.keys() == Options.__annotations__.keys()
    prepared = build(OPTIONS)
    (submit,) = prepared.submits
    built = {}
    for part in (submit, submit.sampling, prepared.text):
        built |= msgspec.structs.asdict(part)
    assert {name: built[name] for name in OPTIONS} == OPTIONS


def test_no_two_of_the_structs_that_options_go_to_share_a_name():
    names = [name for kind in (Submit, SamplingParams, TextOptions) for name in kind.__struct_fields__]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("name", NEED_A_TOKENIZER)
def test_an_option_in_text_is_refused_without_a_tokenizer(name):
    with pytest.raises(InvalidRequestError, match=f"{name} needs a tokenizer, and there is none"):
        build({name: NEED_A_TOKENIZER[name]})


@pytest.mark.parametrize(
    ("kind", "required"),
    [(CompletionBody, {"prompt": "x"}), (ChatBody, {"messages": [{"role": "user"}]}), (TokensSampling, {})],
)
def test_every_dialect_takes_every_sampling_option(kind, required):
    given = {name: (OPTIONS | NEED_A_TOKENIZER)[name] for name in SamplingOptions.__annotations__}
    options = msgspec.convert(required | given, kind).sampling_options()
    assert msgspec.json.encode(options) == msgspec.json.encode(given)


def test_a_default_limit_gives_way_to_the_context_and_a_given_one_is_refused():
    prompt = [1] * 190
    assert build({}, prompt, defaults=SamplingParams(max_tokens=16)).submits[0].sampling.max_tokens == 10
    with pytest.raises(InvalidRequestError, match="too long") as refusal:
        build({"max_tokens": 16}, prompt)
    assert refusal.value.param == "max_tokens"
