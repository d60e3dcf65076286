import contextlib
import functools
import signal

import psutil
import pytest

from tests.support.models import SMOLLM
from tests.support.processes import wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {COMPLETIONS: {"prompt": "Hi"}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}
BAD_ANYWHERE = {
    "temperature": [-1, float("nan"), "hot"],
    "top_p": [1.5, float("inf")],
    "top_k": [-2, 1.5],
    "min_p": [2],
    "n": [0, 10**6],
    "max_tokens": [-5, True],
    "min_tokens": [-1],
    "seed": ["x", 10**30],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [{"49152": 1}, {"x": 1}, {"5": 101}],
    "stop": ["", ["a"] * 65, [1], "\ud800"],
    "stop_token_ids": [[-1]],
    "allowed_token_ids": [[], [49152]],
    "prompt_logprobs": [1],
    "priority": [2**40],
    "cache_salt": ["", "a/b"],
    "request_id": ["a\r\nb"],
    "best_of": [2],
    "guided_json": [functools.reduce(lambda inner, _: {"items": inner}, range(101), {})],
    "use_beam_search": [True],
}
BAD_BY_ROUTE = {
    COMPLETIONS: {
        "prompt": [None, "", [], [[]], [49152], [-1], [1.5], [1, "a"], "\ud800"],
        "logprobs": [21],
        "suffix": ["x"],
    },
    CHAT: {"messages": [None, [], [{"role": "robot", "content": "x"}], [{"role": "user"}]], "top_logprobs": [2]},
}


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_an_invalid_field_is_named_in_a_400_before_any_stream(server, path):
    for name, values in (BAD_ANYWHERE | BAD_BY_ROUTE[path]).items():
        for value in values:
            status, reply = server.call(path, VALID[path] | {"stream": True, name: value})
            error = reply["error"]
            assert (status, error["code"], error["type"], error["param"]) == (400, 400, "BadRequestError", name), value
            assert name in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100000])
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert server.call(COMPLETIONS, body)[0] == 400


def test_a_prompt_that_is_too_long_is_told_its_length_and_the_limit(server):
    status, reply = server.call(COMPLETIONS, {"prompt": [5] * 5000})
    assert status == 400
    assert all(part in reply["error"]["message"] for part in ("5000", "4096", "prompt is too long"))


def test_nulls_and_unknown_fields_are_ignored_and_the_request_id_is_echoed(server):
    body = {"prompt": "1, 2, 3,", "model": None, "max_tokens": None, "stop": None, "temperature": 0, "novelty": 1}
    with contextlib.closing(server.send(COMPLETIONS, body, {"x-request-id": "abc"})) as connection:
        assert connection.getresponse().getheader("x-request-id") == "abc"
    chunks = server.events(COMPLETIONS, body | {"request_id": "xyz"})
    assert {(chunk["id"], chunk["model"]) for chunk in chunks} == {("cmpl-xyz", SMOLLM)}
    assert server.ok(COMPLETIONS, body)["usage"]["completion_tokens"] == 16


def test_health_and_unknown_routes(server):
    assert server.call("/health") == (200, "")
    assert server.call("/nowhere")[1]["error"]["code"] == 404
    assert server.call(COMPLETIONS)[1]["error"]["code"] == 405
    error = server.call("/v1/v1/messages", {})[1]["error"]
    assert (error["type"], "did you mean /v1/messages?" in error["message"]) == ("not_found_error", True)
    assert server.call("/admin/engines", method="PUT")[1]["error"]["message"].endswith("GET or HEAD or POST, not PUT")


def test_metrics_count_requests_tokens_and_cache_hits(server):
    expected = {
        "vllm:prompt_tokens_total": 80,
        "vllm:generation_tokens_total": 6,
        "vllm:request_success_total": 2,
        "vllm:prefix_cache_queries_total": 80,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:num_preemptions_total": 0,
        "vllm:time_to_first_token_seconds_count": 2,
    }
    before = {name: server.metric(name, model_name=SMOLLM, engine="0") for name in expected}
    for _ in range(2):
        server.ok(COMPLETIONS, {"prompt": list(range(700, 740)), "max_tokens": 3, "ignore_eos": True})
    assert {name: server.metric(name, engine="0") - before[name] for name in expected} == expected
    assert server.metric("vllm:kv_cache_usage_perc") == 0


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [["a", "b"], [[9] * 4000, [8] * 4000]], ids=["decoding", "prefilling"])
def test_a_client_that_leaves_stops_its_work_within_two_steps(server, stream, prompt):
    body = {"prompt": prompt, "n": 2, "max_tokens": 4000 - len(prompt[0]) + 90, "ignore_eos": True, "stream": stream}
    aborts = server.metric("vllm:request_success_total", finished_reason="abort")
    connection = server.send(COMPLETIONS, body | {"cache_salt": str(stream)})
    wait_until(lambda: server.metric("vllm:num_requests_running"))
    # With the engine frozen, the steps that it takes after the client has left can be counted without a race.
    engine = psutil.Process(server.engines("pid")[0])
    engine.send_signal(signal.SIGSTOP)
    try:
        scrape = server.send("/metrics")
        num_abandoned = server.log.count("abandoned")
        connection.close()
        wait_until(lambda: server.log.count("abandoned") > num_abandoned)
    finally:
        engine.send_signal(signal.SIGCONT)
    with contextlib.closing(scrape):
        line, _ = (line for line in scrape.getresponse() if line.startswith(b"ekiden:steps_total"))
    server.wait_until_idle()
    assert (
        server.metric("ekiden:steps_total", engine="0") - float(line.split()[-1]) <= 1
    )  # After the one that was frozen.
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborts + 4


def test_prompt_logprobs_are_capped_before_they_are_multiplied(server):
    status, reply = server.call(COMPLETIONS, {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 64})
    assert (status, reply["error"]["param"]) == (400, "logprobs")


def test_a_whole_number_may_be_a_float_and_an_excessive_one_is_blamed(server):
    assert (
        server.ok(COMPLETIONS, {"prompt": "a", "max_tokens": 3.0, "min_tokens": 3})["usage"]["completion_tokens"] == 3
    )
    assert server.call(COMPLETIONS, {"prompt": "a", "max_tokens": 9000})[1]["error"]["param"] == "max_tokens"
