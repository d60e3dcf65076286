"""Whatever a reply holds when it is cut off, each dialect takes it back, under templates that are hard to please."""

import json
import random

import anthropic
import openai
import pytest

from ekiden_frontend.text.chat_template import ChatTemplate
from ekiden_frontend.text.prompting.prompter import Prompter
from ekiden_frontend.text.prompting.writing import write_calls
from tests.support.bodies import CHAT
from tests.support.chat_model import QUESTION, tool
from tests.support.processes import failure_of, serve
from tests.support.templates import TEMPLATES, THOUGHTS, XML_IN_STRICT_TURNS

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "array"}}}
TOOLS = [tool("weather", SCHEMA)]
CALLS = [("weather", {"city": 'Ō"tsu', "days": [1, 2]}), ("weather", {})]
SOURCES = {"strict": XML_IN_STRICT_TURNS} | TEMPLATES
NEXT = {"role": "user", "content": "Go on."}
RESULT = "It rains."


@pytest.fixture(scope="module", params=["strict", *(pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES)])
def server(request, tiny_chat_folder, tmp_path_factory):
    """A server with one template. Its `reply` has a thought, a text and calls in that template's format."""
    (path := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(SOURCES[request.param])
    with serve(tiny_chat_folder, "--threads", 1, "--served-model-name", "m", "--chat-template", path) as running:
        running.reply = reply_for(SOURCES[request.param])
        running.is_quick = request.param == "strict"
        yield running


def reply_for(source):
    prompter = Prompter(ChatTemplate({}, source))
    format, marks = prompter.tool_format, prompter.thought_format
    calls = [{"id": "a1b2c3d4e", "function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    thought = next((each for each in THOUGHTS.values() if marks and each.startswith(marks.opener)), "")
    text = "On it.\n" if format.end else ""
    return thought + text + write_calls(calls[: 1 if format.separator is None else 2], format)


def through_chat(client, forcing, is_streamed):
    """Get a reply. Return it as turns, a result for each of its calls, and the function that sends turns back."""
    options = {"model": "m", "tools": TOOLS}
    first = options | {"messages": [QUESTION], "max_tokens": forcing.pop("limit"), "extra_body": forcing}
    if is_streamed:
        with client.chat.completions.stream(**first) as stream:
            message = stream.until_done().current_completion_snapshot.choices[0].message
    else:
        message = client.chat.completions.create(**first).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in message.tool_calls or ()]

    def send(turns):
        return client.chat.completions.create(messages=turns, max_tokens=1, **options).usage.prompt_tokens

    return [message.to_dict()], results, send


def through_responses(client, forcing, is_streamed):
    options = {"model": "m", "tools": [{"type": "function"} | each["function"] for each in TOOLS]}
    first = options | {"input": [QUESTION], "max_output_tokens": forcing.pop("limit"), "extra_body": forcing}
    if is_streamed:
        events = client.responses.create(stream=True, **first)
        items = [event.item for event in events if event.type == "response.output_item.done"]
    else:
        items = client.responses.create(**first).output
    ids = [item.call_id for item in items if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": id, "output": RESULT} for id in ids]

    def send(turns):
        return client.responses.create(input=turns, max_output_tokens=1, **options).usage.input_tokens

    return [item.to_dict() for item in items], results, send


def through_messages(client, forcing, is_streamed):
    options = {"model": "m", "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    first = options | {"messages": [QUESTION], "max_tokens": forcing.pop("limit"), "extra_body": forcing}
    if is_streamed:
        with client.messages.stream(**first) as stream:
            blocks = stream.get_final_message().content
    else:
        blocks = client.messages.create(**first).content
    ids = [block.id for block in blocks if block.type == "tool_use"]
    results = [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": RESULT}]} for id in ids
    ]

    def send(turns):
        return client.messages.create(messages=turns, max_tokens=1, **options).usage.input_tokens

    return [{"role": "assistant", "content": blocks}], results, send


@pytest.mark.parametrize("dialect", [through_chat, through_responses, through_messages])
def test_a_reply_that_is_cut_off_anywhere_can_be_sent_back(server, dialect):
    forcing, rng = {"guided_grammar": f"start: {json.dumps(server.reply)}"}, random.Random(dialect.__name__)
    whole = server.ok(CHAT, {"messages": [QUESTION], "tools": TOOLS, "max_tokens": 999} | forcing)
    assert json.loads(whole["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == CALLS[0][1]
    num_tokens = whole["usage"]["completion_tokens"]
    stride = 24 if server.is_quick else 5
    limits = [1, *(start + rng.randrange(stride) for start in range(2, num_tokens, stride)), num_tokens]
    client_type, path = (anthropic.Anthropic, "") if dialect is through_messages else (openai.OpenAI, "/v1")
    with client_type(base_url=server.address + path, api_key="x", max_retries=0) as client:
        for limit in limits:
            reply, results, send = dialect(client, forcing | {"limit": limit}, is_streamed=rng.random() < 0.5)
            shortest = send([QUESTION])
            for after in (results, [*results, NEXT], [NEXT]):
                assert send([QUESTION, *reply, *after]) >= shortest + bool(after), limit


@pytest.mark.slow
def test_an_unknown_parser_stops_the_start(tiny_chat_folder):
    assert "qwen3_coder" in failure_of("serve", tiny_chat_folder, "--port", 0, "--tool-call-parser", "qwen")
