"""Every tool, item, part and option in the `openai` and `anthropic` packages is used, skipped, or refused by name.

The types are found by walking the installed packages. One that these tables lack only warns, so that a newer package
does not break the build, but it too must not crash, and may be refused only by its name.
"""

import asyncio
import collections.abc
import re
import types
import typing
import warnings
from typing import NotRequired, Required, get_args, get_origin

import pytest
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params
from typing_extensions import get_type_hints, is_typeddict

from ekiden_frontend.api.anthropic.messages_input import MessagesBody, read_messages
from ekiden_frontend.api.openai.chat_input import ChatBody, ChatOptions, read_chat
from ekiden_frontend.api.openai.responses_input import ResponsesBody, read_responses
from ekiden_transport.errors import InvalidRequestError

SERVICE = types.SimpleNamespace(info=types.SimpleNamespace(image_format=object()))
HELLO = {"role": "user", "content": "Hello"}
PARAMS = {
    "chat": [completion_create_params.CompletionCreateParamsStreaming],
    "responses": [response_create_params.ResponseCreateParamsStreaming],
    "messages": [message_create_params.MessageCreateParamsStreaming, beta_params.MessageCreateParamsStreaming],
}

# By `type`, without its date. Any route takes any of the tools and parts.
TOOLS = {
    "used": "function custom namespace local_shell shell apply_patch tool_search bash text_editor memory wait",
    "skipped": """advisor clock code_execution code_interpreter file_search image_generation mcp mcp_toolset
        programmatic_tool_calling tool_search_tool_bm25 tool_search_tool_regex web_fetch web_search
        web_search_preview""",
    "refused": "browser_toolset computer computer_toolset computer_use_preview video_read",
}
PARTS = {
    "used": """browser_state compaction document file image image_url input_file input_image input_text output_text
        redacted_thinking refusal search_result text thinking tool_addition tool_reference tool_removal tool_result
        tool_use""",
    "skipped": """advisor_tool_result bash_code_execution_tool_result code_execution_tool_result fallback
        mcp_tool_listing mcp_tool_result mcp_tool_use server_tool_use text_editor_code_execution_tool_result
        tool_search_tool_result web_fetch_tool_result web_search_tool_result""",
    "refused": "container_upload input_audio input_video_reference",
}
ITEMS = {
    "used": """additional_tools apply_patch_call apply_patch_call_output configuration_update current_time_reminder
        custom_tool_call custom_tool_call_output function_call function_call_output local_shell_call
        local_shell_call_output message reasoning shell_call shell_call_output tool_search_call tool_search_output""",
    "skipped": """clock_call clock_call_output code_interpreter_call file_search_call image_generation_call
        mcp_approval_request mcp_approval_response mcp_call mcp_list_tools program program_output reasoning_deadline
        web_search_call""",
    "refused": """compaction compaction_trigger computer_call computer_call_output item_reference video_metadata_call
        video_metadata_call_output video_read_call video_read_call_output""",
}
# The options that no body declares, and that are not refused. None changes what the model says.
IGNORED_OPTIONS = """access_programs background_options betas billing_policy cache_control context_management
    diagnostics fallback_credit_token fallbacks image inference_geo max_tool_calls metadata prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention resumption safety_identifier server_timeout_minutes service_tier speed
    storage_routing store user user_profile_id verbosity workspace_id"""

# What a type needs, beyond its required fields, to have something in it.
FILLINGS = {
    "additional_tools": {"tools": [{"type": "function", "name": "g"}]},
    "compaction": {"content": "So far"},
    "configuration_update": {"reasoning": {"effort": "low"}},
    "document": {"source": {"type": "text", "media_type": "text/plain", "data": "Text"}},
    "file": {"file": {"file_data": "VGV4dA=="}},
    "input_file": {"file_data": "data:text/plain;base64,VGV4dA=="},
    "input_image": {"image_url": "data:image/png;base64,AAAA"},
    "message": {"content": "Text"},
    "namespace": {"tools": [{"type": "function", "name": "g"}]},
    "reasoning": {"summary": [{"type": "summary_text", "text": "Hm"}]},
    "tool_addition": {"tool": {"type": "tool_definition", "definition": {"name": "g", "input_schema": {}}}},
    "tool_removal": {"tool": {"type": "tool_reference", "name": "f"}},
    "tool_search": {"execution": "client"},
}


def members(kind):
    """The types that a value, or a list's items, may have."""
    origin = get_origin(kind)
    if origin in (Required, NotRequired, typing.Annotated):
        return members(get_args(kind)[0])
    if origin in (typing.Union, types.UnionType, list, collections.abc.Iterable, collections.abc.Sequence):
        return [member for each in get_args(kind) for member in members(each)]
    return [kind]


def fields_of(kind):
    return get_type_hints(kind, include_extras=True)


def objects_in(kinds, field):
    found = [member for kind in kinds if field in fields_of(kind) for member in members(fields_of(kind)[field])]
    return list(dict.fromkeys(filter(is_typeddict, found)))


def example(kind):
    """The first value that a type allows, with only its required fields, and its `type`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is typing.Literal:
        return arguments[0]
    if origin in (Required, NotRequired, typing.Annotated, typing.Union, types.UnionType):
        return example(arguments[0])
    if is_typeddict(kind):
        fields = fields_of(kind).items()
        return {name: example(each) for name, each in fields if get_origin(each) is Required or name == "type"}
    if origin is dict or kind is object:
        return {"key": "a"}
    return [example(arguments[0])] if origin else {int: 1, float: 1.0, bool: True}.get(kind, "a")


def examples(kinds):
    assert kinds, "the walk has lost its way in the package"
    return [each | FILLINGS.get(each.get("type"), {}) for each in map(example, kinds)]


def read(dialect, turns=(), tools=(), **fields):
    """All that the model would be given, and what it may call."""
    values = {"tools": [{"type": "function", "name": "f"}, *tools], "max_tokens": 1} | fields
    turns = [HELLO, *turns, HELLO]
    if dialect == "responses":
        _, chat = asyncio.run(read_responses(SERVICE, {"input": turns} | values))
    elif dialect == "messages":
        chat = asyncio.run(read_messages(SERVICE, {"messages": turns} | values, MessagesBody))
    else:
        chat = asyncio.run(read_chat(SERVICE, {"messages": turns} | values))
    return chat.conversation(), chat.history.toolbox.choose(chat.body.tool_choice)


def outcome(name, dialect, **request):
    try:
        return "skipped" if read(dialect, **request) == read(dialect) else "used"
    except InvalidRequestError as error:
        problem, _, advice = str(error).partition("; ")
        assert name in problem
        assert advice or name in ("suffix", "echo")
        return "refused"


def check(table, value, dialect, **request):
    name = re.sub(r"_\d{4}_?\d\d_?\d\d$", "", value["type"])
    got = outcome(name, dialect, **request)
    expected = [key for key, names in table.items() if name in names.split()]
    if not expected:
        warnings.warn(f"the type {name} is new, and is {got}; decide whether it should be", stacklevel=1)
    assert expected in ([], [got]), value


ALL_PARAMS = [kind for kinds in PARAMS.values() for kind in kinds]
TURNS = objects_in(ALL_PARAMS, "messages") + objects_in(ALL_PARAMS, "input")
BLOCKS = objects_in([kind for kind in TURNS if "role" in fields_of(kind)], "content")


@pytest.mark.parametrize("dialect", PARAMS)
def test_every_tool(dialect):
    for tool in examples(objects_in(ALL_PARAMS, "tools")):
        check(TOOLS, tool, dialect, tools=[tool])


@pytest.mark.parametrize("dialect", PARAMS)
def test_every_part(dialect):
    results = [kind for kind in BLOCKS if example(kind).get("type") == "tool_result"]
    for part in examples(BLOCKS + objects_in(results, "content")):
        check(PARTS, part, dialect, turns=[{"role": "user", "content": [part]}])


def test_every_part_of_a_tools_result_is_taken():
    results = [kind for kind in TURNS + BLOCKS if re.fullmatch("tool_result|.*_output", example(kind).get("type", ""))]
    parts = examples(objects_in(results, "content") + objects_in(results, "output"))
    parts = [part for part in parts if "type" in part]
    read("responses", [{"type": "function_call_output", "call_id": "1", "output": parts}])
    read("messages", [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]}])


def test_every_item():
    for item in examples(objects_in(PARAMS["responses"], "input")):
        check(ITEMS, item, "responses", turns=[item])


def test_every_chat_message_and_past_call():
    messages = objects_in(PARAMS["chat"], "messages")
    turns = [each | {"content": "a"} for each in examples(messages)]
    turns.append({"role": "assistant", "tool_calls": examples(objects_in(messages, "tool_calls"))})
    turns += [{"role": "assistant", "function_call": each} for each in examples(objects_in(messages, "function_call"))]
    for turn in turns:
        assert outcome(turn["role"], "chat", turns=[turn]) == "used"


@pytest.mark.parametrize("dialect", PARAMS)
def test_every_tool_choice(dialect):
    tools = [{"type": "custom", "name": "a"}, {"type": "shell"}, {"type": "apply_patch"}]
    for choice in examples(objects_in(ALL_PARAMS, "tool_choice")):
        if choice["type"] == "allowed_tools":
            choice.get("allowed_tools", choice)["tools"] = [{"type": "function", "name": "f"}]
        is_hosted = choice["type"] not in "allowed_tools any apply_patch auto custom function none shell tool".split()  # noqa: SIM905
        got = outcome(choice["type"], dialect, tools=tools, tool_choice=choice)
        assert got == ("refused" if is_hosted else "used"), choice


@pytest.mark.parametrize(
    ("dialect", "body"), [("chat", ChatBody), ("responses", ResponsesBody), ("messages", MessagesBody)]
)
def test_every_option(dialect, body):
    declared = {*body.__struct_fields__, *ChatOptions.__struct_fields__}
    for kind in PARAMS[dialect]:
        for name, field in fields_of(kind).items():
            if name in declared:
                continue
            value = {"modalities": ["audio"], "function_call": {"name": "f"}}.get(name, example(field))
            got = outcome(name, dialect, **{name: value})
            if got != "refused" and name not in IGNORED_OPTIONS.split():
                warnings.warn(f"the option {name} is new, and is ignored; decide whether it should be", stacklevel=1)


@pytest.mark.parametrize("dialect", PARAMS)
def test_types_that_no_package_has_yet(dialect):
    assert outcome("novelty", dialect, tools=[{"type": "novelty"}]) == "skipped"
    assert outcome("fucntion", dialect, tools=[{"type": "fucntion", "name": "g", "parameters": {"a": 1}}]) == "refused"
    assert outcome("novelty", dialect, turns=[{"role": "user", "content": [{"type": "novelty"}]}]) == "refused"
    assert outcome("novelty", "responses", turns=[{"type": "novelty"}]) == "refused"


def test_an_older_call_that_is_blank_or_a_copy_adds_nothing():
    call = {"name": "f", "arguments": "{}"}
    said, called = {"role": "assistant", "content": "a"}, {"role": "assistant", "tool_calls": [{"function": call}]}
    for turn, older in [(said, {}), (said, {"name": "", "arguments": ""}), (called, call)]:
        assert read("chat", [turn | {"function_call": older}]) == read("chat", [turn])


def test_an_empty_switch_leaves_thinking_alone():
    assert read("chat", thinking={}) == read("chat")


@pytest.mark.parametrize("kind", ["tool", "bash_20250124", "web_search_20250305"])
def test_a_tool_with_an_input_schema_is_a_function_whatever_its_type(kind):
    tool = {"name": "g", "input_schema": {"type": "object"}}
    assert read("messages", tools=[tool | {"type": kind}]) == read("messages", tools=[tool])
