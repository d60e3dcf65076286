"""The `--config` files of each release still mean what they meant. No process is started."""

import json
import tomllib

import pytest
import typer
from typer.testing import CliRunner

from ekiden._cli import app
from tests.support.released import RELEASES

COMMANDS_BY_FILE = {"serve.toml": "serve", "engine.toml": "engine", "router.toml": "router", "manual.toml": "serve"}
REPEATED_FLAGS = {"attach", "endpoint-ports", "endpoint-num-gpus"}  # Other lists are separated by commas.


@pytest.fixture
def parse(monkeypatch):
    """Returns the values that a command line gives its command, without running it."""
    parsed = []
    monkeypatch.setattr(typer.core.TyperCommand, "invoke", lambda _, context: parsed.append(context.params))

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.stderr
        return parsed.pop() | {"config": None}

    return run


def as_command_line(settings):
    arguments = []
    for key, value in settings.items():
        name = key.replace("_", "-")
        if name == "model":
            arguments.insert(0, value)
        elif isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif name in REPEATED_FLAGS:
            arguments += [f"--{name}={item}" for item in value]
        elif isinstance(value, list):
            arguments.append(f"--{name}={','.join(map(str, value))}")
        elif isinstance(value, dict):
            arguments.append(f"--{name}={json.dumps(value)}")
        else:
            arguments.append(f"--{name}={value}")
    return arguments


@pytest.mark.parametrize(("name", "command"), COMMANDS_BY_FILE.items())
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_stored_file_sets_what_its_flags_would(parse, release, name, command):
    file = release.stored_files / name
    flags = as_command_line(tomllib.loads(file.read_text()))
    assert parse(command, "--config", file) == parse(command, *flags)
