"""Finds the tool calls in a reply's text, in any `ToolFormat` that has no channels."""

import contextlib
from collections.abc import Callable, Mapping

import orjson

from ekiden_frontend.text.markup import ID, ToolFormat
from ekiden_frontend.text.parsing.arguments import read_quoted, read_tagged
from ekiden_frontend.text.reader import ALPHANUMERIC, SPACE, Emit, Reader, Waiting, words_of
from ekiden_frontend.text.schemas import Schema

StartCall = Callable[[str], Emit]  # Takes a call's name, and returns the function that emits its arguments.

MAX_REREAD_CHARS = 32_768
MAX_NAME_CHARS = 256  # A longer name could not be sent back.


class CallParser:
    """Reads the rest of a reply as content and calls. `tools` has the schema of each tool's arguments.

    Text that looks like a call is held until it has a name and arguments. If it never does, it is content, and is
    read again for any calls within it. A reply gets `MAX_REREAD_CHARS` of that, or else one that opened call after call
    and closed none would be read to its end for each.
    """

    def __init__(
        self, reader: Reader, format: ToolFormat, tools: Mapping[str, Schema], emit_content: Emit, start_call: StartCall
    ) -> None:
        self._reader = reader
        self._format = format
        self._tools = tools
        self._emit_content = emit_content
        self._start_call = start_call
        self._num_reread_chars = 0
        self._content_end = 0  # Text before this place is not read again.

    def read(self) -> Waiting[None]:
        reader, format = self._reader, self._format
        triggers = [format.trigger]
        if format.may_be_bare and format.arguments_key:  # JSON is a call only at the start of a reply.
            yield from self._object_calls(is_marked=False)
        elif format.may_be_bare:
            triggers.append(format.opener)
        while (yield from self._content_until(triggers)):
            start = reader.position
            is_marked = yield from reader.accept(format.trigger)
            after_trigger = reader.position
            for version in format.family:
                if (yield from self._section(version, is_marked)):
                    break
                reader.position = after_trigger
            else:
                if not is_marked:
                    yield from reader.accept(format.opener)
                self._emit_content(reader.between(start, reader.position))

    def _content_until(self, triggers: list[str]) -> Waiting[bool]:
        """Emit content up to the next mark that may start a call, and return whether there is one."""
        if self._reader.position < self._content_end:
            self._emit_content(self._reader.take_to(self._content_end))
        return self._reader.until(triggers, self._emit_content)

    def _section(self, format: ToolFormat, is_marked: bool) -> Waiting[bool]:
        """Parse the calls that follow a trigger, and their end. Return whether there were any."""
        reader = self._reader
        if format.arguments_key:
            is_list = yield from reader.accept("[")
            if not (yield from self._object_calls(is_marked=True)):
                return False
            if is_list:
                yield from reader.accept("]")
            if format.end:
                yield from reader.skip(SPACE + "}")  # Small models often close one brace too many.
        else:
            if not (yield from self._named_call(format, is_marked)):
                return False
            while format.opener and (yield from self._named_call(format, is_marked)):
                pass
        yield from reader.accept_marks(format.end, may_be_cut=True)
        yield from reader.skip()
        return True

    def _named_call(self, format: ToolFormat, is_marked: bool) -> Waiting[bool]:
        """Parse a call that is written as a name and then its arguments. If there is none, consume nothing."""
        reader = self._reader
        start = reader.position
        name = (yield from self._name(format)) if (yield from reader.accept_marks(format.opener)) else ""
        if not (self._may_call(name, is_marked) and (yield from self._reach_arguments(format))):
            reader.position = start
            return False
        emit = self._start_call(name)
        if format.tags:
            yield from read_tagged(reader, format, self._tools.get(name, {}), emit)
        elif format.quote:
            yield from read_quoted(reader, format, emit)
        else:
            yield from reader.json_value(emit, "".join(words_of(format.closer)[:1]))
        yield from reader.accept_marks(format.closer, may_be_cut=True)
        return True

    def _name(self, format: ToolFormat) -> Waiting[str]:
        """Read a function's name. One that has unusual characters is read only if a tool has it."""
        reader = self._reader
        yield from reader.skip()
        start = reader.position
        name = yield from reader.take_run(r"[\w.-]")
        longer = [each for each in self._tools if each.startswith(name) and each != name]
        for each in sorted(longer, key=len, reverse=True):
            if (yield from reader.accept(each[len(name) :], after="")):
                break
        return reader.between(start, reader.position)

    def _may_call(self, name: str, is_marked: bool) -> bool:
        return name in self._tools or (is_marked and 0 < len(name) <= MAX_NAME_CHARS)

    def _reach_arguments(self, format: ToolFormat) -> Waiting[bool]:
        """Read what follows a name, and return whether arguments come next."""
        reader = self._reader
        if format.tags and format.middle.strip():
            return (yield from reader.accept_marks(format.middle))
        if format.tags:
            return (yield from reader.sees(format.tags.opener, format.end))
        for word in words_of(format.middle):  # The brace is proof enough, so any of these may be missing.
            if word == ID:
                yield from reader.take_run(ALPHANUMERIC)
            else:
                yield from reader.accept(word)
        yield from reader.skip()
        return (yield from reader.peek()) == "{"

    def _object_calls(self, is_marked: bool) -> Waiting[bool]:
        """Parse as many calls in a row as there are, each a JSON object. Return whether there were any."""
        reader = self._reader
        has_calls = False
        while True:
            start = reader.position
            separators = SPACE + ",;" if has_calls else SPACE
            is_call = (yield from reader.accept("{", separators)) and (yield from self._object_call(is_marked))
            if not is_call:
                self._num_reread_chars += reader.position - start
                if self._num_reread_chars > MAX_REREAD_CHARS:
                    self._content_end = reader.position
                reader.position = start
                if has_calls:
                    yield from reader.skip()
                return has_calls
            has_calls = True

    def _object_call(self, is_marked: bool) -> Waiting[bool]:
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
                if name is None or not self._may_call(name, is_marked):
                    return False
            elif is_arguments and name and (yield from reader.peek()) == "{":
                yield from reader.json_value(self._start_call(name), self._format.end.strip(SPACE + "]"))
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
