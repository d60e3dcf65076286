"""A request to Anthropic's Messages API, and the same as a chat request."""

from typing import Annotated, Literal

from msgspec import Struct

from ekiden_frontend.generation.bounds import (
    CONVERSATION_TOTALS,
    Description,
    FreeForm,
    JsonObject,
    List,
    Name,
    NonEmptyList,
    ShortText,
    StopStrings,
    Text,
    Tools,
    Url,
)
from ekiden_frontend.generation.tools import chat_tool
from ekiden_frontend.http.parsing import Unsupported
from ekiden_frontend.http.replies import Json
from ekiden_transport.support.nulls import without_nulls

UNSUPPORTED_IN_MESSAGES: Unsupported = {"container": (), "mcp_servers": ([],), "n": (1,)}

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ImageSource(Struct):
    """A picture, as base64 or by its URL."""

    data: Url | None = None
    url: Url | None = None


class ContentBlock(Struct):
    """A text, a picture, a thought, a tool call or a call's result within a message."""

    type: Name
    source: ImageSource | None = None
    text: Text | None = None
    thinking: Text | None = None
    id: ShortText | None = None
    name: Name | None = None
    input: JsonObject | None = None
    tool_use_id: ShortText | None = None
    content: "Text | List[ContentBlock] | None" = None


class InputMessage(Struct):
    """One turn of a conversation."""

    role: Literal["user", "assistant", "system"]
    content: Text | List[ContentBlock]


class MessagesTool(Struct):
    """A tool that the model may call."""

    name: Name
    input_schema: JsonObject
    description: Description | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    """Whether, and which, tools must be called."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    """Whether the model may think before it answers."""

    type: Name


class OutputConfig(Struct):
    """The form that the reply must have."""

    format: JsonObject | None = None


class CountTokensBody(Struct, kw_only=True):
    """A conversation, with all that goes into its prompt."""

    messages: Annotated[NonEmptyList[InputMessage], CONVERSATION_TOTALS]
    model: Name | None = None
    system: Annotated[Text | List[ContentBlock] | None, CONVERSATION_TOTALS] = None
    tools: Tools[MessagesTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: Thinking | None = None
    output_config: FreeForm[OutputConfig | None] = None
    output_format: FreeForm[JsonObject] | None = None
    stop_sequences: StopStrings | None = None
    chat_template_kwargs: FreeForm[JsonObject] | None = None

    def as_chat(self) -> Json:
        """The fields of the chat request that means the same."""
        messages: list[Json] = [{"role": "system", "content": _content(self.system)}] if self.system else []
        messages += [each for message in self.messages for each in _chat_messages(message)]
        # A final turn of the assistant's is the start of its reply.
        continues = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
        choice = self.tool_choice or MessagesToolChoice()
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        fields = {
            "messages": messages,
            "continue_final_message": continues,
            "add_generation_prompt": not continues,
            "tools": list(map(_chat_tool, self.tools or ())),
            "tool_choice": _CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": (self.output_config and self.output_config.format) or self.output_format,
            "stop": self.stop_sequences,
            "chat_template_kwargs": thinking | (self.chat_template_kwargs or {}),
        }
        return without_nulls(fields)


class MessagesBody(CountTokensBody, kw_only=True):
    """A request to the Messages API. The chat route's sampling fields are honoured too."""

    max_tokens: int
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool = False


def _chat_messages(message: InputMessage) -> list[Json]:
    """One turn as chat's messages, where each tool result is a message of its own."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results: list[Json] = []
    own: Json = {"role": message.role, "content": [], "tool_calls": []}
    thoughts = []
    for block in message.content:
        if block.type == "tool_result":
            results.append(
                {"role": "tool", "tool_call_id": block.tool_use_id, "content": _content(block.content or "")}
            )
        elif block.type == "tool_use":
            own["tool_calls"].append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif block.type in ("thinking", "redacted_thinking"):
            thoughts.append(block.thinking or "")
        else:
            own["content"].append(_part(block))
    own["reasoning"] = "".join(thoughts)
    return results if results and not (own["content"] or own["tool_calls"]) else [*results, own]


def _content(content: str | list[ContentBlock]) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(block: ContentBlock) -> Json:
    if block.type == "image" and block.source:
        return {"type": "image_url", "image_url": block.source.url or f"data:;base64,{block.source.data}"}
    return {"type": block.type, "text": block.text}


def _chat_tool(tool: MessagesTool) -> Json:
    return chat_tool(tool.name, tool.description, tool.input_schema, tool.strict)
