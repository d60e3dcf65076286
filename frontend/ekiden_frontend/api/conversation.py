"""The chat path, onto which the Responses and Messages APIs are translated: from messages to an order."""

import asyncio
import contextlib
from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request

from ekiden_frontend.api.options import UNSUPPORTED, GenerationBody
from ekiden_frontend.api.order import Order
from ekiden_frontend.api.tools import ToolChoice, call_id_for_template, plan_calls, with_calls
from ekiden_frontend.replies import Json
from ekiden_frontend.service import Service
from ekiden_frontend.text.markup import THOUGHT_END, THOUGHT_START, ToolFormat
from ekiden_frontend.text.reply_parser import ReplyLayout, Thinking
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.validation import MAX_LOGPROBS, check_range

_INLINE_MESSAGES = 64  # Longer conversations are rendered in a thread, so that streams keep flowing.
UNSUPPORTED_IN_CHAT = UNSUPPORTED | {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template": (),
    "echo": (False,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] = []  # noqa: RUF012 (the template gets them exactly as they were written)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


async def order_chat(service: Service, request: Request, body: ChatBody, id_prefix: str) -> tuple[Order, ReplyLayout]:
    _check(body)
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    order, text = Order(service, request, body, id_prefix), service.text_for("messages")
    format = text.chat_template.tool_format
    calls = plan_calls(body.tools, body.tool_choice, body.parallel_tool_calls, format)
    prompt = await render_chat(service, body)
    thinking = _thinking(prompt, body) if text.chat_template.thinks else "off"

    marks = (*(format.marks if calls else ()), *((THOUGHT_START, THOUGHT_END) if thinking != "off" else ()))
    shown = frozenset(id for id in map(text.tokenizer.special_id, marks) if id is not None)
    order.text = replace(order.text, follows_text=body.continue_final_message, shown_token_ids=shown)
    order.sampling = replace(order.sampling, logprobs=body.top_logprobs if body.logprobs else None)
    try:
        token_ids = await order.tokenize(prompt, body.add_special_tokens)
    except InvalidRequestError as error:
        raise error.renaming({"prompt": "messages"}) from None
    if constraint := with_calls(body.constraint(), calls):
        may_think = thinking == "started" or constraint.answer is None or constraint.answer.is_json
        await order.constrain(replace(constraint, thinking=thinking if may_think else "off"))
    order.add(token_ids, "messages")
    if calls is None:
        return order, ReplyLayout(thinking)
    return order, ReplyLayout(thinking, format, frozenset(each.name for each in calls.functions), not calls.may_repeat)


async def render_chat(service: Service, body: ChatBody) -> str:
    if body.continue_final_message and body.add_generation_prompt:
        raise InvalidRequestError(
            "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
        )
    template = service.text_for("messages").chat_template
    variables: Json = {"tools": body.tools or None, "documents": body.documents}
    if body.reasoning_effort is not None:
        variables |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    variables |= body.chat_template_kwargs or {}

    def render() -> str:
        messages = [_for_template(each, index, template.tool_format) for index, each in enumerate(body.messages)]
        return template.render(messages, body.add_generation_prompt, body.continue_final_message, variables)

    return render() if len(body.messages) + len(body.tools) <= _INLINE_MESSAGES else await asyncio.to_thread(render)


def _check(body: ChatBody) -> None:
    check_range("top_logprobs", body.top_logprobs, 0, MAX_LOGPROBS)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    for name in ("max_completion_tokens", "max_tokens"):
        if (value := getattr(body, name)) is not None and value < 1 and value != -1:
            raise InvalidRequestError(f"{name} must be at least 1, not {value}", name)


def _thinking(prompt: str, body: ChatBody) -> Thinking:
    """Some templates open the thought themselves, and some close an empty one to turn thinking off."""
    if (prompt := prompt.rstrip()).endswith(THOUGHT_START):
        return "started"
    if body.continue_final_message and isinstance(begun := body.messages[-1].content, str):
        return "started" if begun.lstrip().startswith(THOUGHT_START) and THOUGHT_END not in begun else "off"
    return "off" if prompt.endswith(THOUGHT_END) or body.continue_final_message else "possible"


def _for_template(message: Message, index: int, format: ToolFormat) -> Json:
    content = message.content
    if content is None and message.role != "assistant":
        raise InvalidRequestError(f"messages[{index}].content is required", "messages")
    if isinstance(content, list):
        texts = [
            part.refusal if part.type == "refusal" else part.text if part.type == "text" else None for part in content
        ]
        if None in texts:
            raise InvalidRequestError(f"messages[{index}].content: this model takes only text parts", "messages")
        content = "\n".join(map(str, texts))
    fields: Json = msgspec.to_builtins(replace(message, content=content or "", tool_calls=None))
    if reasoning := message.reasoning_content or message.reasoning:
        fields["reasoning_content"] = reasoning
    if message.tool_call_id is not None:
        fields["tool_call_id"] = call_id_for_template(message.tool_call_id, format)
    if message.tool_calls:
        fields["tool_calls"] = [_call_for_template(call, format) for call in message.tool_calls]
    return fields


def _call_for_template(call: ToolCall, format: ToolFormat) -> Json:
    """Templates expect the arguments as an object. Those of a call that was cut short stay text."""
    arguments = call.function.arguments or {}
    with contextlib.suppress(orjson.JSONDecodeError):
        arguments = orjson.loads(arguments) if isinstance(arguments, str) else arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call_id_for_template(call.id or "", format), "type": "function", "function": function}
