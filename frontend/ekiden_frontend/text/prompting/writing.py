"""Writes tools, calls and results as text, for templates that have no place for them."""

import json
from typing import Any

from ekiden_frontend.text.markup import ID, Tags, ToolFormat

Json = dict[str, Any]  # A message, a call or a tool, as templates take it.


def write_tools(tools: list[Json], format: ToolFormat) -> str:
    """Instructions that list the tools, and show how to call one."""
    listed = "\n".join(_to_json(tool.get("function", tool)) for tool in tools)
    example = {"id": "a1b2c3d4e", "function": {"name": "tool_name", "arguments": {"argument_name": "value"}}}
    return (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, reply in this form, and wait for its result:\n{write_calls([example], format)}"
    )


def write_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def write_calls(calls: list[Json], format: ToolFormat) -> str:
    """One turn's calls, as the format's models write them."""
    written = [_write_call(call, number, format) for number, call in enumerate(calls)]
    separator = "\n" if format.separator is None else format.separator
    start = "" if format.may_be_bare and not format.end else format.start
    if format.is_grouped:
        return start + separator.join(written) + format.end
    return separator.join(start + each + format.end for each in written)


def _write_call(call: Json, number: int, format: ToolFormat) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if isinstance(arguments, str):  # They were cut off.
        written = arguments
    elif format.tags and isinstance(arguments, dict):
        written = "".join(_write_tagged(key, value, format.tags) for key, value in arguments.items())
    else:
        written = write_quoted(arguments, format.quote) if format.quote else _to_json(arguments)
    if format.arguments_key:
        return f'{{"name": {_to_json(name)}, "{format.arguments_key}": {written}}}'
    middle = format.middle.replace(ID, str(number) if format.ids == "numbered" else call["id"])
    return f"{format.opener}{name}{middle}{written}{format.closer}"


def _write_tagged(key: str, value: Any, tags: Tags) -> str:
    middle, text = (tags.middle, value) if isinstance(value, str) else (tags.json_middle, _to_json(value))
    return f"{tags.opener}{key}{middle or tags.middle}{tags.padding}{text}{tags.padding}{tags.closer}"


def write_quoted(value: Any, quote: str) -> str:
    """A value with bare keys, in the order of Gemma's template, and with `quote` around its strings."""
    if isinstance(value, dict):
        keys = sorted(value, key=str.lower)
        return "{" + ",".join(f"{key}:{write_quoted(value[key], quote)}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_quoted(each, quote) for each in value) + "]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else _to_json(value)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
