"""Resumable streams: cut after any event, they go on at another frontend, or are refused, and are never spliced."""

import contextlib
import json
import os
import random
import re
import signal

import anthropic
import openai
import pytest

from ekiden_frontend.api.common.resuming.event_id import EventId
from tests.support.bodies import CHAT, COMPLETIONS, completion, fresh_prompt, joined_choices, streamed_essence
from tests.support.chat_model import QUESTION, tool
from tests.support.live import update
from tests.support.processes import frozen, launch, serve
from tests.support.templates import TEMPLATES

RESPONSES, MESSAGES, TOKENS = "/v1/responses", "/v1/messages", "/inference/v1/generate"
RESUMABLE = {"Ekiden-Resumable": "1"}
KEEP_ALIVE = ": keep-alive\n"
TEMPLATE = "{{ strftime_now('%c') }}{{ '<think></think>' if false }}" + TEMPLATES["hermes"]
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "Ōtsu"}}\n</tool_call>'
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
# A random model is made to think, speak and call twice.
FORCED = {"structured_outputs": {"regex": re.escape(f"<think>Hm.</think>On it.\n{CALL}\n{CALL}")}}
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
PROMPT = fresh_prompt(40)  # Once it is cached, a server's own count of cached tokens changes.
CASES = {
    "chat": (CHAT, {"messages": [QUESTION], "n": 3, "max_tokens": 9, "stop": "e", "logprobs": True} | USAGE),
    "chat with calls": (CHAT, {"messages": [QUESTION], "tools": [tool("f", SCHEMA)], "n": 2} | FORCED | USAGE),
    "completions": (COMPLETIONS, {"prompt": [PROMPT, [5]], "n": 2, "max_tokens": 5, "logprobs": 2} | USAGE),
    "echo": (COMPLETIONS, {"prompt": ["a b", "c"], "n": 2, "echo": True, "logprobs": 1, "stop": "e", "seed": 1}),
    "no tokens": (COMPLETIONS, {"prompt": "a", "n": 2, "max_tokens": 0}),
    "tokens": (TOKENS, {"token_ids": PROMPT, "sampling_params": {"n": 2, "max_tokens": 4, "logprobs": 1}} | USAGE),
    "responses": (RESPONSES, {"input": "a", "tools": [{"type": "function", "name": "f"}]} | FORCED),
    "long events": (RESPONSES, {"input": "a", "max_output_tokens": 150, "top_logprobs": 20, "logprobs": True}),
    "messages": (
        MESSAGES,
        {"messages": [QUESTION], "max_tokens": 300, "tools": [{"name": "f", "input_schema": SCHEMA}]} | FORCED,
    ),
}
MAX_CUTS = 10
SHORT = {"prompt": "a", "max_tokens": 6, "ignore_eos": True}
ENDLESS = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True, "request_id": "endless"}
FLAGS = "--chat-template", TEMPLATE, "--reasoning-parser", "qwen3", "--served-model-name", "m"
FLAGS += "--sse-keep-alive-interval", 0.02


@pytest.fixture(scope="module")
def first(tiny_chat_folder):
    """It runs only three sequences at once, so a request's choices do not keep pace with each other."""
    flags = "--threads", 1, "--max-num-seqs", 3, "--enable-debug", "--allowed-origins", "https://a.example"
    with serve(tiny_chat_folder, *FLAGS, *flags) as running:
        yield running


def router_before(server, folder):
    """Another frontend, in another time zone."""
    flags = "--router-port", 0, "--router-mode", "round-robin", "--endpoint-ports", server.address.rpartition(":")[2]
    return launch("router", folder, *flags, *FLAGS, env=os.environ | {"TZ": "JST-9"})


@pytest.fixture(scope="module")
def other(first, tiny_chat_folder):
    with router_before(first, tiny_chat_folder) as running:
        yield running


def split(text):
    *events, rest = text.replace(KEEP_ALIVE, "").split("\n\n")
    assert not rest
    return events


def id_of(event):
    return re.search(r"\nid: (\S+)$", event)[1]


def data_of(event):
    return json.loads(re.search(r"^data: (.*)$", event, re.MULTILINE)[1])


def events_of(server, path, body, after=None):
    return split(server.ok(path, body | {"stream": True}, {"Last-Event-ID": after} if after else RESUMABLE))


def refusal(server, body, id, path=COMPLETIONS):
    status, reply = server.call(path, {"stream": True} | body, {"Last-Event-ID": id})
    assert status != 200
    return f"{status} {reply['error']['message']}"


@contextlib.contextmanager
def opened(server, body, headers=RESUMABLE, path=COMPLETIONS):
    with contextlib.closing(server.send(path, body | {"stream": True}, headers)) as connection:
        yield connection.getresponse()


def next_event(response):
    return split("".join(iter(lambda: response.readline().decode() or pytest.fail("it ended"), "\n")) + "\n")[0]


@pytest.mark.parametrize("max_cuts", [MAX_CUTS, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_a_stream_that_is_cut_after_any_event_goes_on_byte_for_byte_elsewhere(first, other, case, max_cuts):
    path, body = CASES[case]
    uncut = events_of(first, path, body)
    ids = list(map(id_of, uncut))
    assert len(set(ids)) == len(ids) > 2
    if "tools" in body:
        assert len(set(re.findall(r"call_[0-9a-f]{24}", "".join(uncut)))) == 2 * body.get("n", 1)
        assert re.search("reasoning|thinking", "".join(uncut))
    if case == "long events":  # These are written in blocks.
        assert len(uncut[-1]) > 150_000
    cuts = range(len(uncut))
    if len(cuts) > max_cuts:
        cuts = [0, 1, *cuts[-3:], *random.Random(0).sample(cuts, max_cuts - 5)]
    for cut in cuts:
        resumed, rest = events_of(other, path, body, ids[cut]), uncut[cut + 1 :]
        if EventId.parse(ids[cut]).num_cached_tokens < 0:  # Before the first token, that is still to be counted.
            resumed, rest = ([re.sub(r'\nid: .*|"cached_tokens":\d+', "", e) for e in each] for each in (resumed, rest))
        assert resumed == rest, cut


def test_ids_change_nothing_of_the_answer_and_come_only_when_asked_for(first):
    body = completion(1, prompt=[fresh_prompt(20), fresh_prompt(3)], n=2, stop="e")
    *chunks, _ = map(data_of, events_of(first, COMPLETIONS, body | USAGE)[:-1])
    assert joined_choices(chunks) == streamed_essence(first, COMPLETIONS, body)[0]
    assert "\nid: " not in first.ok(COMPLETIONS, body | {"stream": True}, {"Ekiden-Resumable": "0"})
    assert first.ok(COMPLETIONS, body, RESUMABLE)["choices"] == first.ok(COMPLETIONS, body)["choices"]
    assert first.call(COMPLETIONS, body, {"Ekiden-Resumable": "yes"})[0] == 400


def test_without_a_seed_each_prompt_and_each_request_has_its_own(first):
    body = SHORT | {"prompt": ["a", "a"]}
    replies = [joined_choices(map(data_of, events_of(first, COMPLETIONS, body)[:-1])) for _ in range(2)]
    assert len({choice["text"] for reply in replies for choice in reply}) == 4


def test_an_id_is_as_short_for_many_choices_as_for_one(first):
    events = [
        *events_of(first, COMPLETIONS, SHORT),
        *events_of(first, COMPLETIONS, SHORT | {"prompt": ["a"] * 9, "n": 3}),
    ]
    assert {len(id_of(event)) for event in events} == {115}


def test_an_id_of_something_else_is_refused(first, single):
    _, event, *rest = events_of(first, COMPLETIONS, SHORT)
    id = id_of(event)
    assert events_of(first, COMPLETIONS, dict(reversed(SHORT.items())), id) == rest
    for change in ({"prompt": "b"}, {"max_tokens": 7}, {"stream": False}, USAGE):
        assert re.match("409 .* another request", refusal(first, SHORT | change, id))
    assert re.match("409 .* another request", refusal(first, SHORT, id, MESSAGES))
    assert re.match("409 .* model name", refusal(single, SHORT, id))
    assert re.match("400 .* damaged", refusal(first, SHORT, id[:-1]))
    assert re.match("400 .* not the id", refusal(first, SHORT, "7"))
    assert re.match("400 .* no resumable", refusal(first, SHORT, id, "/microserving/start_generate"))
    later = EventId.parse(id_of(events_of(first, *CASES["chat"])[0]))._replace(utc_offset_minutes=1)
    assert re.match("409 .* chat template", refusal(first, CASES["chat"][1], later.encode(), CHAT))


def test_the_order_of_a_schemas_keys_counts_since_it_shapes_the_answer(first):
    def asking_for(*names):
        schema = {"type": "object", "properties": {name: {"const": 1} for name in names}, "required": ["a", "b"]}
        return {"prompt": "a", "max_tokens": 2, "structured_outputs": {"json": schema}}

    event, *rest = events_of(first, COMPLETIONS, asking_for("a", "b"))
    assert events_of(first, COMPLETIONS, asking_for("a", "b"), id_of(event)) == rest
    assert re.match("409 .* schema's keys", refusal(first, asking_for("b", "a"), id_of(event)))


@pytest.mark.parametrize("change", [{"position": 1}, {"position": 99}, {"events_digest": bytes(8)}])
def test_a_replay_that_differs_gives_an_error_and_nothing_else(first, change):
    id = EventId.parse(id_of(events_of(first, COMPLETIONS, SHORT)[2]))
    error, done = events_of(first, COMPLETIONS, SHORT, id._replace(**change).encode())
    assert (data_of(error)["error"]["code"], done.splitlines()[0]) == (409, "data: [DONE]")
    assert "failed to resume" in refusal(first, SHORT, id_of(done))


def test_an_aborted_stream_can_be_resumed_only_from_before_its_abort(first):
    with opened(first, ENDLESS) as response:
        start, second = next_event(response), next_event(response)
        first.ok("/abort_requests", {"request_ids": ["endless"]})
        *_, last, _ = split(response.read().decode())
    assert data_of(last)["choices"][0]["finish_reason"] == "abort"
    assert re.match("409 .* aborted", refusal(first, ENDLESS, id_of(last)))
    with opened(first, ENDLESS, {"Last-Event-ID": id_of(start)}) as response:
        assert next_event(response) == second
    first.wait_until_idle()


def test_a_stream_that_a_shutdown_ends_goes_on_from_the_id_of_its_error(first, tiny_chat_folder):
    with router_before(first, tiny_chat_folder) as leaving, opened(leaving, ENDLESS) as response:
        start = next_event(response)
        leaving.process.send_signal(signal.SIGINT)
        *events, error, done = [start, *split(response.read().decode())]
    assert (data_of(error)["error"]["code"], id_of(error), id_of(done)) == (503, id_of(events[-1]), id_of(events[-1]))
    with (
        opened(first, ENDLESS, {"Last-Event-ID": id_of(start)}) as whole,
        opened(first, ENDLESS, {"Last-Event-ID": id_of(error)}) as rest,
    ):
        assert [next_event(whole) for _ in events] == [*events[1:], next_event(rest)]
    first.wait_until_idle()


def test_keep_alives_flow_during_a_replay_and_leaving_it_stops_the_request(first):
    with opened(first, ENDLESS) as response:
        far = EventId.parse(id_of(next_event(response)))._replace(position=29000)
    with opened(first, ENDLESS, {"Last-Event-ID": far.encode()}) as response:
        assert [response.readline().decode() for _ in range(5)] == [KEEP_ALIVE] * 5
        assert first.total("running")
    first.wait_until_idle()


def test_the_official_clients_read_ids_and_keep_alives(first):
    options = {"api_key": "unused", "default_headers": RESUMABLE}
    with (
        openai.OpenAI(base_url=f"{first.address}/v1", **options) as client,
        anthropic.Anthropic(base_url=first.address, **options) as claude,
        contextlib.ExitStack() as stack,
    ):
        with frozen(first.engines("pid")[0]):
            response = stack.enter_context(client.responses.stream(model="m", input="a", max_output_tokens=5))
            message = stack.enter_context(claude.messages.stream(model="m", messages=[QUESTION], max_tokens=5))
            with opened(first, SHORT) as later:  # Once this has had keep-alives, so have those.
                assert [later.readline().decode() for _ in range(3)] == [KEEP_ALIVE] * 3
        serials = [event.sequence_number for event in response]
        assert serials == list(range(len(serials)))
        assert response.get_final_response().usage.output_tokens == message.get_final_message().usage.output_tokens == 5


def test_a_page_of_an_allowed_origin_may_send_the_headers(first):
    asked = {"origin": "https://a.example", "access-control-request-method": "POST"}
    asked["access-control-request-headers"] = names = "ekiden-resumable,last-event-id"
    with contextlib.closing(first.send(CHAT, None, asked, "OPTIONS")) as connection:
        assert connection.getresponse().getheader("access-control-allow-headers") == names


def test_an_id_holds_for_one_adapter_and_one_version_of_the_weights(live, new_folder, adapter_folders):
    def load(name):
        body = {"lora_name": "mine", "lora_path": str(adapter_folders[name]), "load_inplace": True}
        live.ok("/v1/load_lora_adapter", body)

    body = SHORT | {"model": "mine"}
    load("red")
    start, *rest = events_of(live, COMPLETIONS, body)
    assert events_of(live, COMPLETIONS, body, id_of(start)) == rest
    load("blue")
    assert re.match("409 .* adapter", refusal(live, body, id_of(start)))
    live.ok("/v1/unload_lora_adapter", {"lora_name": "mine"})

    with opened(live, ENDLESS) as response:
        before = next_event(response)
        live.ok("/pause?mode=keep", {})
        update(live, new_folder, weight_version="new")
        live.ok("/resume", {})
        while data_of(after := next_event(response))["weight_version"] != "new":
            pass
    assert re.match("409 .* weight version", refusal(live, ENDLESS, id_of(before)))
    assert re.match("409 .* changed weights", refusal(live, ENDLESS, id_of(after)))
