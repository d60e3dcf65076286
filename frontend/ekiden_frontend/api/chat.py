"""POST /v1/chat/completions"""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.job import Job, Json
from ekiden_frontend.api.kv_transfer import read_object_with_tickets, with_kv_transfer
from ekiden_frontend.api.logprobs import chat_logprobs, vllm_prompt_logprobs
from ekiden_frontend.api.options import UNSUPPORTED, GenerationBody
from ekiden_frontend.api.parsing import convert_body
from ekiden_frontend.generation import Output
from ekiden_frontend.service import Service
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.validation import MAX_LOGPROBS, check_range

_INLINE_MESSAGES = 64  # Longer conversations are rendered in a thread, so that streams keep flowing.
_UNSUPPORTED = UNSUPPORTED | {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "documents": ([],),
    "chat_template": (),
    "echo": (False,),
    "modalities": (["text"],),
}


class ContentPart(Struct):
    type: str
    text: str | None = None


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def check(self) -> None:
        super().check()
        check_range("top_logprobs", self.top_logprobs, 0, MAX_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false", "continue_final_message"
            )
        for name in ("max_completion_tokens", "max_tokens"):
            if (value := getattr(self, name)) is not None and value < 1 and value != -1:
                raise InvalidRequestError(f"{name} must be at least 1, not {value}", name)


async def create_chat_completion(service: Service, request: Request) -> Response:
    async with read_object_with_tickets(service, request) as values:
        return await _complete(service, request, convert_body(values, ChatBody, _UNSUPPORTED))


async def _complete(service: Service, request: Request, body: ChatBody) -> Response:
    service.check_model(body.model)
    body.check()
    body.max_tokens = body.max_completion_tokens or body.max_tokens
    info, base_id = service.info, body.base_id(request)
    options = body.text_options(follows_text=body.continue_final_message)
    sampling = body.sampling(info, body.top_logprobs if body.logprobs else None)
    try:
        prompt = await _tokenize(service, body)
        submit = body.engine_request(f"chatcmpl-{base_id}", prompt, sampling, info)
    except InvalidRequestError as error:
        error.param = "messages" if error.param == "prompt" else error.param
        raise
    requests = with_kv_transfer(service, body.kv_transfer_params, [submit], body.stream)
    job = Job.start(service, base_id, submit.request_id, requests, options)
    return await job.respond(request, _ChatFormat(service.tokenizer, body, prompt), body.streaming)


async def _tokenize(service: Service, body: ChatBody) -> list[int]:
    def render() -> str:
        messages = [_for_template(message, index) for index, message in enumerate(body.messages)]
        return service.chat_template.render(
            messages, body.add_generation_prompt, body.continue_final_message, body.chat_template_kwargs
        )

    text = render() if len(body.messages) <= _INLINE_MESSAGES else await asyncio.to_thread(render)
    return await service.tokenizer.encode(text, body.add_special_tokens, service.info.max_model_len)


def _for_template(message: Message, index: int) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        raise InvalidRequestError(f"messages[{index}].content is required", "messages")
    if isinstance(content, list):
        if any(part.type != "text" or part.text is None for part in content):
            raise InvalidRequestError(f"messages[{index}].content: this model takes only text parts", "messages")
        content = "\n".join(part.text or "" for part in content)
    fields: dict[str, Any] = msgspec.to_builtins(message)
    return fields | {"content": content or ""}


@dataclass(frozen=True)
class _ChatFormat:
    tokenizer: Tokenizer
    body: ChatBody
    prompt: list[int]

    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def reply_fields(self, outputs: list[Output]) -> Json:
        messages = ({"role": "assistant", "content": output.text, "refusal": None} for output in outputs)
        fields: Json = {"choices": [self._choice(each, "message", next(messages)) for each in outputs]}
        count, logprobs = self.body.prompt_logprobs, outputs[0].prompt_logprobs
        if count is not None and logprobs is not None:
            fields["prompt_logprobs"] = vllm_prompt_logprobs(self.tokenizer, logprobs, count)
        return fields | self._prompt_fields()

    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        chunk = {"choices": [self._choice(output, "delta", {"content": output.text})]}
        if not is_first:
            return [chunk]
        # The role waits for the first token, because benchmarks take any first chunk as that token's time.
        delta = {"role": "assistant", "content": ""}
        role = {"index": output.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return [{"choices": [role]} | self._prompt_fields(), chunk]

    def _prompt_fields(self) -> Json:
        return {"prompt_token_ids": self.prompt} if self.body.return_token_ids else {}

    def _choice(self, output: Output, key: str, message: Json) -> Json:
        choice = {
            "index": output.index,
            key: message,
            "logprobs": None if output.logprobs is None else chat_logprobs(self.tokenizer, output.logprobs),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        return choice | {"token_ids": output.token_ids} if self.body.return_token_ids else choice
