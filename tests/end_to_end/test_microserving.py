"""Handoffs between separately started servers, driven as MLC's router and vLLM's proxy drive them."""

import contextlib
import json
import os
import secrets
import tempfile

import pytest

from ekiden import Client, InvalidRequestError, NotFoundError
from tests.support.bodies import CHAT, COMPLETIONS, chat, completion, essence, fresh_prompt
from tests.support.models import copy_tokenizer, save_random_model
from tests.support.processes import frozen, launch, serve, wait_until

PREP, SEND, START = (f"/microserving/{verb}" for verb in ("prep_recv", "remote_send", "start_generate"))
NULLS = ("model", "frequency_penalty", "presence_penalty", "logit_bias", "stop", "stream_options", "suffix", "top_p")
DEBUG_CONFIG = {
    "ignore_eos": True,
    "pinned_system_prompt": False,
    "special_request": None,
    "grammar_execution_mode": "jump_forward",
    "disagg_config": None,
}
FOR_PREFILL = {
    "max_tokens": 1,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}
    | dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


def mlc_body(length, **fields):
    """MLC's router writes out every field."""
    values = {
        "prompt": fresh_prompt(length),
        "best_of": 1,
        "echo": False,
        "logprobs": 1,
        "max_tokens": 8,
        "n": 1,
        "seed": 4,
    }
    rest = {"stream": True, "user": f"cmpl-{secrets.token_hex(16)}", "debug_config": DEBUG_CONFIG}
    return dict.fromkeys((*NULLS, "temperature", "response_format")) | values | rest | fields


def reserve(decode, body, end=-1):
    """Return the body for remote_send."""
    reply = decode.ok(PREP, body | {"end": end})
    return body | {
        "begin": reply["prefix_matched_length"],
        "end": end,
        "kv_addr_info": reply["kv_append_metadata"],
        "recv_rank": 1,
    }


def assert_right_answer(single, decode, body, begin=-1):
    reply = decode.ok(START, body | {"begin": begin, "stream": False})
    assert reply["id"] == body["user"]
    assert essence(reply) == essence(single.ok(COMPLETIONS, body | {"stream": False, "cache_salt": "reference"}))


def refusal(server, path, body):
    status, reply = server.call(path, body)
    return status, reply["error"]["param"]


def in_vllm_order(prefill, decode, path, body):
    params = prefill.ok(path, body | FOR_PREFILL)["kv_transfer_params"]
    assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    return decode.ok(path, body | {"kv_transfer_params": params})


@pytest.fixture(autouse=True)
def nothing_stays_held(single, second):
    yield
    single.wait_until_idle()
    second.wait_until_idle()


@pytest.mark.parametrize("end", [-1, -40, 1, 15, 16, 17, 512, 599])
def test_every_split_gives_one_engines_answer(single, second, end):
    body = mlc_body(600, n=2, presence_penalty=1)
    with second.counting("prefill_tokens", "handoff_fallbacks") as growth:
        assert single.ok(SEND, reserve(second, body, end)) == {}
        assert_right_answer(single, second, body, end)
    assert growth == {"prefill_tokens": [600 - end % 600], "handoff_fallbacks": [0]}


def test_a_stream_has_what_mlcs_router_needs_and_takes_only_presentation_from_start_generate(single, second):
    body = mlc_body(20, model="any name")
    single.ok(SEND, reserve(second, body))
    shown = {"begin": 19, "echo": True, "suffix": "<END>", "max_tokens": 2, "stream_options": {"include_usage": True}}
    *chunks, last = second.events(START, body | shown)
    choices = [chunk["choices"][0] for chunk in chunks]
    echoed = single.ok(COMPLETIONS, body | {"model": None, "stream": False, "echo": True})["choices"][0]
    assert "".join(choice["text"] for choice in choices) == echoed["text"] + "<END>"
    assert all(None not in column for choice in choices for column in choice["logprobs"].values())
    assert (last["id"], last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (body["user"], 20, 8)


def test_the_overlap_with_the_decode_engines_cache_is_skipped(single, second):
    body = mlc_body(100)
    second.ok(COMPLETIONS, {"prompt": body["prompt"][:70], "max_tokens": 1})
    with second.counting("handoff_tokens") as growth:
        send = reserve(second, body)
        assert send["begin"] == 64
        single.ok(SEND, send | {"begin": 0})
        assert_right_answer(single, second, body)
    assert growth["handoff_tokens"] == [35]
    assert reserve(second, body, 50)["begin"] == 50
    assert_right_answer(single, second, body, 50)


def test_bad_windows_are_refused_and_harm_nothing(single, second):
    body = mlc_body(40)
    for end in (40, 41, -41, None, "x"):
        assert refusal(second, PREP, body | {"end": end}) == (400, "end")
    assert refusal(second, PREP, body | {"end": -1, "user": None}) == (400, "user")
    assert refusal(second, PREP, body | {"end": -1, "prompt": [[1, 2], [3, 4]]}) == (400, "prompt")
    send = reserve(second, body, 30)
    for window in ({"begin": -1}, {"begin": 31}, {"begin": 5}, {"end": 29}, {"end": 31}, {"end": 40}):
        assert refusal(single, SEND, send | window) == (400, *window)
    for begin in (40, -41):
        assert refusal(second, START, body | {"begin": begin}) == (400, "begin")
    assert refusal(second, START, body | {"begin": 30, "prompt": fresh_prompt(40)}) == (400, "prompt")
    with second.counting("prefill_tokens") as growth:
        assert single.ok(SEND, send | {"begin": 30}) == single.ok(SEND, send) == {}
        assert_right_answer(single, second, body, 35)
    assert growth["prefill_tokens"] == [10]


@pytest.mark.parametrize(("length", "end"), [(1, -1), (9, 0)])
def test_an_empty_window(single, second, length, end):
    assert reserve(second, body := mlc_body(length), end)["begin"] == 0
    assert_right_answer(single, second, body, 0)


def test_kv_that_never_came_is_recomputed(single, second):
    with second.counting("handoff_fallbacks") as growth:
        reserve(second, body := mlc_body(50))
        assert_right_answer(single, second, body)
    assert growth["handoff_fallbacks"] == [1]


def test_an_unknown_id_is_a_404_unless_it_starts_from_nothing(single, second):
    assert refusal(second, START, (body := mlc_body(10)) | {"begin": 9}) == (404, "user")
    assert_right_answer(single, second, body, 0)


def test_stale_and_forged_tickets_are_refused(single, second):
    body = mlc_body(50)
    stale, send = reserve(second, body), reserve(second, body)
    ticket = send["kv_addr_info"]
    for bad in (
        stale,
        send | {"kv_addr_info": "W10="},
        send | {"kv_addr_info": "A" + ticket[1:]},
        send | {"prompt": fresh_prompt(50)},
    ):
        assert refusal(single, SEND, bad) == (400, "kv_addr_info")
    single.ok(SEND, send)
    assert_right_answer(single, second, body)
    assert refusal(single, SEND, send) == (400, "kv_addr_info")


@pytest.mark.parametrize("stage", ["reserved", "sent"])
def test_a_reservation_is_aborted_by_its_id(single, second, stage):
    send = reserve(second, body := mlc_body(50))
    if stage == "sent":
        single.ok(SEND, send)
    assert second.total("held_blocks") == 4
    assert second.ok("/abort_requests", {"request_ids": body["user"]}) == ""
    assert refusal(second, START, body | {"begin": -1}) == (404, "user")


@pytest.mark.parametrize("how", ["hang up", "abort sender", "abort receiver"])
def test_ending_a_transfer_midway_frees_both_engines(single, second, how):
    send, steps = reserve(second, body := mlc_body(32000)), single.total("steps")
    with contextlib.closing(single.send(SEND, send)) as connection:
        wait_until(lambda: single.total("steps") > steps)
        if how != "hang up":
            (single if how == "abort sender" else second).ok("/abort_requests", {"request_ids": [body["user"]]})
            assert connection.getresponse().status == (409 if how == "abort sender" else 400)
    wait_until(lambda: single.total("held_blocks") == second.total("held_blocks") == 0, 8)
    second.ok("/abort_requests", {"request_ids": [body["user"]]})


def test_abort_requests_checks_its_body(second):
    assert second.ok("/inference/v1/abort_requests", {"request_ids": ["unknown"]}) == ""
    assert [second.call("/abort_requests", body)[0] for body in (b"{", {}, {"request_ids": []})] == [400, 400, 200]


def test_an_unclaimed_reservation_expires_and_another_model_refuses_to_pair(single, smollm_folder, tmp_path):
    other = save_random_model(tmp_path, seed=1, vocab_size=49152, max_position_embeddings=32768)
    with serve(copy_tokenizer(smollm_folder, other), "--kv-lease-timeout", 0.5) as decode:
        status, reply = single.call(SEND, reserve(decode, body := mlc_body(50)))
        assert (status, "differ in weights" in reply["error"]["message"]) == (400, True)
        params = decode.ok(COMPLETIONS, (pulled := completion(50)) | FOR_PREFILL)["kv_transfer_params"]
        assert (
            "differ in weights"
            in single.call(COMPLETIONS, pulled | {"kv_transfer_params": params})[1]["error"]["message"]
        )
        decode.wait_until_idle()
        assert refusal(decode, START, body | {"begin": -1}) == (404, "user")


@pytest.mark.parametrize(
    ("path", "body", "computed"),
    [
        (COMPLETIONS, completion(600, n=2), 1),
        (COMPLETIONS, completion(1), 1),
        (COMPLETIONS, completion(1, prompt=[fresh_prompt(17), fresh_prompt(48)]), 2),
        (COMPLETIONS, completion(30, echo=True), 30),
        (CHAT, chat(50), 1),
    ],
)
def test_vllms_order(single, second, path, body, computed):
    with second.counting("prefill_tokens", "handoff_fallbacks") as growth:
        assert essence(in_vllm_order(single, second, path, body)) == essence(
            single.ok(path, body | {"cache_salt": "cold"})
        )
    assert growth == {"prefill_tokens": [computed], "handoff_fallbacks": [0]}


@pytest.mark.parametrize("why", ["cached", "refused", "misshapen", "aborted"])
def test_exported_kv_is_released_when_it_will_not_be_pulled(single, second, why):
    body = completion(49, request_id=why)
    expected = essence(second.ok(COMPLETIONS, body | {"cache_salt": None if why == "cached" else "apart"}))
    body["kv_transfer_params"] = single.ok(COMPLETIONS, body | FOR_PREFILL)["kv_transfer_params"]
    assert single.total("held_blocks") == 3
    if why == "aborted":
        single.ok("/abort_requests", {"request_ids": [f"cmpl-{why}"]})
    else:
        changes = {"cached": {}, "refused": {"top_p": 7}, "misshapen": {"n": "two"}}[why]
        assert second.call(COMPLETIONS, body | changes)[0] == (400 if changes else 200)
    single.wait_until_idle()
    assert essence(second.ok(COMPLETIONS, body)) == expected  # A stale ticket means a local prefill.


def test_a_request_that_is_aborted_before_its_pull_releases_the_export(single, second):
    body = completion(100)
    params = single.ok(COMPLETIONS, body | FOR_PREFILL)["kv_transfer_params"]
    with frozen(second.engines("pid")[0]):
        connection = second.send(
            COMPLETIONS, body | {"kv_transfer_params": params, "stream": True, "request_id": "gone"}
        )
        with contextlib.closing(connection):
            response = connection.getresponse()
            second.ok("/abort_requests", {"request_ids": ["gone"]})
            assert json.loads(response.readline()[6:])["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize("tickets", [None, ["forged"], [5]])
def test_transfer_params_that_no_trusted_engine_signed_are_refused_before_the_stream(second, tickets):
    params = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 9, "ekiden_tickets": tickets}
    assert refusal(second, COMPLETIONS, completion(9, stream=True, kv_transfer_params=params)) == (
        400,
        "kv_transfer_params",
    )


def test_hosts_pair_over_tcp_only_with_the_cluster_key(single, tiny_chat_folder, cluster_key):
    flags = ("--cluster-key", cluster_key, "--kv-host", "127.0.0.1", "--kv-link", "tcp", "--threads", 1)
    with contextlib.ExitStack() as stack:
        # Each has a runtime folder, and so a host key, of its own.
        envs = [os.environ | {"XDG_RUNTIME_DIR": stack.enter_context(tempfile.TemporaryDirectory())} for _ in range(2)]
        prefill, decode = (stack.enter_context(serve(tiny_chat_folder, *flags, env=env)) for env in envs)
        send = reserve(decode, body := mlc_body(700))
        assert "--cluster-key" in single.call(SEND, send)[1]["error"]["message"]
        prefill.ok(SEND, send)
        assert_right_answer(single, decode, body)
        assert essence(in_vllm_order(prefill, decode, COMPLETIONS, body := completion(700))) == essence(
            single.ok(COMPLETIONS, body)
        )
        assert (decode.total("prefill_tokens"), list(decode.engines("handoff_bytes")[0])) == (2, ["tcp"])

        params = prefill.ok(COMPLETIONS, (body := completion(100)) | FOR_PREFILL)["kv_transfer_params"]
        prefill.children[0].kill()
        assert essence(decode.ok(COMPLETIONS, body | {"kv_transfer_params": params})) == essence(
            single.ok(COMPLETIONS, body)
        )
        assert decode.total("handoff_fallbacks") == 1


def test_the_client_library_has_the_three_verbs(tiny_chat_folder):
    text, options = "A relay race. " * 40, {"max_tokens": 9, "seed": 1, "logprobs": 1}
    with (
        launch("engine", tiny_chat_folder) as first,
        launch("engine", tiny_chat_folder) as second,
        Client(first.address) as prefill,
        Client(second.address) as decode,
    ):
        reservation = decode.prep_recv(text, end=-1, **options)
        prefill.remote_send(text, reservation.prefix_matched_length, -1, reservation.ticket)
        logprobs = [each for output in decode.start_generate(reservation.request_id) for each in output.logprobs]
        assert logprobs == prefill.generate_batch([text], **options)[0].logprobs
        assert decode.metrics().prefill_tokens == 1

        reservation = decode.prep_recv(prompt := fresh_prompt(40), request_id="dropped")
        with pytest.raises(InvalidRequestError, match="begin must be an int"):
            next(decode.start_generate("dropped", 10.0))
        decode.abort("dropped")
        assert decode.metrics().held_blocks == 0
        with pytest.raises(InvalidRequestError, match="stale"):
            prefill.remote_send(prompt, 0, -1, reservation.ticket)
        with pytest.raises(NotFoundError):
            next(decode.start_generate("dropped"))
