"""POST /v1/responses: OpenAI's Responses API, without stored state."""

import itertools
from collections.abc import AsyncIterator, Iterator

from msgspec import to_builtins
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.openai.logprobs import chat_logprobs
from ekiden_frontend.api.openai.responses_input import UNSUPPORTED_IN_RESPONSES, ResponsesBody
from ekiden_frontend.api.vllm.kv_transfer import read_object_with_tickets
from ekiden_frontend.generation.conversation import UNSUPPORTED_IN_CHAT, ChatBody, order_chat
from ekiden_frontend.generation.job import Job
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.request import Order
from ekiden_frontend.generation.turn import Block, Change, Turn
from ekiden_frontend.http.errors import error_body
from ekiden_frontend.http.parsing import convert_body
from ekiden_frontend.http.replies import Framing, Json, named_event
from ekiden_frontend.service import Service
from ekiden_frontend.text.reply_parser import ReplyLayout
from ekiden_transport.errors import InvalidRequestError, with_field_renamed

_OWN_NAMES = {"messages": "input", "max_completion_tokens": "max_output_tokens", "response_format": "text"}
_STATUSES = {None: "in_progress", "length": "incomplete", "abort": "cancelled"}
_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


async def create_response(service: Service, request: Request) -> Response:
    """Reply to a conversation, in the form of OpenAI's Responses API."""
    async with read_object_with_tickets(service, request) as values:
        body = convert_body(values, ResponsesBody, UNSUPPORTED_IN_RESPONSES)
        try:
            chat = convert_body(values | body.as_chat(), ChatBody, UNSUPPORTED_IN_CHAT)
            order, layout = await order_chat(service, request, chat, "resp_")
        except InvalidRequestError as error:
            raise with_field_renamed(error, _OWN_NAMES | {"max_tokens": "max_output_tokens"}) from None
        return await Job.start(order).respond(request, _ResponseFormat(order, layout, body), body.stream)


class _ResponseFormat:
    def __init__(self, order: Order, layout: ReplyLayout, body: ResponsesBody) -> None:
        self.framing = Framing(self._numbered_event, _error_event)
        self._order = order
        self._body = body
        self._turn = Turn(layout)
        self._logprobs: list[Json] = []
        self._num_logprobs_sent = 0
        self._serials = itertools.count()

    def whole(self, job: Job, outputs: list[Output]) -> Json:
        self._add(outputs[0])
        return self._response(job)

    async def chunks(self, job: Job) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response(job)}
        async for output, _ in job.outputs():
            for change in self._add(output):
                for name, fields in self._events(change):
                    yield {"type": f"response.{name}", "output_index": change.block.index} | fields
        # OpenAI's client has no final response without this event, so a cut-off one says so in its status.
        yield {"type": "response.completed", "response": self._response(job)}

    def _numbered_event(self, chunk: Json) -> bytes:
        return named_event(chunk | {"sequence_number": next(self._serials)})

    def _add(self, output: Output) -> list[Change]:
        self._logprobs += chat_logprobs(self._order.service.tokenizer, output.logprobs or [])["content"]
        return self._turn.add(output)

    def _events(self, change: Change) -> Iterator[tuple[str, Json]]:
        block, is_call = change.block, change.block.kind == "call"
        place: Json = {"item_id": self._item_id(block)} | ({} if is_call else {"content_index": 0})
        if change.action == "open":
            empty: Json = {"arguments": ""} if is_call else {"content": []}
            yield "output_item.added", {"item": self._item(block) | empty | {"status": "in_progress"}}
            if not is_call:
                yield "content_part.added", place | {"part": self._part(block) | {"text": "", "logprobs": []}}
        elif change.action == "extend":
            logprobs, self._num_logprobs_sent = self._logprobs[self._num_logprobs_sent :], len(self._logprobs)
            yield f"{_TEXT_TYPES[block.kind]}.delta", place | {"delta": change.text, "logprobs": logprobs}
        else:
            whole: Json = {"name": block.name, "arguments": block.text} if is_call else {"text": block.text}
            yield f"{_TEXT_TYPES[block.kind]}.done", place | whole | {"logprobs": []}
            if not is_call:
                yield "content_part.done", place | {"part": self._part(block)}
            yield "output_item.done", {"item": self._item(block)}

    def _item_id(self, block: Block) -> str:
        prefix = {"content": "msg", "reasoning": "rs", "call": "fc"}[block.kind]
        return f"{prefix}_{self._order.base_id}_{block.index}"

    def _part(self, block: Block) -> Json:
        logprobs = self._logprobs[self._turn.num_reasoning_tokens :]
        part: Json = {"type": _TEXT_TYPES[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": logprobs} if block.kind == "content" else part

    def _item(self, block: Block) -> Json:
        is_cut = block is self._turn.blocks[-1] and self._turn.finish_reason in ("length", "abort")
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        own: Json = (
            {"type": "message", "role": "assistant"}
            if block.kind == "content"
            else {"type": "reasoning", "summary": []}
        )
        return item | own | {"content": [self._part(block)]}

    def _response(self, job: Job) -> Json:
        body, sampling, reason = self._body, self._order.sampling, self._turn.finish_reason
        usage = {
            "input_tokens": job.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": job.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": job.num_tokens,
            "output_tokens_details": {"reasoning_tokens": self._turn.num_reasoning_tokens},
            "total_tokens": job.num_prompt_tokens + job.num_tokens,
        }
        return {
            "id": self._order.reply_id,
            "object": "response",
            "created_at": int(self._order.arrived_s),
            "model": self._order.service.model_name,
            "status": _STATUSES.get(reason, "completed"),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "output": list(map(self._item, self._turn.blocks)),
            "usage": usage if reason else None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": to_builtins(body.tools or []),
            "tool_choice": to_builtins(body.tool_choice),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "metadata": body.metadata or {},
            "store": False,
        }


def _error_event(error: Exception) -> Json:
    """The API's own fields, and the `error` object that makes OpenAI's client raise."""
    detail: Json = error_body(error)["error"]
    return detail | {"type": "error", "code": detail["type"], "error": detail}
