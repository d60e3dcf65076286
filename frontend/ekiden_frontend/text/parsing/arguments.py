"""Turns a call's arguments into JSON as they arrive, for the formats that write them in another way.

Arguments that are cut off give JSON that is cut off, as they do in the formats that write JSON.
"""

import ast
import contextlib
import json
import warnings

from ekiden_frontend.text.markup import Tags, ToolFormat
from ekiden_frontend.text.reader import SPACE, Emit, Reader, Waiting, discard, words_of
from ekiden_frontend.text.schemas import Schema, argument_types, type_of

_MAX_PYTHON_CHARS = 16_384  # Python's parser takes a hundred times a text's size.
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}


def read_tagged(reader: Reader, format: ToolFormat, parameters: Schema, emit: Emit) -> Waiting[None]:
    """Read arguments that each have tags, up to the call's closer. `parameters` gives them their types."""
    tags = format.tags
    assert tags is not None
    ends = [each.strip() for each in (format.closer, format.end) if each]
    emit("{")
    separator = ""
    while (yield from reader.until([tags.opener, *ends], discard)):
        if not (yield from reader.accept(tags.opener)):
            emit("}")
            return
        pieces: list[str] = []
        yield from reader.until([words_of(tags.middle)[0], *ends], pieces.append)
        key = "".join(pieces).strip()
        if (yield from reader.accept_marks(tags.middle)):
            types = {"string"} if tags.json_middle else argument_types(parameters, key)
        elif tags.json_middle and (yield from reader.accept_marks(tags.json_middle)):
            types = set()
        else:
            continue
        emit(f"{separator}{_quoted(key)}: ")
        separator = ", "
        if types == {"string"}:  # It may be a whole file, so it is streamed.
            emit('"')
            if (yield from _read_value(reader, tags, ends, _escaping(emit))):
                emit('"')
        else:
            pieces = []
            if (yield from _read_value(reader, tags, ends, pieces.append)):
                emit(_typed("".join(pieces), types))


def _read_value(reader: Reader, tags: Tags, ends: list[str], emit: Emit) -> Waiting[bool]:
    """Emit a bare value and consume its closer. Return whether it was complete.

    Nothing in a value is escaped, so a closer counts only if what follows it could follow an argument.
    """
    closer = tags.closer.strip()
    yield from reader.accept(tags.padding, after="")
    while (yield from reader.until([closer, ends[0]], emit)):
        space = yield from reader.take_run(f"[{SPACE}]")
        start = reader.position
        is_closed = yield from reader.accept(closer)
        end = reader.position
        is_over = is_closed and (yield from reader.sees(tags.opener, *ends))
        if is_over or (yield from _is_cut(reader, [tags.opener, "".join(ends)])):
            reader.position = end
            emit(space.removesuffix(tags.padding))
            return True
        reader.position = start
        emit(space + reader.take_to(start + 1))
    return False


def _is_cut(reader: Reader, texts: list[str]) -> Waiting[bool]:
    """Whether the rest of the reply is one of `texts`, or the start of one."""
    start = reader.position
    for text in texts:
        if (yield from reader.accept_marks(text, may_be_cut=True)):
            yield from reader.skip()
            if not (yield from reader.peek()):
                return True
        reader.position = start
    return False


def read_quoted(reader: Reader, format: ToolFormat, emit: Emit) -> Waiting[None]:
    """Read an object that has bare keys, and strings between two of the format's quotes."""
    closers: list[str] = []  # For each object and array that is open.
    separator, wants_key = "", False
    while True:
        yield from reader.skip(SPACE + ",:")
        char = yield from reader.peek()
        if not char:
            return
        is_abandoned = char == format.end[0] and (yield from reader.sees(format.end))
        if is_abandoned or char in "}]":
            reader.position += not is_abandoned
            emit(("null" if closers[-1] == "}" and not wants_key else "") + closers.pop())
            if not closers:
                return
        elif wants_key:
            emit(separator)
            if not (yield from _read_string(reader, format.quote, emit)):
                emit(_quoted((yield from _read_word(reader, ":,}"))))
            emit(": ")
            separator, wants_key = "", False
            continue
        elif char in "{[":
            emit(separator + reader.take_to(reader.position + 1))
            closers.append("}" if char == "{" else "]")
            separator, wants_key = "", char == "{"
            continue
        else:
            emit(separator)
            if not (yield from _read_string(reader, format.quote, emit)):
                emit(_typed((yield from _read_word(reader, r",}\]")), set()))
        separator, wants_key = ", ", closers[-1] == "}"


def _read_string(reader: Reader, quote: str, emit: Emit) -> Waiting[bool]:
    """If a string comes next, emit it as JSON and return True. Models sometimes fall back on JSON's own quotes."""
    if (yield from reader.peek()) == '"':
        yield from reader.json_value(emit)
        return True
    if not (yield from reader.accept(quote)):
        return False
    emit('"')
    if (yield from reader.until([quote], _escaping(emit))):
        _escaping(emit)((yield from reader.take_run(f"[{SPACE}]")))
        yield from reader.accept(quote)
        emit('"')
    return True


def _read_word(reader: Reader, ends: str) -> Waiting[str]:
    """Read at least one character, and then up to a mark or one of the characters in `ends`."""
    first = reader.take_to(reader.position + 1)
    return (first + (yield from reader.take_run(f"[^<{ends}]"))).strip()


def _typed(text: str, types: set[str]) -> str:
    """The JSON for a bare value. It is a string if it reads as nothing else, or as nothing else that `types` has."""
    written = _as_json(text.strip())
    if written is None:
        return _quoted(text)
    found = type_of(json.loads(written))
    fits = found in types or (found == "integer" and "number" in types)
    return _quoted(text) if found == "string" or ("string" in types and not fits) else written


def _as_json(text: str) -> str | None:
    """The JSON of a value that is written as JSON or as Python. None if it is neither."""
    text = _WORDS.get(text.lower(), text)
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=int)  # Which refuses NaN and Infinity.
        return text  # As it was written, which keeps every digit.
    if text.startswith(("[", "{")) and len(text) <= _MAX_PYTHON_CHARS:
        failures = SyntaxError, ValueError, TypeError, MemoryError, RecursionError
        with contextlib.suppress(*failures), warnings.catch_warnings(action="ignore"):
            written = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
            written.encode()  # Refuses lone surrogates.
            return written
    return None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaping(emit: Emit) -> Emit:
    """Emits text as the inside of a JSON string."""
    return lambda text: emit(_quoted(text)[1:-1])
