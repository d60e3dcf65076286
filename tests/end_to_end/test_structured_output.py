"""A random model obeys nothing but the grammar, which makes it a hard test of one."""

import contextlib
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bodies import CHAT, COMPLETIONS, essence

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Kyōto", "<|im_end|>"]}, "open": {"type": "boolean"}},
    "required": ["city", "open"],
    "additionalProperties": False,
}
ASK = {"messages": [{"role": "user", "content": "Where?"}], "max_tokens": 200, "seed": 1}


def texts(server, **fields):
    choices = server.ok(CHAT, ASK | {"n": 3} | fields)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": json.dumps(SCHEMA)}},
        {"response_format": {"type": "json_object", "json_schema": json.dumps(SCHEMA)}},
        {"structured_outputs": {"json": SCHEMA, "regex": None}},
        {"guided_json": SCHEMA, "ignore_eos": True, "min_tokens": 100},
    ],
)
def test_each_spelling_of_a_schema_is_enforced_alike_on_one_engine_and_a_fleet(single, debug_fleet, fields):
    for text in (answers := texts(single, **fields)):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert texts(debug_fleet, **fields) == answers


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r" [0-9]{3}/é"}}, r" \d{3}/é"),
        ({"guided_regex": "a|b", "bad_words": ["a"]}, "b"),
        ({"guided_choice": ["yes", 'n"o\n']}, 'yes|n"o\n'),
        ({"guided_grammar": 'root ::= "(" digit ")"\ndigit ::= [0-9]'}, r"\(\d\)"),
        ({"structured_outputs": {"grammar": 'start: "x" ("y" | "z")'}}, "x[yz]"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 100}}, r"\{\}"),
    ],
)
def test_patterns_choices_and_grammars(single, fields, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(single, **fields))


def test_a_structural_tag_is_enforced_once_it_is_triggered(single):
    structure = {"begin": "<f>", "schema": {"const": 7}, "end": "</f>"}
    format = {"type": "structural_tag", "structures": [structure], "triggers": ["<"]}
    reply = single.ok(COMPLETIONS, {"prompt": "a", "response_format": format, "logit_bias": {"44": 100}})
    assert reply["choices"][0]["text"].startswith("<f>7</f>")


LEAVES = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": -5, "maximum": 300},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 2, "multipleOf": 0.25},
        {"type": "string", "minLength": 1, "maxLength": 5},
        {"type": "string", "pattern": "^[a-cé]{2}$"},
        {"enum": ["a\n", 1, None]},
    ]
)


def containers(inner):
    def as_object(properties):
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties][:2],
            "additionalProperties": False,
        }

    return (
        st.dictionaries(st.text('ab"é ', max_size=3), inner, max_size=3).map(as_object)
        | inner.map(lambda items: {"type": "array", "items": items, "minItems": 1, "maxItems": 2})
        | st.lists(inner, min_size=2, max_size=2).map(lambda options: {"anyOf": options})
    )


@settings(max_examples=40)
@given(schema=st.recursive(LEAVES, containers, max_leaves=5), seed=st.integers(0, 99))
def test_every_output_that_finishes_validates(single, schema, seed):
    for text in texts(single, guided_json=schema, seed=seed, max_tokens=1000):
        jsonschema.validate(json.loads(text), schema)


DEEP = "start: r0\n" + "".join(f'r{index}: "a" r{index + 1}\n' for index in range(30000)) + 'r30000: "b"'


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("guided_json", {"type": "city"}, "Invalid type: city"),
        ("guided_json", "{", "Expecting"),
        ("guided_json", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("guided_json", {"const": "x" * 2**20}, "1 MiB"),
        ("guided_regex", "(", "unclosed group"),
        ("guided_choice", [], "nothing to choose"),
        ("guided_grammar", "root ::= missing", "missing"),
        ("guided_grammar", "start: <no_such_token>", "no_such_token"),
        ("guided_grammar", DEEP, "nested too deeply"),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}, "only one"),
        ("response_format", {"type": "json_schema"}, "required"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_constraint_is_a_400_with_its_reason_and_harms_nothing(single, field, value, reason):
    status, reply = single.call(CHAT, ASK | {field: value, "stream": True})
    assert (status, reply["error"]["param"]) == (400, field)
    assert reason in reply["error"]["message"]
    assert texts(single, guided_choice=[reason]) == [reason] * 3


def test_mlcs_schema_survives_the_three_verbs(single, second):
    body = {"prompt": list(range(100, 140)), "seed": 1, "user": "json", "max_tokens": 99}
    body["response_format"] = {"type": "json_object", "json_schema": json.dumps(SCHEMA)}
    room = second.ok("/microserving/prep_recv", body | {"end": -1})
    single.ok("/microserving/remote_send", body | {"begin": 0, "end": -1, "kv_addr_info": room["kv_append_metadata"]})
    reply = second.ok("/microserving/start_generate", body | {"begin": -1})
    jsonschema.validate(json.loads(reply["choices"][0]["text"]), SCHEMA)
    assert essence(reply) == essence(single.ok(COMPLETIONS, body))


def test_a_grammar_with_slow_masks_sits_out_steps_and_gives_the_same_answer(single):
    grammar = 'root ::= expr\nexpr ::= expr " "? expr | "(" expr ")" | [a-z]'
    body = {"prompt": "a", "guided_grammar": grammar, "max_tokens": 18, "min_tokens": 18, "seed": 1}
    alone = essence(single.ok(COMPLETIONS, body))
    with contextlib.closing(single.send(COMPLETIONS, {"prompt": "b", "max_tokens": 30000, "ignore_eos": True})):
        assert essence(single.ok(COMPLETIONS, body)) == alone
