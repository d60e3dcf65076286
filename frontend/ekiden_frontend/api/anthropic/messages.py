"""POST /v1/messages and /v1/messages/count_tokens: Anthropic's Messages API."""

import contextlib
from collections.abc import AsyncIterator

import orjson
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.anthropic.messages_input import UNSUPPORTED_IN_MESSAGES, CountTokensBody, MessagesBody
from ekiden_frontend.api.vllm.kv_transfer import read_object_with_tickets
from ekiden_frontend.api.vllm.tokenization import tokenize_any_length
from ekiden_frontend.generation.conversation import UNSUPPORTED_IN_CHAT, ChatBody, order_chat, render_chat
from ekiden_frontend.generation.job import Job
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.turn import Block, Change, Turn
from ekiden_frontend.http.errors import anthropic_error_body
from ekiden_frontend.http.parsing import convert_body, read_object
from ekiden_frontend.http.replies import Framing, Json, JsonResponse, named_event
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError, RequestAbortedError, with_field_renamed

_OWN_NAMES = {"stop": "stop_sequences", "response_format": "output_config"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def create_message(service: Service, request: Request) -> Response:
    """Reply to a conversation, in the form of Anthropic's Messages API."""
    async with read_object_with_tickets(service, request) as values:
        try:
            chat = _as_chat(values, MessagesBody)
            order, layout = await order_chat(service, request, chat, "msg_")
        except InvalidRequestError as error:
            raise with_field_renamed(error, _OWN_NAMES) from None
        return await Job.start(order).respond(request, _MessageFormat(Turn(layout)), chat.stream)


async def count_tokens(service: Service, request: Request) -> Response:
    """Count the tokens of a Messages request's prompt."""
    chat = _as_chat(await read_object(request), CountTokensBody)
    service.check_model(chat.model)
    token_ids = await tokenize_any_length(service, (await render_chat(service, chat))[0], chat.add_special_tokens)
    return JsonResponse({"input_tokens": len(token_ids)})


def _as_chat(values: Json, kind: type[CountTokensBody]) -> ChatBody:
    body = convert_body(values, kind, UNSUPPORTED_IN_MESSAGES)
    return convert_body(values | body.as_chat(), ChatBody, UNSUPPORTED_IN_CHAT)


class _MessageFormat:
    framing = Framing(named_event, anthropic_error_body)

    def __init__(self, turn: Turn) -> None:
        self._turn = turn

    def whole(self, job: Job, outputs: list[Output]) -> Json:
        self._turn.add(outputs[0])
        if self._turn.finish_reason == "tool_calls":
            for call in (call for call in self._turn.calls if _parse_input(call.text) is None):
                call.kind = "content"  # A client would otherwise run the tool without its input.
            if all(call.kind == "content" for call in self._turn.calls):
                self._turn.finish_reason = "stop"
        return _message(job) | self._ending() | {"content": [_block(each, each.text) for each in self._turn.blocks]}

    async def chunks(self, job: Job) -> AsyncIterator[Json]:
        async for output, is_first in job.outputs():
            if is_first:
                yield {"type": "message_start", "message": _message(job)}
            for change in self._turn.add(output):
                yield _event(change) | {"index": change.block.index}
        yield {"type": "message_delta", "delta": self._ending(), "usage": _message(job)["usage"]}
        yield {"type": "message_stop"}

    def _ending(self) -> Json:
        if self._turn.finish_reason not in _STOP_REASONS:  # The API has no reason for it.
            raise RequestAbortedError
        if isinstance(matched := self._turn.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": _STOP_REASONS[self._turn.finish_reason], "stop_sequence": None}


def _message(job: Job) -> Json:
    """`input_tokens` is the whole prompt, so that it equals the count and does not depend on the cache."""
    return {
        "id": job.order.reply_id,
        "type": "message",
        "role": "assistant",
        "model": job.order.service.model_name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": job.num_prompt_tokens, "output_tokens": job.num_tokens},
    }


def _block(block: Block, text: str) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _parse_input(text) or {}}


def _parse_input(text: str) -> Json | None:
    with contextlib.suppress(orjson.JSONDecodeError):
        return value if isinstance(value := orjson.loads(text), dict) else None
    return None


def _event(change: Change) -> Json:
    if change.action == "open":
        return {"type": "content_block_start", "content_block": _block(change.block, "")}
    if change.action == "close":
        return {"type": "content_block_stop"}
    type, field = _DELTAS[change.block.kind]
    return {"type": "content_block_delta", "delta": {"type": type, field: change.text}}
