"""Describes as functions the tools that a client runs, whose schemas only OpenAI's or Anthropic's models know."""

import functools
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct


class _LocalShell(Struct):
    """Run one program, given as its name and its arguments, and return its output."""

    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None
    env: dict[str, str] = {}


class _Shell(Struct):
    """Run shell commands in order, and return their output."""

    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _ApplyPatch(Struct):
    """Create, update or delete one file. Each line of `diff` starts with + to add it, - to remove it, or a space for
    context, and a line of @@ starts each hunk of an update. All the lines of a new file start with +."""

    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


class _Bash(Struct):
    """Run `command` in a shell that lasts from call to call, or `restart` that shell."""

    command: str = ""
    restart: bool = False


class _Editing(Struct):
    """What the editor and the memory have in common."""

    command: str
    path: str = ""
    view_range: list[int] = []
    file_text: str = ""
    old_str: str = ""
    new_str: str = ""
    insert_line: int = 0
    insert_text: str = ""


class _Editor(_Editing):
    """Work on the file at `path`: view it or a folder, create it with `file_text`, replace its one `old_str` with
    `new_str`, or insert `insert_text` after `insert_line`."""

    command: Literal["view", "create", "str_replace", "insert"]


class _Memory(_Editing):
    """Keep notes between conversations, in files under /memories: view `path`, create it with `file_text`, replace
    its `old_str` with `new_str`, insert `insert_text` after `insert_line`, delete it, or rename `old_path` to
    `new_path`."""

    command: Literal["view", "create", "str_replace", "insert", "delete", "rename"]
    old_path: str = ""
    new_path: str = ""


class _Wait(Struct):
    """Wait until a tool call that is still running has a result."""

    timeout_seconds: int | None = None


class BuiltinTool(NamedTuple):
    """A tool's arguments, whose docstring is what the model is told, and where a Responses item has them."""

    arguments: type[Struct]
    item_field: str = ""

    @functools.cache  # noqa: B019 (there are only the few below)
    def describe(self) -> tuple[str, dict[str, Any]]:
        """Its description, and the JSON schema of its arguments."""
        [schema] = msgspec.json.schema_components([self.arguments])[1].values()
        parameters = {key: schema[key] for key in ("type", "properties", "required")}
        return " ".join(schema["description"].split()), parameters | {"additionalProperties": False}


# By the tool's type, without the date that Anthropic's have.
BUILTIN_TOOLS = {
    "local_shell": BuiltinTool(_LocalShell, "action"),
    "shell": BuiltinTool(_Shell, "action"),
    "apply_patch": BuiltinTool(_ApplyPatch, "operation"),
    "bash": BuiltinTool(_Bash),
    "text_editor": BuiltinTool(_Editor),
    "memory": BuiltinTool(_Memory),
    "wait": BuiltinTool(_Wait),
}
