"""Whatever is in `public_surface.txt` has been promised to users. Lines may be added, but never changed or removed."""

import inspect
import typing
from pathlib import Path

import msgspec
import typer

import ekiden
from ekiden._cli import app
from ekiden._client.requests import Options
from ekiden_frontend.api.routes import DEBUG_ROUTES, ROUTES
from ekiden_transport.protocol import messages


def python_names():
    for name in ekiden.__all__:
        thing = getattr(ekiden, name)
        yield f"python {name}{parameters_of(thing)}"
        for attribute, value in vars(thing).items() if inspect.isclass(thing) else ():
            if not attribute.startswith("_"):
                yield f"python {name}.{attribute}{parameters_of(value)}"
    yield from (f"option {name}" for name in Options.__annotations__)


def parameters_of(thing):
    if not inspect.isfunction(thing):
        return ""
    return f"({', '.join(name for name in inspect.signature(thing).parameters if name != 'self')})"


def surface():
    yield from python_names()
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for param in command.params for flag in (*param.opts, *param.secondary_opts))
        yield from (f"flag {name} {flag}" for flag in flags if flag.startswith("-"))
    yield from (f"route {route.method} {route.path}" for route in ROUTES + DEBUG_ROUTES)
    values = messages.SamplingParams, messages.TokenOutput, messages.TokenLogprobs, messages.Reservation
    for kind in (*typing.get_args(messages.ToEngine), *typing.get_args(messages.FromEngine), *values, messages.Failure):
        yield from (f"message {kind.__name__}.{field.name}" for field in msgspec.structs.fields(kind))


def test_the_public_surface_is_what_has_been_promised():
    promised = (Path(__file__).parent / "public_surface.txt").read_text().splitlines()
    assert sorted(surface()) == promised
