"""The ways in which a conversation can be reshaped for a template that would refuse it, or lose part of it.

A repair returns a new conversation, and changes only what it is for. All of them together leave plain turns of the
user and the assistant, one after the other, which any template can write.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ekiden_frontend.text.markup import ToolFormat
from ekiden_frontend.text.prompting.writing import Json, write_calls, write_result, write_tools

INSTRUCTING = "system", "developer"


class Chat(NamedTuple):
    """A conversation, with the format for any calls that are written as text."""

    messages: list[Json]
    tools: list[Json]
    format: ToolFormat

    def having(self, messages: list[Json]) -> "Chat":
        return self._replace(messages=messages)


Repair = Callable[[Chat], Chat]


def complete_tools(chat: Chat) -> Chat:
    """Give each tool a description and parameters, which the APIs let it leave out."""

    def complete(function: Json) -> Json:
        blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return function | {name: blank for name, blank in blanks.items() if function.get(name) is None}

    tools = [tool | {"function": complete(tool["function"])} if has_function(tool) else tool for tool in chat.tools]
    return chat._replace(tools=tools)


def wrap_broken_arguments(chat: Chat) -> Chat:
    """Make an object of arguments that are not one, such as those that were cut off."""

    def wrap(arguments: Any) -> Json:
        return arguments if isinstance(arguments, dict) else {"invalid_arguments": arguments}

    return chat.having([with_arguments(message, wrap) for message in chat.messages])


def drop_empty_replies(chat: Chat) -> Chat:
    """Leave out the assistant's turns that say nothing, such as one that was cut off in its thought."""
    said = [each for each in chat.messages if each["role"] != "assistant" or has_text(each) or calls_of(each)]
    return chat.having(said or chat.messages)


def merge_replies(chat: Chat) -> Chat:
    """Make one turn of the assistant's turns in a row."""
    return _merge_runs(chat, "assistant")


def unpaired_as_text(chat: Chat) -> Chat:
    """Write as text the calls that have no results, and the results that follow no call."""
    messages = []
    for turn, results in _with_results(chat.messages):
        is_paired = calls_of(turn) and results
        messages += [turn, *results] if is_paired else _as_text([turn, *results], chat.format)
    return chat.having(messages)


def calls_as_text(chat: Chat) -> Chat:
    """Write each call into the assistant's text, and its result as the user's."""
    return chat.having(_as_text(chat.messages, chat.format))


def split_parallel_calls(chat: Chat) -> Chat:
    """Give each call a turn of its own, followed by its result."""
    messages = []
    for turn, results in _with_results(chat.messages):
        calls = calls_of(turn)
        if len(calls) < 2:
            messages += [turn, *results]
            continue
        places = defaultdict[str, deque[int]](deque)
        for place, call in enumerate(calls):
            places[call["id"]].append(place)
        answers = defaultdict[int, list[Json]](list)
        for place, result in enumerate(results):  # One whose id is no call's keeps its place.
            named = places[result.get("tool_call_id", "")]
            answers[named.popleft() if named else min(place, len(calls) - 1)].append(result)
        for place, call in enumerate(calls):
            own = turn if place == 0 else {"role": "assistant", "content": _like(turn["content"], "")}
            messages += [own | {"tool_calls": [call]}, *answers[place]]
    return chat.having(messages)


def merge_instructions(chat: Chat) -> Chat:
    """Make one turn of the system's and the developer's turns at the start."""
    count = _num_instructions(chat.messages)
    return chat.having([_merged(chat.messages[:count]), *chat.messages[count:]]) if count > 1 else chat


def tools_as_text(chat: Chat) -> Chat:
    """Describe the tools at the end of the system's first turn."""
    if not chat.tools:
        return chat
    first, *rest = chat.messages
    described = {"role": "system", "content": _like(first["content"], write_tools(chat.tools, chat.format))}
    opening = [_merged([first, described])] if first["role"] in INSTRUCTING else [described, first]
    return Chat(opening + rest, [], chat.format)


def later_instructions_as_user(chat: Chat) -> Chat:
    """Have the user say what the system says in mid-conversation. Moving it to the start would change the prefix."""
    count = _num_instructions(chat.messages)
    later = [each | {"role": "user"} if each["role"] in INSTRUCTING else each for each in chat.messages[count:]]
    return chat.having(chat.messages[:count] + later)


def instructions_as_user(chat: Chat) -> Chat:
    """Put the system's opening turns at the start of the user's first."""
    messages = chat.messages
    count = _num_instructions(messages)
    if not count:
        return chat
    if count < len(messages) and messages[count]["role"] == "user":
        count += 1
    return chat.having([_merged(messages[:count]) | {"role": "user"}, *messages[count:]])


def open_with_user(chat: Chat) -> Chat:
    """Add an empty turn of the user's to a conversation that starts without one, as with the assistant's greeting."""
    messages = chat.messages
    count = _num_instructions(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        return chat
    empty = {"role": "user", "content": _like(messages[0]["content"], "")}
    return chat.having([*messages[:count], empty, *messages[count:]])


def merge_user_turns(chat: Chat) -> Chat:
    """Make one turn of the user's turns in a row."""
    return _merge_runs(chat, "user")


def merge_into_results(chat: Chat) -> Chat:
    """Add what the user says straight after a tool's result to that result."""
    runs: list[list[Json]] = []
    for message in chat.messages:
        if message["role"] == "user" and runs and runs[-1][0]["role"] == "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return chat.having(list(map(_merged, runs)))


# In the order in which they are applied.
REPAIRS: tuple[Repair, ...] = (
    *(complete_tools, drop_empty_replies, merge_replies, unpaired_as_text, calls_as_text, wrap_broken_arguments),
    *(split_parallel_calls, merge_instructions, tools_as_text, later_instructions_as_user, instructions_as_user),
    *(open_with_user, merge_user_turns, merge_into_results),
)
# The ones that take a conversation furthest from what its model was trained on, worst first.
DRASTIC_REPAIRS: tuple[Repair, ...] = (
    *(calls_as_text, tools_as_text, instructions_as_user, unpaired_as_text, merge_into_results, open_with_user),
    later_instructions_as_user,
)


def has_function(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("function"), dict)


def calls_of(message: Json) -> list[Json]:
    return message.get("tool_calls") or []


def has_text(message: Json) -> bool:
    """Whether a message has any text or picture."""
    content = message["content"]
    return any(part.get("text", True) for part in content) if isinstance(content, list) else bool(content)


def with_arguments(message: Json, change: Callable[[Any], Any]) -> Json:
    """A message with the arguments of each of its calls changed."""
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in calls_of(message)
    ]
    return message | {"tool_calls": calls} if calls else message


def _num_instructions(messages: list[Json]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda each: each["role"] in INSTRUCTING, messages))


def _with_results(messages: list[Json]) -> Iterator[tuple[Json, list[Json]]]:
    """Each turn, with the tools' results that follow it."""
    starts = [index for index, each in enumerate(messages) if index == 0 or each["role"] != "tool"]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        yield messages[start], messages[start + 1 : end]


def _as_text(messages: list[Json], format: ToolFormat) -> list[Json]:
    written = []
    for are_results, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if are_results:
            written.append(_merged([_result_as_text(each) for each in run]))
            continue
        for message in run:
            if calls := calls_of(message):
                rest = {name: value for name, value in message.items() if name != "tool_calls"}
                message = _merged([rest, {"content": _like(message["content"], write_calls(calls, format))}])
            written.append(message)
    return written


def _result_as_text(result: Json) -> Json:
    content = result["content"]
    if isinstance(content, str):
        return {"role": "user", "content": write_result(content)}
    text = "\n".join(part["text"] for part in content if "text" in part)
    return {"role": "user", "content": _like(content, write_result(text)) + [p for p in content if "text" not in p]}


def _merge_runs(chat: Chat, role: str) -> Chat:
    messages: list[Json] = []
    for is_role, run in itertools.groupby(chat.messages, lambda each: each["role"] == role):
        turns = list(run)
        messages += [_merged(turns)] if is_role else turns
    return chat.having(messages)


def _merged(messages: list[Json]) -> Json:
    """One message with the texts and the calls of several. Its other fields are those of the first that has them."""
    if len(messages) == 1:
        return messages[0]
    merged = {name: value for message in reversed(messages) for name, value in message.items()}
    if calls := [call for message in messages for call in calls_of(message)]:
        merged["tool_calls"] = calls
    contents = [message["content"] for message in messages if has_text(message)] or [messages[0]["content"]]
    if isinstance(contents[0], str):
        return merged | {"content": "\n\n".join(contents)}
    parts: list[Json] = []  # Some templates read only a turn's first part, so neighbouring texts become one.
    for is_text, run in itertools.groupby(itertools.chain(*contents), lambda part: "text" in part):
        alike = list(run)
        parts += _like(parts, "\n\n".join(part["text"] for part in alike)) if is_text else alike
    return merged | {"content": parts}


def _like(content: Any, text: str) -> Any:
    """A text in the same form as `content`, which is a list of parts for a model that sees."""
    return [{"type": "text", "text": text}] if isinstance(content, list) else text
