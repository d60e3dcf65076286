"""Chooses the fewest repairs with which a template writes all of a conversation.

A template may refuse a conversation, or silently lose a part of it, and which it does depends on the turns' roles and
order. So it is tried on an outline: the same turns, with a label for each text. Every label must be in the prompt.
"""

import functools
import itertools
import re
from collections.abc import Collection
from typing import NamedTuple

from ekiden_frontend.text.chat_template import ChatTemplate, RefusalError
from ekiden_frontend.text.markup import ToolFormat
from ekiden_frontend.text.prompting.call_style import CallStyle
from ekiden_frontend.text.prompting.repairs import (
    DRASTIC_REPAIRS,
    INSTRUCTING,
    REPAIRS,
    Chat,
    Repair,
    calls_of,
    complete_tools,
    has_text,
)
from ekiden_frontend.text.prompting.writing import Json

_LABEL = re.compile(r"label\d+x")
_CACHED_SHAPES = 256
_MAX_CACHED_TURNS = 256
_MAX_OUTLINED_CALLS = 3  # Of one turn. More of them show nothing new.


class _TurnShape(NamedTuple):
    """All of a turn that decides whether a template can write it."""

    role: str
    has_text: bool
    has_parts: bool
    has_call_id: bool
    calls: tuple[bool, ...]  # For each, whether its arguments are an object.


class _Shape(NamedTuple):
    turns: tuple[_TurnShape, ...]
    has_tools: bool
    are_tools_complete: bool


class Fitter:
    """Fits conversations to one template. `text_format` is for any calls that have to be written as text."""

    def __init__(self, template: ChatTemplate, style: CallStyle, text_format: ToolFormat) -> None:
        self._template = template
        self._style = style
        self._text_format = text_format
        self._choose_cached = functools.lru_cache(_CACHED_SHAPES)(self._choose)

    def fit(self, messages: list[Json], tools: list[Json]) -> Chat:
        """The conversation as it is, if the template writes all of it, and otherwise with the repairs that it needs."""
        chat = Chat(messages, tools, self._text_format)
        shape = _Shape(_turn_shapes(messages), bool(tools), complete_tools(chat).tools == tools)
        choose = self._choose_cached if len(shape.turns) <= _MAX_CACHED_TURNS else self._choose
        chosen = choose(shape)
        if _ends_with_later_instructions(shape.turns):
            # A template that only counts turns takes this one for the reply, and will refuse any real one. To repair
            # it only then would change the prompt's prefix.
            after_text, after_call = map(choose, _next_shapes(shape))
            chosen |= after_text & after_call
        return self._repair(chat, chosen)

    def flatten(self, messages: list[Json], tools: list[Json]) -> Chat:
        """The conversation with every repair, for a template that refuses something that no outline shows."""
        return self._repair(Chat(messages, tools, self._text_format), REPAIRS)

    def _repair(self, chat: Chat, chosen: Collection[Repair]) -> Chat:
        for repair in REPAIRS:
            if repair in chosen:
                chat = repair(chat)
        return chat.having(self._style.apply(chat.messages))

    def _choose(self, shape: _Shape) -> frozenset[Repair]:
        """Start from every repair, and do without each in turn if the template still writes the whole outline."""
        outline, labels = self._outline(shape)
        if self._shows(self._repair(outline, ()), labels):
            return frozenset()
        chosen = frozenset(REPAIRS)
        fitted = self._repair(outline, chosen)
        if not self._shows(fitted, labels):
            return frozenset()  # It is no ordinary chat template: one that judges only the last turn, say.
        for repair in dict.fromkeys(DRASTIC_REPAIRS + REPAIRS):
            without = self._repair(outline, chosen - {repair})
            if without == fitted or self._shows(without, labels):
                chosen, fitted = chosen - {repair}, without
        return chosen

    def _shows(self, chat: Chat, labels: set[str]) -> bool:
        try:
            text = self._template.render(chat.messages, variables={"tools": chat.tools or None})
        except RefusalError:
            return False
        return labels <= set(_LABEL.findall(text))

    def _outline(self, shape: _Shape) -> tuple[Chat, set[str]]:
        """A conversation of this shape, and the labels that its prompt must have."""
        labels: set[str] = set()

        def label() -> str:
            labels.add(new := f"label{len(labels)}x")
            return new

        messages: list[Json] = []
        open_ids: list[str] = []
        for turn in shape.turns:
            text = ""
            if turn.has_text:  # Many templates leave out the text beside calls on purpose.
                text = "Text" if turn.calls else label()
            message: Json = {"role": turn.role, "content": [{"type": "text", "text": text}] if turn.has_parts else text}
            if turn.calls:
                open_ids = [f"id{len(messages):06}{place}" for place in range(len(turn.calls))]
                functions = [{"name": label(), "arguments": {"a": 1} if is_whole else '{"a'} for is_whole in turn.calls]
                message["tool_calls"] = [
                    {"id": id, "type": "function", "function": function}
                    for id, function in zip(open_ids, functions, strict=True)
                ]
            if turn.has_call_id:
                message["tool_call_id"] = open_ids.pop(0) if open_ids else "unmatched"
            messages.append(message)
        tools = []
        if shape.has_tools:
            parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "Text"}}}
            details = {"description": "Text", "parameters": parameters} if shape.are_tools_complete else {}
            tools = [{"type": "function", "function": {"name": label()} | details}]
        return Chat(messages, tools, self._text_format), labels


def _ends_with_later_instructions(turns: tuple[_TurnShape, ...]) -> bool:
    return any(each.role not in INSTRUCTING for each in turns) and turns[-1].role in INSTRUCTING


def _next_shapes(shape: _Shape) -> list[_Shape]:
    """A conversation as it will next be sent: after a reply in words, and after a call."""
    user = _TurnShape("user", True, shape.turns[-1].has_parts, False, ())
    reply = user._replace(role="assistant")
    call, result = reply._replace(has_text=False, calls=(True,)), user._replace(role="tool", has_call_id=True)
    return [shape._replace(turns=shape.turns + added) for added in ((reply, user), (call, result))]


def _turn_shapes(messages: list[Json]) -> tuple[_TurnShape, ...]:
    """The shapes of a conversation's turns, without long repetitions, so that most conversations share a few."""
    exchanges: list[list[_TurnShape]] = [[]]  # Each is a turn of the assistant's, and all that answers it.
    for message in messages:
        if message["role"] == "assistant":
            exchanges.append([])
        calls = sorted(isinstance(call["function"]["arguments"], dict) for call in calls_of(message))
        has_parts, has_call_id = isinstance(message["content"], list), "tool_call_id" in message
        shape = _TurnShape(message["role"], has_text(message), has_parts, has_call_id, (*calls[:_MAX_OUTLINED_CALLS],))
        if exchanges[-1][-_MAX_OUTLINED_CALLS:] != [shape] * _MAX_OUTLINED_CALLS:
            exchanges[-1].append(shape)
    kept = (each for _, run in itertools.groupby(exchanges) for each in itertools.islice(run, 2))
    return tuple(itertools.chain.from_iterable(kept))
