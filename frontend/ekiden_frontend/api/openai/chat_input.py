"""A chat request, and how it is prepared. The Responses and Messages APIs are first translated into one."""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

from starlette.requests import Request

from ekiden_frontend.api.common.body import UNSUPPORTED, GenerationBody
from ekiden_frontend.api.common.received import ReceivedRequest, receive
from ekiden_frontend.generation.bounds import CONVERSATION_TOTALS, FreeForm, JsonObject, List, Name, NonEmptyList, Tools
from ekiden_frontend.generation.conversation import Conversation, Message
from ekiden_frontend.generation.options import Options
from ekiden_frontend.generation.request import PreparedRequest, TokenPrompt
from ekiden_frontend.generation.tools import ToolChoice, plan_calls
from ekiden_frontend.service import Service
from ekiden_frontend.text.reply_parser import ReplyLayout
from ekiden_transport.errors import InvalidRequestError, with_field_renamed
from ekiden_transport.protocol.validation import MAX_LOGPROBS, check_range

UNSUPPORTED_IN_CHAT = UNSUPPORTED | {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template": (),
    "echo": (False,),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
}


class ChatBody(GenerationBody, kw_only=True):
    """A chat completion request: a conversation to reply to."""

    messages: Annotated[NonEmptyList[Message], CONVERSATION_TOTALS]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Tools[JsonObject] = []  # noqa: RUF012 (the template gets them exactly as they were written)
    tool_choice: FreeForm[Literal["none", "auto", "required"] | ToolChoice] = "auto"
    parallel_tool_calls: bool = True
    documents: FreeForm[List[JsonObject]] | None = None
    reasoning_effort: Name | None = None
    include_reasoning: bool = True
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: FreeForm[JsonObject] | None = None

    def options(self) -> Options:
        options = super().options()
        if self.max_completion_tokens:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        return options

    def conversation(self) -> Conversation:
        variables: dict[str, Any] = {"documents": self.documents}
        if self.reasoning_effort is not None:
            variables |= {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        variables |= self.chat_template_kwargs or {}
        return Conversation(
            self.messages, self.tools, self.add_generation_prompt, self.continue_final_message, variables
        )


class PreparedChat(NamedTuple):
    """A chat request that is ready to run, with how its reply will be laid out."""

    received: ReceivedRequest
    prepared: PreparedRequest
    layout: ReplyLayout


async def prepare_chat(service: Service, request: Request, body: ChatBody, id_prefix: str) -> PreparedChat:
    """Render and tokenize a conversation, work out what its reply may hold, and build its request."""
    _check(body)
    received, conversation = receive(service, request, body, id_prefix), body.conversation()
    calls = plan_calls(body.tools, body.tool_choice, body.parallel_tool_calls, service.chat.prompter.tool_format)
    rendered = await service.chat.render(conversation)
    try:
        token_ids = await received.tokenize(rendered.text, body.add_special_tokens)
    except InvalidRequestError as error:
        raise with_field_renamed(error, {"prompt": "messages"}) from None
    spec = received.spec([TokenPrompt(rendered.spell_out(token_ids), rendered.images)], "messages")
    reply = service.chat.plan_reply(conversation, rendered.text, calls, spec.constraint)
    spec = dataclasses.replace(
        spec,
        constraint=reply.constraint,
        follows_text=body.continue_final_message,
        shown_token_ids=reply.shown_token_ids,
        thought=reply.thought,
    )
    return PreparedChat(received, await service.builder.build(spec), reply.layout)


def _check(body: ChatBody) -> None:
    check_range("top_logprobs", body.top_logprobs, 0, MAX_LOGPROBS)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    for name in ("max_completion_tokens", "max_tokens"):
        value = getattr(body, name)
        if value is not None and value < 1 and value != -1:
            raise InvalidRequestError(f"{name} must be at least 1, not {value}", name)
