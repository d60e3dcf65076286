"""Writes a tool call as the kind of Responses item that its tool has."""

import contextlib

import msgspec

from ekiden_frontend.api.common.chat.builtin_tools import BUILTIN_TOOLS
from ekiden_frontend.api.common.chat.custom_input import CustomInput
from ekiden_frontend.api.common.chat.toolbox import Callee
from ekiden_frontend.http.replies import Json
from ekiden_transport.support.nulls import without_nulls


def call_fields(callee: Callee, arguments: str, is_cut: bool) -> Json:
    """An item's own fields. A call of one of OpenAI's own tools that does not fit its item is a function's."""
    named = without_nulls({"name": callee.name, "namespace": callee.namespace})
    if callee.kind == "custom":
        return {"type": "custom_tool_call", **named, "input": CustomInput().push(arguments, is_last=True)}
    if callee.kind != "function" and not is_cut:
        with contextlib.suppress(msgspec.MsgspecError, RecursionError):
            return {"type": f"{callee.kind}_call"} | _builtin_fields(callee.kind, arguments)
    return {"type": "function_call", **named, "arguments": arguments}


def _builtin_fields(kind: str, arguments: str) -> Json:
    if kind == "tool_search":
        return {"execution": "client", "arguments": msgspec.json.decode(arguments, type=dict)}
    builtin = BUILTIN_TOOLS[kind]
    fields = without_nulls(msgspec.to_builtins(msgspec.json.decode(arguments, type=builtin.arguments)))
    return {builtin.item_field: {"type": "exec"} | fields if kind == "local_shell" else fields}
