"""Each tool format, on a random model that has its marks as tokens and a template that uses them."""

import contextlib
import json
import shutil

import anthropic
import openai
import pytest
import tokenizers
import transformers

from tests.support.bodies import CHAT
from tests.support.models import copy_tokenizer, edit_json, save_random_model
from tests.support.processes import serve

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Ōtsu"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time", "description": "Now"}},
]
ASK = {"messages": [{"role": "user", "content": "Weather?"}], "tools": TOOLS, "seed": 2, "max_tokens": 300}
CALLS = [("weather", {"city": "Ōtsu"}), ("time", {})]
FIRST, SECOND = (json.dumps({"name": name, "arguments": each}, ensure_ascii=False) for name, each in CALLS)
MARKS = {"<tool_call>": False, "</tool_call>": False, "<think>": False, "</think>": False}
MARKS |= {"<|python_tag|>": True, "[TOOL_CALLS]": True, "[ARGS]": True}  # By whether the real models make it special.

# For each format: how its template writes a call, and a reply as Lark.
FORMATS = {
    "hermes": (
        "<tool_call>{{ call.function | tojson }}</tool_call>{# </think> #}",
        json.dumps(
            f"<think>\nHm\n</think>\n\nSure.\n<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"
        ),
    ),
    "llama": (
        "<|python_tag|>{{ call.function | tojson }}",
        f"<|python_tag|> {json.dumps(f'{FIRST}; {SECOND}'.replace('arguments', 'parameters'))}",
    ),
    "mistral": (
        "{{ raise_exception('bad id') if call.id | length != 9 else '' }}[TOOL_CALLS][{{ call.function | tojson }}]",
        f"<[49157]> {json.dumps(f'[{FIRST}, {SECOND}]')}",
    ),
    "mistral-named": (
        "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}",
        f'<[49157]> "weather" <[49158]> {json.dumps(json.dumps(CALLS[0][1]))} <[49157]> "time" <[49158]> "{{}}"',
    ),
}
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}{{ m.tools }}"
    "{% for call in m.tool_calls %}CALL{% endfor %}{% endfor %}{{ '[assistant]' ~ opening if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory, smollm_folder):
    base = copy_tokenizer(smollm_folder, save_random_model(tmp_path_factory.mktemp("marks"), vocab_size=49170))
    backend = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    backend.add_tokens([tokenizers.AddedToken(mark, special=is_special) for mark, is_special in MARKS.items()])
    (base / "tokenizer.json").unlink()
    backend.save(str(base / "tokenizer.json"))
    with contextlib.ExitStack() as stack:
        running = {}
        for name, (call, _) in FORMATS.items():
            folder = shutil.copytree(
                base, tmp_path_factory.mktemp(name), dirs_exist_ok=True, copy_function=shutil.copyfile
            )
            edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE.replace("CALL", call))
            running[name] = stack.enter_context(serve(folder, "--threads", 1, "--served-model-name", "m"))
            running[name].folder = folder
        yield running


def forcing(format):
    return {"guided_grammar": f"start: {FORMATS[format][1]}"}


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.address}/v1", api_key="x", max_retries=0)


@pytest.mark.parametrize("format", FORMATS)
def test_auto_calls_are_parsed_streamed_and_not(servers, format):
    with openai_client(servers[format]) as client:
        options = ASK | {"model": "m", "extra_body": forcing(format)}
        (whole,) = client.chat.completions.create(**options).choices
        with client.chat.completions.stream(**options) as stream:
            (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        assert (calls_of(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
        assert len({call.id for call in choice.message.tool_calls}) == 2
        said = choice.message.content or None, getattr(choice.message, "reasoning_content", None)
        assert said == (("Sure.", "Hm") if format == "hermes" else (None, None))


@pytest.mark.parametrize("format", FORMATS)
def test_forced_calls_are_enforced_and_go_back_into_the_history(servers, format):
    server, extra = servers[format], {"chat_template_kwargs": {"opening": "</think>"}}
    with openai_client(server) as client:
        options = ASK | {"model": "m", "extra_body": extra, "n": 4}
        for choice in client.chat.completions.create(tool_choice="required", **options).choices:
            assert choice.finish_reason == "tool_calls"
            assert all(call in CALLS for call in calls_of(choice.message))
        message = client.chat.completions.create(tool_choice=TOOLS[0], **options).choices[0].message
    assert calls_of(message) == CALLS[:1]

    function = {"name": "weather", "arguments": message.tool_calls[0].function.arguments}
    call = {"id": message.tool_calls[0].id, "function": function}
    history = [*ASK["messages"], {"role": "assistant", "content": "", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": call["id"], "content": "Rain"})
    token_ids = server.ok("/tokenize", {"messages": history, "tools": TOOLS})["tokens"]
    call["function"]["arguments"] = CALLS[0][1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(server.folder)
    expected = tokenizer.apply_chat_template(history, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert server.ok("/detokenize", {"tokens": token_ids}) == {"prompt": expected}


@pytest.mark.parametrize(("format", "opener"), [("hermes", 49152), ("llama", 49156), ("mistral", 49157)])
def test_a_strict_tool_is_held_to_its_schema_once_the_model_calls_it(servers, format, opener):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    body = ASK | {"tools": strict, "logit_bias": {opener: 100}, "parallel_tool_calls": False, "frequency_penalty": 2}
    (call,) = servers[format].ok(CHAT, body)["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == CALLS[0][1]
    assert (
        "tool_calls"
        not in servers[format].ok(CHAT, body | {"logit_bias": {}, "max_tokens": 5})["choices"][0]["message"]
    )


def test_a_stop_string_does_not_end_a_thought(servers):
    body = ASK | forcing("hermes") | {"stop": ["Hm", "\n", "re."]}
    (choice,) = servers["hermes"].ok(CHAT, body)["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"], choice["stop_reason"]) == ("Hm", "Su", "re.")


def test_a_system_turn_keeps_tools_of_its_own(servers):
    messages = [{"role": "system", "content": "Hi", "tools": "[its own]"}, *ASK["messages"]]
    token_ids = servers["hermes"].ok("/tokenize", {"messages": messages})["tokens"]
    assert "Hi[its own]" in servers["hermes"].ok("/detokenize", {"tokens": token_ids})["prompt"]


def test_a_schema_lets_a_thought_come_first(servers):
    body = {"messages": ASK["messages"], "guided_json": {"const": 7}, "chat_template_kwargs": {"opening": "<think>\n"}}
    body |= {
        "logit_bias": {49155: 90, 100: 91},
        "presence_penalty": 2,
        "temperature": 0,
        "max_tokens": 30,
        "repetition_penalty": 2,
    }
    message = servers["hermes"].ok(CHAT, body)["choices"][0]["message"]
    assert (message["content"], bool(message["reasoning"])) == ("7", True)


def test_tool_choice_none_leaves_the_text_alone_and_a_wrong_name_is_refused(servers):
    server = servers["hermes"]
    message = server.ok(CHAT, ASK | forcing("hermes") | {"tool_choice": "none"})["choices"][0]["message"]
    assert message["content"].count("<tool_call>") == 2
    for fields in ({"tool_choice": {"function": {"name": "other"}}}, {"tool_choice": "required", "tools": []}):
        assert server.call(CHAT, ASK | fields)[1]["error"]["param"] == "tool_choice"


def test_responses_has_an_item_for_each_block(servers):
    tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
    options = {"model": "m", "input": "Weather?", "tools": tools, "extra_body": forcing("hermes")}
    with openai_client(servers["hermes"]) as client, client.responses.stream(**options) as stream:
        events = list(stream)
        responses = stream.get_final_response(), client.responses.create(**options)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in responses:
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, response.status) == ("Hm", "Sure.", "completed")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < 9
    openai.types.responses.Response.model_validate(responses[1].to_dict())


def test_messages_has_a_block_for_each_too(servers):
    tools = [{"name": name, "input_schema": {"type": "object"}} for name, _ in CALLS]
    options = {
        "model": "m",
        "max_tokens": 300,
        "messages": ASK["messages"],
        "tools": tools,
        "extra_body": forcing("hermes"),
    }
    with anthropic.Anthropic(base_url=servers["hermes"].address, api_key="x") as client:
        with client.messages.stream(**options) as stream:
            streamed = stream.get_final_message()
        for message in (streamed, client.messages.create(**options)):
            thought, text, *calls = message.content
            assert (thought.thinking, text.text, message.stop_reason) == ("Hm", "Sure.", "tool_use")
            assert [(call.name, call.input) for call in calls] == CALLS


def test_a_loose_tool_whose_schema_cannot_be_enforced_is_still_called(servers):
    tools = [{"function": {"name": "f", "parameters": {"type": "dict"}}}]
    reply = servers["llama"].ok(CHAT, ASK | {"tools": tools, "tool_choice": "required", "max_tokens": 20})
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "f"


def test_a_strict_tool_forces_no_call_within_a_thought(servers):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    bias = {"logit_bias": {49154: 99, 49152: 80, 49155: 60, 2: 40}, "repetition_penalty": 100, "temperature": 0}
    body = {"messages": ASK["messages"], "tools": strict, "max_tokens": 9} | bias
    assert servers["hermes"].ok(CHAT, body)["choices"][0]["message"]["reasoning"] == "<tool_call>"
