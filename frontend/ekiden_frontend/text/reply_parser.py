"""Splits a chat reply into its reasoning, its content and its tool calls, as it arrives."""

import contextlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

import orjson

from ekiden_frontend.text.markup import ARGUMENTS_MARK, CALL_ID_MARK, THOUGHT_END, THOUGHT_START, ToolFormat
from ekiden_frontend.text.reader import ALPHANUMERIC, SPACE, Emit, Reader, Waiting

Kind = Literal["reasoning", "content", "call", "arguments"]
Thinking = Literal["off", "possible", "started"]

MAX_REREAD_CHARS = 32_768


class Part(NamedTuple):
    """A piece of a reply. A `call` is a function's whole name, and `arguments` are a piece of the last call's."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class ReplyLayout:
    """What a reply may hold besides content."""

    thinking: Thinking = "off"
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    has_one_call: bool = False  # Any others are dropped.


class ReplyParser:
    """Parses one reply from the pieces of its text. The result does not depend on how the text is split.

    Text that looks like a call is held until it has a name and arguments. If it never does, it is content, and is
    read again for any calls within it. A reply gets `MAX_REREAD_CHARS` of that, or else one that opened call after call
    and closed none would be read to its end for each.
    """

    def __init__(self, layout: ReplyLayout) -> None:
        self.num_calls = 0
        self.num_thought_chars = 0  # The thought's length with its marks, which is known once it has ended.
        self._layout = layout
        self._reader = Reader()
        self._parts: list[Part] = []
        self._num_reread_chars = 0
        self._content_end = 0  # Text before this place is not read again.
        self._steps = self._parse()

    def push(self, text: str, is_last: bool) -> list[Part]:
        """Add a piece of the reply's text, and return the parts that have become certain."""
        if self._layout.thinking == "off" and self._layout.tool_format is None:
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

    def _parse(self) -> Waiting[None]:
        reader = self._reader
        thinking, format = self._layout.thinking, self._layout.tool_format
        if thinking == "started" or (thinking == "possible" and (yield from reader.accept(THOUGHT_START))):
            yield from reader.skip()
            yield from reader.until(THOUGHT_END, self._emitter("reasoning"))
            yield from reader.accept(THOUGHT_END)
            self.num_thought_chars = reader.position
            yield from reader.skip()
        if format is not None and format.may_be_bare:
            yield from self._object_calls(is_marked=False)
        while (yield from self._content_until(format.opener if format else "")):
            assert format is not None
            start = reader.position
            yield from reader.accept(format.opener)
            after_opener = reader.position
            if not (yield from self._marked_calls(format)):
                reader.position = after_opener
                self._emitter("content")(reader.between(start, after_opener))

    def _content_until(self, opener: str) -> Waiting[bool]:
        """Emit content up to the next opener that may start a call, and return whether there is one."""
        emit = self._emitter("content")
        if self._reader.position < self._content_end:
            emit(self._reader.take_to(self._content_end))
        return self._reader.until(opener, emit)

    def _marked_calls(self, format: ToolFormat) -> Waiting[bool]:
        """Parse the calls that follow an opener, and the closer. Return whether there were any."""
        reader = self._reader
        is_list = yield from reader.accept("[")
        has_calls = yield from self._object_calls(is_marked=True)
        if not has_calls and not is_list:
            has_calls = yield from self._named_call(format)
        if not has_calls:
            return False
        if is_list:
            yield from reader.accept("]")
        if format.closer:
            yield from reader.accept(format.closer, SPACE + "}")  # Small models often close one brace too many.
        yield from reader.skip()
        return True

    def _named_call(self, format: ToolFormat) -> Waiting[bool]:
        """Parse a call that is written as a name and then its arguments. Return whether there was one."""
        reader = self._reader
        yield from reader.skip()
        name = yield from reader.take_run(r"[\w.-]")
        if (yield from reader.accept(CALL_ID_MARK)):
            yield from reader.take_run(ALPHANUMERIC)
        yield from reader.accept(ARGUMENTS_MARK)
        yield from reader.skip()
        if not (name and (format.is_list or format.names_first) and (yield from reader.peek()) == "{"):
            return False
        yield from reader.json_value(self._start_call(name))
        return True

    def _object_calls(self, is_marked: bool) -> Waiting[bool]:
        """Parse as many calls in a row as there are, each a JSON object. Return whether there were any."""
        reader = self._reader
        num_calls_before = self.num_calls
        while True:
            start = reader.position
            has_calls = self.num_calls > num_calls_before
            separators = SPACE + ",;" if has_calls else SPACE
            is_call = (yield from reader.accept("{", separators)) and (yield from self._call(is_marked))
            if not is_call:
                self._num_reread_chars += reader.position - start
                if self._num_reread_chars > MAX_REREAD_CHARS:
                    self._content_end = reader.position
                reader.position = start
                if has_calls:
                    yield from reader.skip()
                return has_calls

    def _call(self, is_marked: bool) -> Waiting[bool]:
        """Parse a JSON object from after its opening brace, and return whether it was a call.

        Without an opener, it is a call only if it names a tool and has arguments.
        """
        reader = self._reader
        name: str | None = None
        arguments: str | None = None
        while True:
            key = yield from self._string()
            if key is None or not (yield from reader.accept(":")):
                break
            yield from reader.skip()
            is_arguments = key in ("arguments", "parameters")
            if key == "name":
                name = yield from self._string()
                if not name or not (is_marked or name in self._layout.tool_names):
                    return False
            elif is_arguments and name and (yield from reader.peek()) == "{":
                closer = self._layout.tool_format.closer if self._layout.tool_format else ""
                yield from reader.json_value(self._start_call(name), closer)
                yield from self._finish_object()
                return True
            else:
                value = yield from self._value()
                if value is None:
                    return False
                if is_arguments:  # They came before the name, or are not an object.
                    arguments = value if value.startswith("{") else _decode_string(value)
                    arguments = arguments or "{}"
            yield from reader.accept(",")
        if not (name and (is_marked or arguments) and (yield from reader.accept("}"))):
            return False
        emit_arguments = self._start_call(name)
        emit_arguments(arguments or "{}")
        return True

    def _start_call(self, name: str) -> Emit:
        """Emit a call's name, and return the function that emits its arguments."""
        self.num_calls += 1
        self._emitter("call")(name)
        return self._emitter("arguments")

    def _finish_object(self) -> Waiting[None]:
        while (yield from self._reader.accept(",")) or (yield from self._reader.accept(":")):
            yield from self._value()
        yield from self._reader.accept("}")

    def _value(self) -> Waiting[str | None]:
        pieces: list[str] = []
        yield from self._reader.skip()
        is_complete = yield from self._reader.json_value(pieces.append)
        return "".join(pieces) if is_complete else None

    def _string(self) -> Waiting[str | None]:
        yield from self._reader.skip()
        if (yield from self._reader.peek()) != '"':
            return None
        value = yield from self._value()
        return None if value is None else _decode_string(value)


def _decode_string(value: str) -> str | None:
    with contextlib.suppress(orjson.JSONDecodeError):
        return str(orjson.loads(value)) if value.startswith('"') else None
    return None


def join_parts(parts: list[Part]) -> list[Part]:
    """Merge neighbouring parts of one kind. Calls stay apart."""
    runs: list[tuple[Kind, list[str]]] = []
    for kind, text in parts:
        if kind == "call" or not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(text)
    return [Part(kind, "".join(pieces)) for kind, pieces in runs]
