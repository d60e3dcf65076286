"""A real server holds each field to the bound that its OpenAPI document states, and serves what it advertises."""

import contextlib
import json
import re

import msgspec
import pytest

from ekiden_frontend.fleet.remote import wire
from tests.support.bodies import CHAT, COMPLETIONS, chat, completion, essence, streamed_essence
from tests.support.openapi import DOCUMENT, FIELDS, PARAMETERS, PUBLIC_FIELDS, outermost
from tests.support.processes import serve
from tools.experiments.request_fields import filler


@pytest.fixture(scope="module")
def small_pool(tiny_chat_folder):
    with serve(
        tiny_chat_folder, "--threads", 1, "--kv-tokens", 256, "--enable-debug", "--enable-weight-updates"
    ) as running:
        yield running


def refusal(server, route, body, method=None):
    status, reply = server.call(route.replace("{id}", "0"), body, method=method)
    assert status == 400, (route, reply)
    return reply["error"]["message"]


def test_the_server_publishes_the_bounds_that_are_tried_here(small_pool):
    served = small_pool.ok("/openapi.json")
    assert served["paths"] == {path: each for path, each in DOCUMENT["paths"].items() if "/internal/" not in path}
    assert served["components"]["schemas"]["ChatBody"] == DOCUMENT["components"]["schemas"]["ChatBody"]


def test_one_past_each_bound_is_refused_by_name(small_pool):
    tried = set()
    for field in PUBLIC_FIELDS:
        # Routes share their types, so a large field is tried in only one of the places that have it.
        kind = *field.name.split(".")[-2:], field.bound
        if field.bound is None or (field.bound >= 2**16 and kind in tried):
            continue
        tried.add(kind)
        body = field.body_with(filler(field.kind, field.bound + 1, b"0" if field.kind != "key" else b'""'))
        name = field.name.removeprefix("sampling_params.").replace("[]", "[0]").replace(".*", "[...]")
        unit = "entries" if field.kind in ("list", "map") else "characters"
        expected = f"{name} has more than {field.bound} {unit}"
        if name == "suffix" and not field.route.startswith("/microserving/"):
            expected = "suffix is not supported"
        assert refusal(small_pool, field.route, body) == expected


def test_one_past_each_total_is_refused_by_name(small_pool):
    for field in {(each.route, outermost(each)): each for each in PUBLIC_FIELDS if each.totals}.values():
        num_values, num_chars = field.totals
        too_many = refusal(small_pool, field.route, field.body_with(filler("list", num_values + 1, b"0")))
        assert too_many == f"{outermost(field)} has more than {num_values} values in all"
        if field.route in (CHAT, "/v1/responses"):
            too_long = refusal(small_pool, field.route, field.body_with(filler("string", num_chars + 1)))
            assert too_long == f"{outermost(field)} has more than {num_chars} characters in all"


def test_one_past_each_bound_of_a_forwarded_request_is_refused_by_name(small_pool):
    for field in FIELDS:
        # A picture's file is bounded by the body, and JSON cannot write one.
        if field.route == wire.OPEN_PATH and field.name != "image_files[].data":
            length = field.bound + 1
            if field.kind == "map":
                body = field.surround(dict.fromkeys(range(length), 0))
            else:
                body = field.surround(("a" if field.kind == "string" else [0]) * length)
            message = refusal(small_pool, field.route, msgspec.msgpack.encode(body))
            assert message.endswith(f"length <= {field.bound} - at `$.{field.name.replace('[]', '[0]')}`")


def test_one_past_the_bound_of_each_parameter_is_refused_by_name(small_pool):
    for method, path, parameter in PARAMETERS:
        name, bound = parameter["name"], parameter["schema"]["maxLength"]
        template = path if parameter["in"] == "path" else f"{path}?{name}={{{name}}}"
        target = template.replace(f"{{{name}}}", "a" * (bound + 1))
        assert refusal(small_pool, target, None, method) == f"{name} has more than {bound} characters"


def past_call(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


@pytest.mark.parametrize(
    ("route", "body", "pattern"),
    [
        (COMPLETIONS, {"prompt": ["a"] * 200, "logit_bias": dict.fromkeys(range(49_000), 1)}, "logit_bias.*1048576"),
        (COMPLETIONS, {"prompt": [[5] * 21_000] * 100}, "prompt.*2097152 tokens"),
        (COMPLETIONS, {"prompt": [[5] * 32_000] * 2, "n": 256, "echo": True}, "echo.*8388608"),
        (CHAT, past_call("[" + "0," * 524_288 + "0]"), "messages.*arguments.*524288"),
        (CHAT, {"messages": [{"role": "a" * 10**6}]}, r"messages\[0].role is invalid: .{,200}"),
    ],
    ids=["logit_bias", "prompts", "echo", "arguments", "role"],
)
def test_a_product_past_its_bound_is_refused_by_name(single, route, body, pattern):
    assert re.fullmatch(f"{pattern}.{{,40}}", refusal(single, route, body))


def test_tokens_that_decode_to_too_much_are_refused_by_name(single):
    longest = single.ok("/tokenize", {"prompt": "#" * 80})["tokens"]
    too_many = refusal(single, "/detokenize", {"tokens": longest * 210_000})
    assert too_many == "tokens decodes to more than 16777216 characters"
    too_many = refusal(single, COMPLETIONS, {"prompt": [longest * 10_000] * 21, "echo": True})
    assert too_many == "prompt decodes to more than 16777216 characters"


def test_a_whole_reply_that_could_never_fit_is_not_retryable(single):
    status, reply = single.call(CHAT, chat(1, n=256, max_tokens=3000, top_logprobs=20))
    assert (status, "256 MiB" in reply["error"]["message"]) == (413, True)


def test_a_long_whole_reply_comes_in_chunks_and_equals_its_stream(single):
    body = chat(3, n=8, max_tokens=100, top_logprobs=20)
    with contextlib.closing(single.send(CHAT, body)) as connection:
        response = connection.getresponse()
        assert response.getheader("transfer-encoding") == "chunked"
        assert response.getheader("x-request-id")
        whole = json.load(response)
    streamed, _ = streamed_essence(single, CHAT, body)
    assert [(each["message"]["content"], each["logprobs"]) for each in whole["choices"]] == [
        (each["delta"]["content"], each["logprobs"]) for each in streamed
    ]
    body = completion(100, echo=True, max_tokens=40)
    assert essence(single.ok(COMPLETIONS, body)) == streamed_essence(single, COMPLETIONS, body)


def test_a_streamed_response_ends_with_all_of_its_logprobs(single):
    body = {"input": "a", "max_output_tokens": 100, "top_logprobs": 20, "ignore_eos": True, "seed": 1}
    *_, last, _ = single.ok("/v1/responses", body | {"stream": True}).split("\n\n")
    (streamed,) = json.loads(last.removeprefix("event: response.completed\ndata: "))["response"]["output"]
    (whole,) = single.ok("/v1/responses", body)["output"]
    assert streamed["content"] == whole["content"]
    assert len(whole["content"][0]["logprobs"]) == 100


def test_the_length_that_is_advertised_can_be_served(small_pool):
    length = small_pool.ok("/v1/models")["data"][0]["max_model_len"]
    assert length == small_pool.ok("/tokenize", {"prompt": "a"})["max_model_len"] == 256
    body = {"prompt": [5] * 1000, "truncate_prompt_tokens": -1, "ignore_eos": True}
    for max_tokens, counts in [(6, (250, 6)), (1000, (255, 1))]:
        usage = small_pool.ok(COMPLETIONS, body | {"max_tokens": max_tokens})["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == counts


def test_reservations_are_charged_for_their_bodies_until_they_end(small_pool):
    def reserve(user):
        body = {"prompt": "a b", "end": -1, "user": user, "vllm_xargs": {"kept": "😀" + "a" * 8_000_000}}
        return small_pool.call("/microserving/prep_recv", body)

    users = [f"user-{index}" for index in range(16)]
    replies = {user: reserve(user) for user in users}
    assert {status for status, _ in replies.values()} == {200, 503}
    assert "512 MiB" in replies[users[-1]][1]["error"]["message"]
    small_pool.ok("/abort_requests", {"request_ids": users})
    small_pool.wait_until_idle()
    assert reserve(users[-1])[0] == 200
    small_pool.ok("/abort_requests", {"request_ids": users})
