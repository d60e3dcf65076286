"""Each format, against a template that writes it: its parser, its grammar, and its way back into a prompt."""

import functools
import json
import logging
import random
import tracemalloc

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_frontend.generation.outputs import ChoiceText, TextOptions
from ekiden_frontend.structured.constraint import StructuredOutputs
from ekiden_frontend.text import markup
from ekiden_frontend.text.schemas import argument_types
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import SamplingParams, Submit, TokenOutput
from tests.support.chat_model import MARKS, QUESTION, ChatModel, calling, calls_in, result, tool
from tests.support.templates import TEMPLATES, THOUGHTS

POINT = {"type": "object", "properties": {"tag": {"type": "string"}, "x": {"type": "number"}}, "required": ["x"]}
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "digits": {"type": "string", "pattern": "^[0-9]{2}$"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    "mode": {"enum": ["fast", "faster", 3]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["count"], "additionalProperties": False}
PARAMETERS["$defs"] = {"point": POINT | {"additionalProperties": False}}
TOOLS = [tool("edit", PARAMETERS, description="Edits", strict=True), tool("edit.all", {}, description="All")]
ARGUMENTS = {
    "code": '  if a < b:\n\treturn {"駅": "\\n"}, [1]  \n',
    "count": 7,
    "digits": "42",
    "flag": True,
    "maybe": None,
    "mode": "faster",
    "points": [{"tag": "a,b}", "x": -1.5}, {"x": 2}],
}
CALLS = [("edit", ARGUMENTS), ("edit.all", {})]
FINAL = "<|channel|>final<|message|>"
each_template = pytest.mark.parametrize("name", TEMPLATES)
special_or_not = pytest.mark.parametrize("is_special", [True, False])


@functools.cache
def model_of(name, is_special=True):
    return ChatModel(TEMPLATES[name], is_special)


def written(model, calls):
    """What the template writes for a turn with these calls."""
    prompt = model.prompt([QUESTION, calling(*calls)], TOOLS, adds_prompt=False)
    return prompt.removeprefix(model.prompt([QUESTION], TOOLS)).removesuffix("(end)").removesuffix("<|call|>")


@each_template
def test_the_format_is_chosen_by_what_the_template_writes(name, caplog):
    with caplog.at_level(logging.INFO):
        ChatModel("{# <tool_call> [TOOL_CALLS] ipython #}" + TEMPLATES[name])
    (record,) = caplog.records
    assert record.message.startswith(f"Tool calls: {name.split()[0]}")


def test_an_unknown_format_is_warned_of_and_the_flags_override_the_choice(caplog):
    source = TEMPLATES["glm47"].replace("arg_", "odd_")
    assert ChatModel(source).prompter.tool_format is markup.UNKNOWN
    assert "--tool-call-parser" in caplog.text
    prompter = ChatModel(source, tool_call_parser="qwen3_xml", reasoning_parser="mistral").prompter
    assert (prompter.tool_format, prompter.thought_format.opener) == (markup.QWEN_XML, "[THINK]")
    assert (
        ChatModel(TEMPLATES["mistral ids"], tool_call_parser="mistral").prompter.tool_format is markup.MISTRAL_WITH_IDS
    )
    assert ChatModel(TEMPLATES["hermes"], tool_call_parser="openai").prompter.thought_format is markup.ANALYSIS


@each_template
@special_or_not
def test_what_a_template_writes_is_parsed_back_and_is_what_a_grammar_allows(name, is_special):
    model = model_of(name, is_special)
    calls = CALLS[:1] if model.prompter.tool_format.separator is None else CALLS
    text = written(model, calls)
    for choice in ("required", "auto"):
        plan = model.plan(TOOLS, choice)
        assert model.allows(plan, text)
        assert not model.allows(plan, written(model, [("edit", {"count": 100})]))
    for size in (1, 2, 7, len(text)):
        parts = model.parse(plan, model.encode(text), size)
        assert (calls_in(parts), len(parts)) == (calls, 2 * len(calls))


@each_template
@special_or_not
def test_any_forced_call_follows_its_schema_and_can_be_sent_back(name, is_special):
    model, rng = model_of(name, is_special), random.Random(0)
    plan = model.plan(TOOLS[:1], "required")
    for _ in range(3):
        parts = model.parse(plan, model.random_reply(plan, rng), size=5)
        calls = calls_in(parts)
        assert calls
        assert "content" not in dict(parts)
        for _, arguments in calls:
            jsonschema.validate(arguments, PARAMETERS)
        results = [result(place, f"Result {place}.") for place in range(len(calls))]
        prompt = model.prompt([QUESTION, calling(*calls), *results], TOOLS)
        assert all(each["content"] in prompt for each in results)


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, "2026-01-31", "soon"),
        ({"type": "string", "pattern": "a/b"}, "-a/b-", "ab"),
        ({"type": ["integer", "null"]}, None, 1.5),
        ({"type": ["string", "null"], "enum": ["C", "F"]}, "F", None),
        ({"type": "array", "items": [{"const": 1}], "additionalItems": False}, [1], [2]),
        (POINT | {"allOf": [{"properties": {"x": {"minimum": 1}}}]}, {"x": 1}, {"x": "a"}),
        ({"type": ["string", "null"], "minLength": 2, "maxLength": 1}, None, "a"),
        ({"properties": {"b": {"type": "string", "enum": [1]}, "c": {}}}, {"c": 1}, {"b": "1"}),
        ({"allOf": [{"type": "string"}, {"minLength": 2}]}, "ab", "a"),
        ({"const": {"a": [1]}}, {"a": [1]}, {"a": [2]}),
        ({"type": "array", "prefixItems": [{"const": 1}], "minItems": 3}, [1, "b", {}], [1, 2]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}, {"a": "b"}),
        ({"type": "array", "items": {"$ref": "#/properties/a"}}, [[], [[]]], [1]),
    ],
)
def test_a_strict_schema_holds_where_arguments_are_not_json(name, schema, good, bad):
    model = model_of(name)
    plan = model.plan([tool("f", {"properties": {"a": schema}}, strict=True)], "required")
    assert model.allows(plan, written(model, [("f", {"a": good})]))
    assert not model.allows(plan, written(model, [("f", {"a": bad})]))
    assert calls_in(model.parse(plan, model.encode(written(model, [("f", {"a": good})])))) == [("f", {"a": good})]


def test_a_schemas_text_is_never_a_special_token():
    model = model_of("gemma4")
    plan = model.plan([tool("f", {"properties": {"</s>": {"const": ["</s>"]}}, "required": ["</s>"]})], "required")
    assert calls_in(model.parse(plan, model.random_reply(plan, random.Random(0))))[0] == ("f", {"</s>": ["</s>"]})


def test_a_schema_that_refers_to_itself_takes_little_memory_to_give_up_on():
    schema = {"required": ["a"] * 100, "anyOf": [{"$ref": "#", "required": []}] * 256}
    tracemalloc.start()
    try:
        assert argument_types(schema, "a") == set()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "path"},
        {"type": "string", "pattern": "(?=x)"},
        {"$ref": "#/properties/a"},
        {"type": "dict"},
    ],
)
def test_what_cannot_be_enforced_refuses_only_a_strict_tool(name, schema):
    model, parameters = model_of(name), {"properties": {"a": schema}}
    model.matcher(model.plan([tool("f", parameters)], "required"))
    with pytest.raises((ValueError, InvalidRequestError)):
        model.matcher(model.plan([tool("f", parameters, strict=True)], "required"))


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen3_coder", "<function=edit><parameter=count>7</parameter></function>", {"count": 7}),
        ("qwen3_coder", "<tool_call><function=edit><parameter=code>\n7\n</function></tool_call>", {"code": "7"}),
        (
            "qwen3_coder",
            "<function=edit><parameter=points>[{'x': None}]</parameter></function>",
            {"points": [{"x": None}]},
        ),
        ("qwen3_coder", "<function=edit><parameter=count>a few</parameter></function>", {"count": "a few"}),
        (
            "qwen3_coder",
            "<function=edit><parameter=code>a</parameter>b</function>c</parameter></function>",
            {"code": "a</parameter>b</function>c"},
        ),
        ("glm45", "<tool_call>edit<arg_key>other</arg_key><arg_value>1e2</arg_value></tool_call>", {"other": 100}),
        ("gemma4", '<|tool_call>call:edit{ "a": "b", c: [None, d] <tool_call|>', {"a": "b", "c": [None, "d"]}),
        ("openai", '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"a": 1}<|call|>', {"a": 1}),
        ("openai", '<|channel|>analysis to=functions.edit code<|message|>{"a": 1}', {"a": 1}),
    ],
)
def test_calls_are_read_as_models_really_write_them(name, text, arguments):
    model = model_of(name)
    parts = model.parse(model.plan(TOOLS), model.encode(text))
    assert (calls_in(parts), len(parts)) == ([("edit", arguments)], 2)


@each_template
def test_a_call_that_is_cut_off_gives_the_start_of_its_arguments(name):
    model = model_of(name)
    plan, token_ids = model.plan(TOOLS), model.encode(written(model, [("edit", {"code": "a b", "count": 7})]))
    streamed = {dict(model.parse(plan, token_ids[:end], 99)).get("arguments") for end in range(len(token_ids))}
    assert '{"code": "a' in streamed


@settings(max_examples=300, derandomize=True)
@given(st.sampled_from(list(TEMPLATES)), st.data())
def test_damaged_markup_parses_alike_however_it_is_split(name, data):
    model = model_of(name)
    text = THOUGHTS.get(name, "") + written(model, CALLS[:1])
    for _ in range(3):
        start = data.draw(st.integers(0, len(text)))
        end = start + data.draw(st.integers(0, 20))
        text = text[:start] + data.draw(st.sampled_from([*MARKS, *'{}[]",: \n'])) + text[end:]
    plan, token_ids = model.plan(TOOLS), model.encode(text[: data.draw(st.integers(0, 2 * len(text)))])
    assert model.parse(plan, token_ids, 1) == model.parse(plan, token_ids, 9999)


@pytest.mark.parametrize("name", THOUGHTS)
@special_or_not
def test_a_thought_is_set_apart_and_comes_before_json_or_a_call(name, is_special):
    model = model_of(name, is_special)
    text = THOUGHTS[name] + FINAL * (name == "openai") + "7"
    plan = model.plan(answer=StructuredOutputs(json={"const": 7}))
    assert model.parse(plan, model.encode(text)) == [("reasoning", "A stop."), ("content", "7")]
    assert model.allows(plan, text)
    assert model.allows(model.plan(TOOLS), text)
    assert model.allows(model.plan(TOOLS, "required"), THOUGHTS[name] + written(model, CALLS[:1]))


def test_channels_may_come_in_any_number():
    model, next_one = model_of("openai"), "<|end|><|start|>assistant<|channel|>"
    text = (
        f"{THOUGHTS['openai']}<|channel|>commentary<|message|>On it.{next_one}analysis to=functions.edit<|message|>{{}}"
    )
    expected = [("reasoning", "A stop."), ("content", "On it."), ("call", "edit"), ("arguments", "{}")]
    assert model.parse(model.plan(TOOLS), model.encode(text)) == expected
    assert model.allows(model.plan(answer=StructuredOutputs(choice=["yes"])), FINAL + "yes")


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("has_thought", [True, False])
def test_a_stop_string_applies_to_the_answer_only(name, has_thought):
    model = model_of(name)
    plan = model.plan()
    token_ids = model.encode(THOUGHTS[name] * has_thought + FINAL * (name == "openai") + "Yes stop no")
    options = TextOptions(("stop", "\n", "final"), shown_token_ids=plan.shown_token_ids, thought=plan.thought)
    choice = ChoiceText(
        model.tokenizer, Submit(request_id="r", prompt_token_ids=[1], sampling=SamplingParams()), options
    )
    output = choice.add(TokenOutput(request_id="r", choice=0, token_ids=token_ids))
    expected = [("reasoning", "A stop.")] * has_thought + [("content", "Yes ")]
    assert (model.parse(plan, model.encode(output.text)), output.stop_reason) == (expected, "stop")


def test_a_number_keeps_every_digit():
    model, arguments = model_of("glm47"), {"count": 10**30 + 1}
    text = f"<tool_call>edit<arg_key>count</arg_key><arg_value>{10**30 + 1}</arg_value></tool_call>"
    assert model.parse(model.plan(TOOLS), model.encode(text))[1].text == json.dumps(arguments)
