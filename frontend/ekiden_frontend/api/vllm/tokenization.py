"""POST /tokenize, /detokenize and the two render routes, which turn an OpenAI request into one of the tokens API."""

import asyncio
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.openai.completions import UNSUPPORTED_IN_COMPLETIONS, CompletionBody, order_completion
from ekiden_frontend.generation.conversation import UNSUPPORTED_IN_CHAT, ChatBody, Message, order_chat, render_chat
from ekiden_frontend.generation.request import Order
from ekiden_frontend.http.parsing import convert_body, read_body, read_object
from ekiden_frontend.http.replies import Json, JsonResponse
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import Submit
from ekiden_transport.protocol.validation import check_token_ids

MAX_TOKENIZED_CHARS = 4 << 20


class TokenizeBody(Struct, kw_only=True):
    """It has a prompt, or else messages."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool = False


class DetokenizeBody(Struct):
    tokens: list[int]
    model: str | None = None


async def tokenize(service: Service, request: Request) -> Response:
    """Tokenize a prompt, or a conversation with its chat template."""
    values = await read_object(request)
    body = convert_body(values, TokenizeBody, {"chat_template": ()})
    service.check_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    text = (await render_chat(service, convert_body(values, ChatBody, {})))[0] if body.prompt is None else body.prompt
    adds_special_tokens = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    token_ids = await tokenize_any_length(service, text, adds_special_tokens)
    names = (
        list(map(service.text_for("prompt").tokenizer.backend.id_to_token, token_ids))
        if body.return_token_strs
        else None
    )
    return JsonResponse(
        {"count": len(token_ids), "max_model_len": service.info.max_model_len, "tokens": token_ids, "token_strs": names}
    )


async def tokenize_any_length(service: Service, text: str, add_special_tokens: bool) -> list[int]:
    """Callers count tokens to learn whether they fit, so the context is no limit here."""
    if len(text) > MAX_TOKENIZED_CHARS:
        raise InvalidRequestError(f"the prompt has more than {MAX_TOKENIZED_CHARS} characters", "prompt")
    return await service.text_for("prompt").tokenizer.encode(text, add_special_tokens, MAX_TOKENIZED_CHARS)


async def detokenize(service: Service, request: Request) -> Response:
    """Turn token ids into text."""
    body = await read_body(request, DetokenizeBody)
    service.check_model(body.model)
    if len(body.tokens) > MAX_TOKENIZED_CHARS:
        raise InvalidRequestError(f"tokens has more than {MAX_TOKENIZED_CHARS} entries", "tokens")
    check_token_ids("tokens", body.tokens, service.info.vocab_size)
    decode = service.text_for("tokens").tokenizer.backend.decode_batch  # This form releases the GIL.
    return JsonResponse({"prompt": (await asyncio.to_thread(decode, [body.tokens], skip_special_tokens=False))[0]})


async def render_completion(service: Service, request: Request) -> Response:
    """Translate a completion into a tokens request for each of its prompts."""
    order = await order_completion(
        service, request, await read_body(request, CompletionBody, UNSUPPORTED_IN_COMPLETIONS)
    )
    return JsonResponse([_rendered(order, each, f"{order.reply_id}-{at}") for at, each in enumerate(order.requests)])


async def render_chat_completion(service: Service, request: Request) -> Response:
    """Translate a chat completion into a tokens request."""
    order, _ = await order_chat(service, request, await read_body(request, ChatBody, UNSUPPORTED_IN_CHAT), "chatcmpl-")
    if order.requests[0].images:
        raise InvalidRequestError("messages has images, which the tokens API cannot carry", "messages")
    return JsonResponse(_rendered(order, order.requests[0], order.reply_id))


def _rendered(order: Order, request: Submit, request_id: str) -> Json:
    """The model's defaults are spelled out, since the tokens API does not apply them."""
    body, params = order.body, asdict(request.sampling)
    grammar = params.pop("grammar")
    params |= {
        "seed": body.seed,
        "stop": order.text.stop,
        "include_stop_str_in_output": body.include_stop_str_in_output,
        "skip_special_tokens": body.skip_special_tokens,
        "structured_outputs": grammar and {"grammar": grammar},
    }
    fields = {
        "request_id": request_id,
        "model": order.service.model_name,
        "token_ids": request.prompt_token_ids,
        "sampling_params": params,
        "stream": body.stream,
        "stream_options": body.stream_options,
        "priority": request.priority,
        "cache_salt": request.cache_salt,
    }
    return dict(to_builtins(fields, str_keys=True))
