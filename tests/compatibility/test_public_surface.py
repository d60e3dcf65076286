"""The promises that can be read from the code, with no process: names, flags, routes, body fields and messages."""

import inspect

import msgspec
import pytest
import typer

import ekiden
from ekiden._cli import app
from ekiden_frontend.api.routes import make_routes
from ekiden_frontend.generation.options import Options
from ekiden_transport.kv.events import KvEvent
from ekiden_transport.protocol.messages import FromEngine, ToEngine
from tests.compatibility.fields import body_lines
from tests.compatibility.surface import FILE, assert_promises_kept

PUBLIC_ROUTES = [route for route in make_routes(is_debugging=True, takes_updates=True) if route.is_public]
KINDS_READ_FROM_A_SERVER = {"bench", "event", "fingerprint", "metric", "reply"}  # By `test_public_replies.py`.


def python_names():
    for name in ekiden.__all__:
        thing = getattr(ekiden, name)
        yield f"python {name}{parameters_of(thing)}"
        # Of a message, only the fields are promised, and `messages` lists those.
        if inspect.isclass(thing) and thing.__module__ != ekiden.Submit.__module__:
            declared = dict.fromkeys(inspect.get_annotations(thing))
            for attribute, value in (declared | dict(vars(thing))).items():
                if not attribute.startswith("_"):
                    yield f"python {name}.{attribute}{parameters_of(value)}"


def parameters_of(thing):
    if not inspect.isfunction(thing):
        return ""
    return f"({', '.join(name for name in inspect.signature(thing).parameters if name != 'self')})"


def options():
    return [f"option {name}" for name in Options.__annotations__]


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for param in command.params:
            for flag in (*param.opts, *param.secondary_opts):
                if flag.startswith("-"):
                    yield f"flag {name} {flag}"


def routes():
    return [f"route {route.method} {route.path}" for route in PUBLIC_ROUTES]


def bodies():
    for route in PUBLIC_ROUTES:
        if route.body:
            schema = msgspec.json.schema(route.body)
            yield from body_lines(route.path, schema, schema["$defs"])


def messages():
    """Whatever crosses ZeroMQ between an engine and a client or a subscriber, under its names on the wire."""
    for part in parts_of(msgspec.inspect.type_info(ToEngine | FromEngine | KvEvent)):
        if isinstance(part, msgspec.inspect.StructType):
            yield from message_lines(part)


def message_lines(struct):
    name = struct.cls.__name__
    if struct.tag:
        yield f"message {name}.{struct.tag_field}={struct.tag}"
    is_sent_as_array = struct.array_like or issubclass(struct.cls, KvEvent)
    for position, field in enumerate(struct.fields):
        yield f"message {name}.{field.encode_name}"
        if is_sent_as_array:
            yield f"message {name}[{position}] {field.encode_name}"
        for part in getattr(field.type, "types", [field.type]):
            if isinstance(part, msgspec.inspect.LiteralType):
                yield from (f"message {name}.{field.encode_name}={value}" for value in part.values)


def parts_of(kind):
    """A type as `msgspec.inspect` describes it, and every type inside it."""
    yield kind
    inner = [field.type for field in getattr(kind, "fields", ())]
    inner += [*getattr(kind, "types", ()), *getattr(kind, "item_types", ())]
    inner += [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
    for each in inner:
        yield from parts_of(each)


READERS = {
    "body": bodies,
    "flag": flags,
    "message": messages,
    "option": options,
    "python": python_names,
    "route": routes,
}


@pytest.mark.parametrize("kind", READERS)
def test_the_code_offers_what_has_been_promised(kind):
    assert_promises_kept(kind, READERS[kind]())


def test_the_file_is_sorted_and_some_test_reads_each_kind_of_line():
    lines = FILE.read_text().splitlines()
    assert lines == sorted(set(lines))
    assert {line.split()[0] for line in lines} <= READERS.keys() | KINDS_READ_FROM_A_SERVER
