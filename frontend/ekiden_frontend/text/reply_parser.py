"""Splits a chat reply into its reasoning, its content and its tool calls, as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ekiden_frontend.text.markup import CALL, THINK, Thinking, ThoughtFormat, ToolFormat
from ekiden_frontend.text.parsing.calls import MAX_NAME_CHARS, CallParser
from ekiden_frontend.text.parsing.channels import BODY_ENDS, Header, read_header
from ekiden_frontend.text.reader import Emit, Reader, Waiting, discard
from ekiden_frontend.text.schemas import Schema

Kind = Literal["reasoning", "content", "call", "arguments"]


class Part(NamedTuple):
    """A piece of a reply. A `call` is a function's whole name, and `arguments` are a piece of the last call's."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class ReplyLayout:
    """What a reply may hold besides content."""

    thinking: Thinking = "off"
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # The schema of each one's arguments, by its name.
    has_one_call: bool = False  # Any others are dropped.
    thought_format: ThoughtFormat = THINK


class ReplyParser:
    """Parses one reply from the pieces of its text. The result does not depend on how the text is split."""

    def __init__(self, layout: ReplyLayout) -> None:
        self.num_calls = 0
        self.num_thought_chars = 0  # The thought's length with its marks, which is known once it has ended.
        self._layout = layout
        self._is_plain = layout == ReplyLayout()
        self._reader = Reader()
        self._parts: list[Part] = []
        self._steps = self._parse_channels() if layout.thought_format.has_channels else self._parse()

    def push(self, text: str, is_last: bool) -> list[Part]:
        """Add a piece of the reply's text, and return the parts that have become certain."""
        if self._is_plain:
            return [Part("content", text)] if text else []
        self._reader.append(text)
        self._reader.has_ended = is_last
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def _emitter(self, kind: Kind) -> Emit:
        def emit(text: str) -> None:
            is_dropped = kind in ("call", "arguments") and self._layout.has_one_call and self.num_calls > 1
            if text and not is_dropped:
                self._parts.append(Part(kind, text))

        return emit

    def _start_call(self, name: str) -> Emit:
        """Emit a call's name, and return the function that emits its arguments."""
        self.num_calls += 1
        self._emitter("call")(name)
        return self._emitter("arguments")

    def _parse(self) -> Waiting[None]:
        reader, layout = self._reader, self._layout
        thinking, thought = layout.thinking, layout.thought_format
        if thinking == "started" or (thinking == "possible" and (yield from reader.accept(thought.opener))):
            yield from reader.skip()
            yield from reader.until([thought.closer], self._emitter("reasoning"))
            yield from reader.accept(thought.closer)
            self.num_thought_chars = reader.position
            yield from reader.skip()
        emit = self._emitter("content")
        if layout.tool_format is None:
            yield from reader.until([], emit)
        else:
            yield from CallParser(reader, layout.tool_format, layout.tools, emit, self._start_call).read()

    def _parse_channels(self) -> Waiting[None]:
        """Parse a reply that is a series of messages. The prompt may have written the first one's header."""
        reader, thinking = self._reader, self._layout.thinking
        header = (yield from read_header(reader)) if thinking == "possible" else Header(thinking == "started")
        while True:
            name = header.recipient.removeprefix("functions.")
            is_function = name != header.recipient
            if name not in self._layout.tools:
                name = name.partition(" ")[0]  # The rest is the arguments' type, such as `code`.
            is_function = is_function and 0 < len(name) <= MAX_NAME_CHARS
            if self._layout.tool_format and (is_function or name in self._layout.tools):
                emit = self._start_call(name)
                yield from reader.skip()
                if (yield from reader.peek()) == "{":  # Its strings may have the text of a mark.
                    yield from reader.json_value(emit, CALL)
                    emit = discard
            else:
                emit = self._emitter("reasoning" if header.is_thought else "content")
            has_more = yield from reader.until(BODY_ENDS, emit)
            if header.is_thought:
                self.num_thought_chars = reader.position
            if not has_more:
                return
            header = yield from read_header(reader)


def join_parts(parts: list[Part]) -> list[Part]:
    """Merge neighbouring parts of one kind. Calls stay apart."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if kind == "call" or not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [Part(kind, "".join(pieces)) for kind, pieces in runs]
