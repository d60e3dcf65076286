"""A request to the Responses API, and the same as a chat request."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ekiden_frontend.generation.bounds import (
    CONVERSATION_TOTALS,
    MAX_ENTRIES,
    Description,
    FreeForm,
    JsonObject,
    List,
    Name,
    ShortText,
    Text,
    Tools,
    Url,
)
from ekiden_frontend.generation.tools import chat_tool
from ekiden_frontend.http.parsing import Unsupported
from ekiden_frontend.http.replies import Json
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.support.nulls import without_nulls

# These need a server that keeps state.
UNSUPPORTED_IN_RESPONSES: Unsupported = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
    "context_management": ([],),
    "truncation": ("disabled",),
    "n": (1,),
}


class Part(Struct):
    """A text or a picture within an item."""

    type: Name
    text: Text | None = None
    refusal: Text | None = None
    image_url: Url | None = None
    detail: Name | None = None


class Item(Struct):
    """One entry of the input: a message, a past call, a call's result or past reasoning."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text | List[Part] | None = None
    name: Name | None = None
    call_id: ShortText | None = None
    arguments: Text | None = None
    output: Text | List[Part] | None = None


class Tool(Struct, omit_defaults=True):
    """A function that the model may call."""

    type: Literal["function"]
    name: Name
    description: Description | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class TextConfig(Struct):
    """The form that the reply's text must have."""

    format: JsonObject | None = None


class Reasoning(Struct):
    """How much the model should think."""

    effort: Name | None = None


class ResponsesBody(Struct, kw_only=True):
    """A request to the Responses API. The chat route's sampling fields are honoured too."""

    input: Annotated[Text | List[Item], CONVERSATION_TOTALS]
    model: Name | None = None
    instructions: Text | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: List[Name] | None = None
    tools: Tools[Tool] | None = None
    tool_choice: FreeForm[Literal["none", "auto", "required"] | Tool] = "auto"
    parallel_tool_calls: bool = True
    text: FreeForm[TextConfig | None] = None
    reasoning: Reasoning | None = None
    metadata: FreeForm[Annotated[dict[Name, ShortText], Meta(max_length=MAX_ENTRIES)]] | None = None
    stream: bool = False

    def as_chat(self) -> Json:
        """The fields of the chat request that means the same."""
        choice = self.tool_choice
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = {
            "messages": [*system, *self._messages()],
            "max_completion_tokens": self.max_output_tokens,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ()),
            "tools": list(map(_chat_tool, self.tools or ())),
            "tool_choice": choice if isinstance(choice, str) else _chat_tool(choice),
            "response_format": self.text and self.text.format,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
        }
        return without_nulls(fields)

    def _messages(self) -> list[Json]:
        """The input as messages. An assistant's reasoning, text and calls are several items, but one message."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        messages: list[Json] = []
        for index, item in enumerate(self.input):
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            elif item.type in ("function_call", "reasoning") or item.role == "assistant":
                _add_to_reply(messages, item)
            elif item.role is None:
                raise InvalidRequestError(f"input[{index}].role is required", "input")
            else:
                messages.append({"role": item.role, "content": _content(item.content)})
        return messages


def _add_to_reply(messages: list[Json], item: Item) -> None:
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (item.type != "function_call" and "content" in last):
        messages.append({"role": "assistant"})
    if item.type == "function_call":
        call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        messages[-1].setdefault("tool_calls", []).append(call)
    elif item.type == "reasoning":
        parts = item.content or ""
        messages[-1]["reasoning"] = parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)
    else:
        messages[-1]["content"] = _content(item.content)


def _content(content: str | list[Part] | None) -> str | list[Json] | None:
    if not isinstance(content, list):
        return content
    return [
        {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        if part.type == "input_image"
        else {"type": "text" if part.type.endswith("text") else part.type, "text": part.text, "refusal": part.refusal}
        for part in content
    ]


def _chat_tool(tool: Tool) -> Json:
    return chat_tool(tool.name, tool.description, tool.parameters, tool.strict)
