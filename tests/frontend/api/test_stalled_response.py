"""A Responses stream may stall at any point, and its keep-alives are then events that change nothing for a client."""

import asyncio
from types import SimpleNamespace

import openai
import orjson
import pytest
from openai._models import construct_type
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent

from ekiden_frontend.api.openai.chat_input import PreparedChat
from ekiden_frontend.api.openai.responses import _ResponseFormat
from ekiden_frontend.api.openai.responses_input import read_responses
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.text.markup import HERMES
from ekiden_frontend.text.reply_parser import ReplyLayout
from ekiden_transport.protocol.messages import SamplingParams
from tests.support.replies import job_with, received_request

SERVICE = SimpleNamespace(info=SimpleNamespace(image_format=None), takes_updates=False)
TOOLS = [{"type": "function", "name": "f"}, {"type": "shell"}]
CALL = '<tool_call>\n{"name": "%s", "arguments": {"commands": ["ls"]}}\n</tool_call>'


async def stream(text, logprobs):
    """The events of a reply that stalls before each of its characters, and those that are keep-alives."""
    body, chat = await read_responses(SERVICE, {"input": "a", "tools": TOOLS})
    received = received_request(SERVICE, chat.body)
    layout = ReplyLayout(tool_format=HERMES, tools={"f": {}, "shell": {}})
    prepared = SimpleNamespace(sampling=SamplingParams(logprobs=logprobs))
    account = SimpleNamespace(overdraw=lambda num_bytes: None)
    format = _ResponseFormat(PreparedChat(received, prepared, layout, chat.history.toolbox), body, account)
    sent, idle = [], []

    async def outputs():
        for piece, reason in [*((char, None) for char in text), ("", "stop")]:
            idle.append(format.framing.keep_alive())
            sent.append(idle[-1])
            fields = {"text": piece, "finish_reason": reason, "token_ids": [], "text_offsets": []}
            yield Output(**dict.fromkeys(Output.__struct_fields__) | fields), False

    async for block in format.chunks(job_with(outputs)):
        sent.append(block)
    return read_events(sent), read_events(idle)


def read_events(blocks):
    return [orjson.loads(line[6:]) for line in b"".join(blocks).splitlines() if line.startswith(b"data: ")]


@pytest.mark.parametrize("logprobs", [None, 0])
def test_every_stall_gets_an_event_that_changes_nothing(logprobs):
    text = "Hello" + CALL % "f" + CALL % "shell"
    events, idle = asyncio.run(stream(text, logprobs))
    assert len(idle) == len(text) + 1
    kinds = {"response.in_progress", "response.output_text.delta", "response.function_call_arguments.delta"}
    assert {event["type"] for event in idle} == kinds | {"keepalive"}
    assert not any(event.get("delta") for event in idle)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    client = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    seen = [
        seen for each in events for seen in client.handle_event(construct_type(type_=ResponseStreamEvent, value=each))
    ]
    assert [each.snapshot for each in seen if each.type == "response.output_text.delta"][-1] == "Hello"
    assert [item.type for item in seen[-1].response.output] == ["message", "function_call", "shell_call"]
