"""The chat path, onto which the Responses and Messages APIs are translated: from messages to an order."""

import asyncio
import contextlib
from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request

from ekiden_frontend.generation.options import UNSUPPORTED, GenerationBody
from ekiden_frontend.generation.request import Order
from ekiden_frontend.generation.tools import ToolChoice, call_id_for_template, plan_calls, with_calls
from ekiden_frontend.http.replies import Json
from ekiden_frontend.images.reader import expand_marks
from ekiden_frontend.service import Service
from ekiden_frontend.text.markup import THOUGHT_END, THOUGHT_START, ToolFormat
from ekiden_frontend.text.reply_parser import ReplyLayout, Thinking
from ekiden_transport.errors import InvalidRequestError, with_field_renamed
from ekiden_transport.protocol.messages import Image
from ekiden_transport.protocol.validation import MAX_LOGPROBS, check_range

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


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class ContentPart(Struct):
    type: str
    image_url: str | ImageUrl | None = None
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
    prompt, images = await render_chat(service, body)
    thinking = _thinking(prompt, body) if text.chat_template.thinks else "off"

    marks = (*(format.marks if calls else ()), *((THOUGHT_START, THOUGHT_END) if thinking != "off" else ()))
    shown = frozenset(id for id in map(text.tokenizer.special_id, marks) if id is not None)
    order.text = replace(order.text, follows_text=body.continue_final_message, shown_token_ids=shown)
    order.sampling = replace(order.sampling, logprobs=body.top_logprobs if body.logprobs else None)
    try:
        token_ids = await order.tokenize(prompt, body.add_special_tokens)
    except InvalidRequestError as error:
        raise with_field_renamed(error, {"prompt": "messages"}) from None
    if constraint := with_calls(body.constraint(), calls):
        may_think = thinking == "started" or constraint.answer is None or constraint.answer.is_json
        await order.constrain(replace(constraint, thinking=thinking if may_think else "off"))
    order.add(token_ids, "messages", images=images)
    if calls is None:
        return order, ReplyLayout(thinking)
    return order, ReplyLayout(thinking, format, frozenset(each.name for each in calls.functions), not calls.may_repeat)


async def render_chat(service: Service, body: ChatBody) -> tuple[str, list[Image]]:
    if body.continue_final_message and body.add_generation_prompt:
        raise InvalidRequestError(
            "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
        )
    template = service.text_for("messages").chat_template
    variables: Json = {"tools": body.tools or None, "documents": body.documents}
    if body.reasoning_effort is not None:
        variables |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    variables |= body.chat_template_kwargs or {}

    parts = (part for each in body.messages if isinstance(each.content, list) for part in each.content)
    urls = [
        ImageUrl(url) if isinstance(url, str) else url
        for url in (part.image_url for part in parts if part.type == "image_url")
        if url
    ]
    pictures = await service.images.read_all([(each.url, each.detail != "low") for each in urls], "messages")
    sees = service.info.image_format is not None

    def render() -> str:
        messages = [_for_template(each, index, template.tool_format, sees) for index, each in enumerate(body.messages)]
        return template.render(messages, body.add_generation_prompt, body.continue_final_message, variables)

    text = render() if len(body.messages) + len(body.tools) <= _INLINE_MESSAGES else await asyncio.to_thread(render)
    return expand_marks(text, pictures, "messages"), [picture.image for picture in pictures]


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


def _for_template(message: Message, index: int, format: ToolFormat, sees_images: bool) -> Json:
    """The templates of models that see take a list of parts, and the others take a string."""
    content = message.content
    if content is None and message.role != "assistant":
        raise InvalidRequestError(f"messages[{index}].content is required", "messages")
    given = content if content and isinstance(content, list) else [ContentPart("text", text=str(content or ""))]
    parts = [_part_for_template(part, index) for part in given]
    fields: Json = msgspec.to_builtins(replace(message, content=None, tool_calls=None))
    fields["content"] = parts if sees_images else "\n".join(part["text"] for part in parts)
    if reasoning := message.reasoning_content or message.reasoning:
        fields["reasoning_content"] = reasoning
    if message.tool_call_id is not None:
        fields["tool_call_id"] = call_id_for_template(message.tool_call_id, format)
    if message.tool_calls:
        fields["tool_calls"] = [_call_for_template(call, format) for call in message.tool_calls]
    return fields


def _part_for_template(part: ContentPart, index: int) -> Json:
    if part.type == "image_url" and part.image_url:
        return {"type": "image"}
    if (text := {"text": part.text, "refusal": part.refusal}.get(part.type)) is None:
        raise InvalidRequestError(f"messages[{index}].content: a part must have text or an image_url", "messages")
    return {"type": "text", "text": text}


def _call_for_template(call: ToolCall, format: ToolFormat) -> Json:
    """Templates expect the arguments as an object. Those of a call that was cut short stay text."""
    arguments = call.function.arguments or {}
    with contextlib.suppress(orjson.JSONDecodeError):
        arguments = orjson.loads(arguments) if isinstance(arguments, str) else arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call_id_for_template(call.id or "", format), "type": "function", "function": function}
