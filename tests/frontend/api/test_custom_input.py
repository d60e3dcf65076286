"""A custom tool's string, out of the arguments that the model writes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ekiden_frontend.api.common.chat.custom_input import CustomInput


def read(arguments, step):
    reader = CustomInput()
    pieces = [reader.push(arguments[start : start + step]) for start in range(0, len(arguments), step)]
    return "".join(pieces) + reader.push("", is_last=True)


@given(text=st.text(), is_ascii=st.booleans(), step=st.integers(1, 9), cut=st.integers(11, 60))
def test_it_is_the_string_however_it_is_split_and_its_start_if_it_is_cut(text, is_ascii, step, cut):
    arguments = json.dumps({"input": text}, ensure_ascii=is_ascii)
    assert read(arguments, step) == text
    assert text.startswith(read(arguments[:cut], step))
    assert read(arguments[:cut], step) == CustomInput().push(arguments[:cut], is_last=True)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"path": "p", "input": "a"}', "a"),
        ('{"a": 1}', '{"a": 1}'),
        ('{"input": "\\d+\n\\ud800"}', "\\d+\n\\ud800"),
    ],
)
@pytest.mark.parametrize("step", [1, 100])
def test_arguments_that_stray_from_the_schema_lose_nothing(arguments, text, step):
    assert read(arguments, step) == text
