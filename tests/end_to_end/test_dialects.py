"""What coding agents and other servers' clients send, on a random model whose replies a grammar dictates."""

import json

import anthropic
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from ekiden_frontend.api.common.unsupported import UNSUPPORTED
from tests.support.bodies import CHAT, COMPLETIONS
from tests.support.models import copy_tokenizer, edit_json, save_random_model
from tests.support.processes import serve

RESPONSES, MESSAGES, TOKENS = "/v1/responses", "/v1/messages", "/inference/v1/generate"
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
RESPONSE_EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])
HELLO = {"role": "user", "content": "Hello"}
CITY = {
    "type": "object",
    "properties": {"city": {"const": "Ōtsu"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
CODEX_TOOLS = [
    WEATHER,
    {"type": "namespace", "name": "box", "description": "A box", "tools": [WEATHER]},
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a\nb"}},
    {"type": "web_search"},
    {"type": "shell"},
    {"type": "local_shell"},
    {"type": "apply_patch"},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
]
BODIES = {
    CHAT: {"messages": [HELLO]},
    COMPLETIONS: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello"},
    MESSAGES: {"messages": [HELLO], "max_tokens": 99},
}


@pytest.fixture(scope="module")
def agent(tmp_path_factory, smollm_folder):
    folder = save_random_model(tmp_path_factory.mktemp("agent"), vocab_size=49152, max_position_embeddings=4096)
    edit_json(copy_tokenizer(smollm_folder, folder) / "tokenizer_config.json", chat_template=TEMPLATE)
    with serve(folder, "--threads", 1, "--served-model-name", "m") as running:
        yield running


def saying(*calls, text="<think>Hm</think>Sure."):
    written = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in calls)
    text += "".join(f"<tool_call>\n{each}\n</tool_call>" for each in written)
    return {"guided_choice": [text], "temperature": 0}


def named_events(server, path, body):
    lines = server.ok(path, body | {"stream": True}).splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def respond(server, **body):
    """A streamed response, once its events have passed the package's own models, and agree with it."""
    events = named_events(server, RESPONSES, body)
    RESPONSE_EVENTS.validate_python(events)
    response = events[-1]["response"]
    assert [each["item"] for each in events if each["type"] == "response.output_item.done"] == response["output"]
    for item in response["output"]:
        if item["type"] in ("function_call", "custom_tool_call") and item["name"] in ("weather", "patch"):
            deltas = [each["delta"] for each in events if "delta" in each and each["item_id"] == item["id"]]
            assert "".join(deltas) == item.get("arguments", item.get("input"))
    return response


def test_codexs_kinds_of_call_come_back_as_their_items_and_the_next_turn_is_cached(agent):
    calls = [
        ("box__weather", {"city": "Ōtsu"}),
        ("patch", {"input": 'a\n"b"'}),
        ("shell", {"commands": ["ls"]}),
        ("local_shell", {"command": ["ls"]}),
        ("apply_patch", {"type": "delete_file", "path": "a"}),
        ("tool_search", {"query": "time"}),
    ]
    body = {"instructions": "Be brief.", "tools": CODEX_TOOLS, "include": ["reasoning.encrypted_content"]}
    first = respond(agent, input=[HELLO], **body, **saying(*calls))
    _, _, boxed, patch, shell, local, delete, search = Response.model_validate(first).output
    assert (boxed.namespace, boxed.name, patch.input) == ("box", "weather", 'a\n"b"')
    assert (shell.action.commands, local.action.command, delete.operation.path) == (["ls"], ["ls"], "a")
    assert search.arguments == {"query": "time"}

    results = [{"type": f"{each.type}_output", "call_id": each.call_id, "output": "Done"} for each in (boxed, patch)]
    found = {"type": "function", "name": "time", "parameters": {"type": "object", "additionalProperties": False}}
    results.append({"type": "tool_search_output", "call_id": search.call_id, "tools": [found]})
    history = [HELLO, *first["output"], *results]
    second = respond(agent, input=history, **body, **saying(("time", {})))
    assert second["output"][-1]["name"] == "time"
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 16

    # Vercel's SDK sends back only the opaque form of a thought.
    history[1] = history[1] | {"content": None}
    third = respond(agent, input=history, max_output_tokens=1, **body)
    assert third["usage"]["input_tokens"] == second["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "custom", "name": "patch"}, {"type": "custom_tool_call", "input": "a\nb"}),
        ({"type": "function", "name": "weather", "namespace": "box"}, {"name": "weather", "namespace": "box"}),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]},
            {"name": "patch"},
        ),
    ],
)
def test_a_choice_is_enforced(single, choice, expected):
    response = respond(single, input="Hi", tools=CODEX_TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=1)
    assert response["output"][-1].items() >= expected.items()


def test_an_item_reference_says_what_to_set(agent):
    status, reply = agent.call(RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]})
    assert (status, "store: false" in reply["error"]["message"]) == (400, True)


def test_chat_has_custom_tools_too(agent):
    body = {"messages": [HELLO], "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    body |= saying(("patch", {"input": "a\nb"}))
    message = ChatCompletion.model_validate(agent.ok(CHAT, body)).choices[0].message
    assert message.tool_calls[0].custom.input == "a\nb"
    calls = [call for each in agent.events(CHAT, body) for call in each["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(call["custom"]["input"] for call in calls) == "a\nb"


def test_claude_codes_turns_are_served_and_cached(agent):
    def ask(turn, messages):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn};"}
        tools = [{"name": "ToolSearch", "input_schema": {}}, {"type": "web_search_20250305", "name": "web_search"}]
        if turn > 1:
            tools.append({"name": "weather", "input_schema": CITY, "defer_loading": True})
        system = [header, {"type": "text", "text": "You are an agent. " * 20, "cache_control": {"type": "ephemeral"}}]
        thinking = {"type": "adaptive", "display": "omitted"}
        return {"model": "m", "system": system, "tools": tools, "messages": messages, "thinking": thinking}

    with anthropic.Anthropic(base_url=agent.address, api_key="x", max_retries=0) as client:
        extra = saying(("ToolSearch", {}))
        with client.messages.stream(max_tokens=32000, extra_body=extra, **ask(1, [HELLO])) as stream:
            first = stream.get_final_message()
        thought, _, use = first.content
        assert (thought.thinking, first.stop_reason) == ("", "tool_use")
        content = [
            {"type": "tool_reference", "tool_name": "weather"},
            {
                "type": "document",
                "title": "Notes",
                "source": {"type": "text", "media_type": "text/plain", "data": "Rain"},
            },
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}},
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        ]
        result = {"type": "tool_result", "tool_use_id": use.id, "content": content, "is_error": True}
        said = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
        second = ask(2, [HELLO, said, {"role": "user", "content": [result]}])
        count = client.messages.count_tokens(**second).input_tokens

    with agent.counting("prefill_tokens") as growth:
        events = named_events(agent, MESSAGES, second | {"max_tokens": 32000} | saying(("weather", {"city": "Ōtsu"})))
    events = [each for each in events if each["type"] != "ping"]
    pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    assert (events[-2]["usage"]["input_tokens"], events[-2]["delta"]["stop_reason"]) == (count, "tool_use")
    assert growth["prefill_tokens"][0] < count - first.usage.input_tokens + 16

    # Chat takes the same blocks, as editors send them, and can show the prompt.
    tokens = agent.ok("/tokenize", {"messages": second["messages"], "tools": second["tools"]})["tokens"]
    prompt = agent.ok("/detokenize", {"tokens": tokens})["prompt"]
    assert all(each in prompt for each in ("<think>Hm</think>", "Error:", "Ōtsu", "Notes\nRain", "cannot read"))
    assert "web_search" not in prompt


def test_a_limit_beyond_the_context_is_a_cap_in_messages_and_is_blamed_elsewhere(agent):
    reply = agent.ok(MESSAGES, {"messages": [{"role": "user", "content": " a" * 4080}], "max_tokens": 32000})
    assert (sum(reply["usage"].values()), reply["stop_reason"]) == (4096, "max_tokens")
    for path, name in [(CHAT, "max_completion_tokens"), (COMPLETIONS, "max_tokens"), (RESPONSES, "max_output_tokens")]:
        error = agent.call(path, BODIES[path] | {name: 32000})[1]["error"]
        assert (error["param"], error["message"].split()[0]) == (name, name)


@pytest.mark.parametrize("path", BODIES)
def test_other_servers_fields_are_honoured_or_refused_by_name(single, path):
    for fields in [
        {"grammar": 'root ::= "\\"yes\\""'},
        {"ebnf": 'root ::= "\\"yes\\""'},
        {"regex": '"yes"', "grammar": "", "lora": [], "mirostat": 0},
        {"json_schema": {"const": "yes"}},
    ]:
        assert r'"\"yes\""' in json.dumps(single.ok(path, BODIES[path] | fields))
    usage = single.ok(path, BODIES[path] | {"n_predict": 3, "ignore_eos": True})["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 3
    for name in UNSUPPORTED:
        status, reply = single.call(path, BODIES[path] | {name: "x", "presence_penalty": 1})
        assert (status, reply["error"]["message"].split()[0]) == (400, name)


def test_the_other_routes_ignore_none_of_them_either(single):
    body = {"token_ids": [5], "output_mode": "text", "sampling_params": {"regex": "yes"}}
    assert single.ok(TOKENS, body)["choices"][0]["text"] == "yes"
    for path, valid, name in [
        (TOKENS, body, "grammar"),
        (TOKENS, body, "lora_path"),
        ("/microserving/prep_recv", {"prompt": "a b", "end": -1, "user": "a"}, "lora"),
        (f"{CHAT}/render", BODIES[CHAT], "lora"),
        (f"{CHAT}/render", BODIES[CHAT], "return_token_offsets"),
        (f"{COMPLETIONS}/render", BODIES[COMPLETIONS], "return_token_offsets"),
        (RESPONSES, BODIES[RESPONSES], "previous_input_messages"),
        ("/tokenize", {"prompt": "a"}, "with_pieces"),
        ("/v1/embeddings", {"input": "a"}, "lora_path"),
    ]:
        assert single.call(path, valid | {name: "x"})[1]["error"]["param"] == name


@pytest.mark.parametrize("path", BODIES)
def test_a_client_of_several_servers_may_send_each_ones_defaults_and_spellings(single, path):
    own = {"max_tokens": 3, "ignore_eos": True, "seed": 1}
    others = {"max_new_tokens": 3, "max_output_tokens": 3, "n_predict": -1, "sampling_seed": 1, "json_schema": False}
    others |= {"repeat_last_n": 64, "repeat_penalty": 1.0, "length_penalty": 0, "thinking_token_budget": -1}
    usage = single.ok(path, BODIES[path] | own | others)["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 3
    for change in [{"max_new_tokens": 4}, {"repeat_penalty": 1.1}]:
        assert single.call(path, BODIES[path] | own | others | change)[0] == 400


def test_fields_that_change_no_tokens_leave_tokenizing_alone(single):
    for plain, more in [
        ({"prompt": "a"}, {"content": "a", "add_special": True}),
        (BODIES[CHAT], {"add_special": False, "best_of": 2, "mirostat": 1}),
    ]:
        assert single.ok("/tokenize", plain | more) == single.ok("/tokenize", plain)


RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}
PATH = {"type": "string", "format": "path", "pattern": "^a$"}
ZOD = {"type": "object", "properties": {"env": RECORD, "path": PATH}, "required": ["env", "path"]}
ZOD["additionalProperties"] = False


def test_a_schema_loses_only_the_keyword_that_cannot_be_enforced_unless_it_is_strict(single):
    def bodies(strict):
        format = {"name": "f", "schema": ZOD, "strict": strict}
        tools = [{"type": "function", "function": {"name": "f", "parameters": ZOD, "strict": strict}}]
        yield CHAT, {"response_format": {"type": "json_schema", "json_schema": format}}
        yield RESPONSES, {"text": {"format": {"type": "json_schema"} | format}}
        yield CHAT, {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        yield COMPLETIONS, {"structured_outputs": {"json": ZOD, "strict": strict}, "max_tokens": 99}

    for path, body in bodies(strict=False):
        reply = json.dumps(single.ok(path, BODIES[path] | body)).replace(" ", "").replace("\\", "")
        assert '{"env":{},"path":"a"}' in reply
    for path, body in bodies(strict=True):
        status, reply = single.call(path, BODIES[path] | body)
        assert (status, "propertyNames at #/properties/env" in reply["error"]["message"]) == (400, True)


def test_replies_carry_the_fingerprint_of_their_engines(single, second, agent):
    def fingerprint(server, path):
        return server.ok(path, BODIES[path] | {"max_tokens": 1})["system_fingerprint"]

    chunks = single.events(CHAT, BODIES[CHAT] | {"max_tokens": 2})
    (own,) = {ChatCompletionChunk.model_validate(each).system_fingerprint for each in chunks}
    assert {fingerprint(server, path) for server in (single, second) for path in BODIES} == {own}
    assert fingerprint(agent, CHAT) != own
