import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_frontend.text import markup
from ekiden_frontend.text.reply_parser import ReplyLayout, ReplyParser, join_parts
from ekiden_frontend.text.stops import StopMatcher

FORMATS = [markup.HERMES, markup.LLAMA, markup.MISTRAL_LIST, markup.MISTRAL_NAMED, markup.GENERIC]
F, G = [("call", "f"), ("arguments", '{"a": "}\\""}')], [("call", "g"), ("arguments", "{}")]
CALL_F, CALL_G = '{"name": "f", "arguments": {"a": "}\\""}}', '{"arguments": {}, "name": "g"}'


def parse(pieces, format=None, thinking="off", **options):
    parser = ReplyParser(ReplyLayout(thinking, format, {"f": {}, "g": {}}, **options))
    parts = [part for piece in pieces for part in parser.push(piece, is_last=False)]
    return join_parts(parts + parser.push("", is_last=True))


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        (
            markup.HERMES,
            f"On it.\n<tool_call>\n{CALL_F}\n</tool_call>\n<tool_call>{CALL_G}</tool_call>\n",
            [("content", "On it."), *F, *G],
        ),
        (markup.HERMES, '<tool_call>{"name": "g"}</tool_call> Done', [*G, ("content", "Done")]),
        (markup.HERMES, '<tool_call>{"name": "g", "arguments": "{}"}', G),
        (markup.HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1', [("call", "f"), ("arguments", '{"a": 1')]),
        (markup.HERMES, "Write <tool_call> first. <tool \n", None),
        (markup.HERMES, '<tool_call>{"name": 3}</tool_call>', None),
        (markup.HERMES, CALL_F, None),
        (
            markup.HERMES,
            f'<tool_call>{{"name": "f", "arguments": {{"a\n</tool_call><tool_call>{CALL_G}',
            [("call", "f"), ("arguments", '{"a'), *G],
        ),
        (markup.LLAMA, f"<|python_tag|>{CALL_F.replace('arguments', 'parameters')}; {CALL_G}", F + G),
        (markup.LLAMA, ' {"type": "function", "name": "g", "parameters": {}}', G),
        (markup.LLAMA, '{"name": "Ada", "parameters": {}}', None),
        (markup.LLAMA, '{"name": "f", "age": 3}', None),
        (markup.MISTRAL_LIST, f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "abcdefghi"}}, {CALL_G}]', F + G),
        (
            markup.MISTRAL_NAMED,
            'Hm [TOOL_CALLS]f[CALL_ID]x1[ARGS]{"a": "}\\""}[TOOL_CALLS]g[ARGS]{}',
            [("content", "Hm"), *F, *G],
        ),
    ],
)
def test_calls_are_found_and_anything_else_stays_content(format, text, expected):
    assert parse([text], format) == parse(text, format) == (expected or [("content", text)])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("possible", "<think>\nHm, <b>\n</think>\n\nYes ", [("reasoning", "Hm, <b>"), ("content", "Yes ")]),
        ("possible", " No <think>", [("content", " No <think>")]),
        ("started", "Hm</thi", [("reasoning", "Hm</thi")]),
        ("started", f"<tool_call></think><tool_call>{CALL_G}", [("reasoning", "<tool_call>"), *G]),
    ],
)
def test_a_thought_is_set_apart(thinking, text, expected):
    assert parse(text, markup.HERMES, thinking) == expected


def test_arguments_are_streamed_as_they_come_and_extra_calls_can_be_dropped():
    parser = ReplyParser(ReplyLayout("off", markup.HERMES))
    assert parser.push('<tool_call>{"name": "f", "arguments": {"a', False) == [("call", "f"), ("arguments", '{"a')]
    assert parse([f"{CALL_F}\n{CALL_G}"], markup.LLAMA, has_one_call=True) == F


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", CALL_F, CALL_G),
    *('{"name": "f"', '"arguments": ', "<tool", *'{}[]",:;\\ \nfé1'),
]


def split(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.sampled_from([None, *FORMATS]),
    st.sampled_from(["off", "possible", "started"]),
    st.lists(st.sampled_from(['"}', "l>", "é ", "1"]), max_size=2),
    st.data(),
)
def test_however_text_is_split_it_parses_and_stops_alike(text, format, thinking, stops, data):
    def read(pieces):
        matcher = StopMatcher(tuple(stops), keep_match=False)
        shown = [matcher.push(piece) for piece in pieces if matcher.match is None]
        return parse([*shown, matcher.flush()], format, thinking), matcher.match

    assert read(split(text, data)) == read(text) == read([text])


JSON = st.recursive(st.none() | st.integers() | st.sampled_from(FRAGMENTS), lambda inner: st.lists(inner, max_size=3))


@given(st.lists(st.dictionaries(st.sampled_from(FRAGMENTS), JSON, max_size=3), min_size=1, max_size=3), st.data())
def test_any_arguments_come_back_whole(calls, data):
    text = "\n".join(f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': each})}\n</tool_call>" for each in calls)
    parts = parse(split(text, data), markup.HERMES)
    assert [json.loads(part.text) for part in parts[1::2]] == calls
    assert parts[::2] == [("call", "f")] * len(calls)
