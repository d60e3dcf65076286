"""POST /v1/completions"""

import asyncio
from typing import Any, NamedTuple, Self

from msgspec import Struct, to_builtins
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.openai.choices import ChoicesFormat
from ekiden_frontend.api.openai.logprobs import completion_logprobs, vllm_prompt_logprobs
from ekiden_frontend.api.vllm.kv_transfer import read_object_with_tickets
from ekiden_frontend.generation.options import UNSUPPORTED, GenerationBody
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.request import Order
from ekiden_frontend.http.parsing import convert_body
from ekiden_frontend.http.replies import Json
from ekiden_frontend.service import Service
from ekiden_frontend.text.detokenizer import Detokenizer
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import SamplingParams, TokenLogprobs
from ekiden_transport.protocol.validation import MAX_LOGPROBS, check_range

MAX_CHOICES = 2048
MAX_PROMPT_LOGPROBS = 1_000_000
_DEFAULT_MAX_TOKENS = 16
_ENGINE_OUTPUT_FIELDS = ("token_ids", "logprobs", "prompt_logprobs", "num_cached_tokens")
UNSUPPORTED_IN_COMPLETIONS = UNSUPPORTED | {"suffix": ("",)}


class EncodedImage(Struct):
    data: bytes
    splits: bool


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: str = ""
    # For `ekiden router`, which needs each output exactly as it was, and resumes choices.
    return_engine_outputs: bool = False
    first_choice: int = 0
    output_token_ids: tuple[int, ...] = ()
    images: tuple[EncodedImage, ...] = ()

    @property
    def can_stream_prompt_logprobs(self) -> bool:
        return self.return_engine_outputs


class _Echo(NamedTuple):
    text: str
    offsets: list[int]


async def create_completion(service: Service, request: Request) -> Response:
    """Continue one prompt or several."""
    async with read_object_with_tickets(service, request) as values:
        body = convert_body(values, CompletionBody, UNSUPPORTED_IN_COMPLETIONS)
        order = await order_completion(service, request, body)
        return await (await CompletionFormat.create(order, body)).respond(request)


async def order_completion(service: Service, request: Request, body: CompletionBody, id: str | None = None) -> Order:
    order = Order(service, request, body, "cmpl-")
    if id is not None:
        order.base_id = order.reply_id = id
    sampling = order.sampling = _sampling(body, replace(order.sampling, logprobs=body.logprobs))
    prompts = split_prompts(body.prompt)
    most = min(MAX_CHOICES // max(1, sampling.n), service.info.max_num_queued_reqs)
    if len(prompts) > max(1, most):
        raise InvalidRequestError(f"prompt has {len(prompts)} prompts; the limit is {most} with this n", "prompt")
    await order.constrain(body.constraint())
    images = await service.images.read_all([(each.data, each.splits) for each in body.images], "images")
    resumed = {"first_choice": body.first_choice, "output_token_ids": list(body.output_token_ids)}
    for prompt in () if body.debug.special_request else prompts:
        token_ids = await order.tokenize(prompt, body.add_special_tokens)
        order.add(token_ids, "prompt", images=[each.image for each in images], **resumed)
        if len(prompts) > 1:
            await asyncio.sleep(0)  # A large batch must not hold up other streams.
    if sampling.prompt_logprobs is not None:  # Each choice repeats its prompt's.
        count = sum(len(each.prompt_token_ids) for each in order.requests) * sampling.n * (1 + sampling.prompt_logprobs)
        if count > MAX_PROMPT_LOGPROBS:
            name = "logprobs" if body.prompt_logprobs is None else "prompt_logprobs"
            detail = f"prompt tokens * n * ({name} + 1) is {count}, and the limit is {MAX_PROMPT_LOGPROBS}"
            raise InvalidRequestError(f"{name} asks for too much: {detail}", name)
    return order


def _sampling(body: CompletionBody, sampling: SamplingParams) -> SamplingParams:
    # MLC's clients expect the rest of the context, and its router fails on the null logprob of a first token.
    if body.debug_config is not None:
        return sampling
    sampling = replace(sampling, max_tokens=_DEFAULT_MAX_TOKENS)
    if body.echo and body.logprobs is not None:
        check_range("logprobs", body.logprobs, 0, MAX_LOGPROBS)
        sampling = replace(sampling, prompt_logprobs=max(body.logprobs, body.prompt_logprobs or 0))
    return sampling


def split_prompts(prompt: str | list[Any], field: str = "prompt") -> list[str | list[int]]:
    kinds = set(map(type, prompt)) if isinstance(prompt, list) else {int}
    if kinds <= {int}:
        return [prompt]
    if len(kinds) > 1:
        raise InvalidRequestError(f"{field} must be a string, strings, token ids or lists of token ids", field)
    return list(prompt)


async def _echo(tokenizer: Tokenizer | None, prompt: str | list[int], body: CompletionBody) -> _Echo:
    if not body.echo or tokenizer is None:
        return _Echo("", [0] * len(prompt) if body.echo else [])
    await asyncio.sleep(0)
    if isinstance(prompt, str):
        return _Echo(prompt, [] if body.logprobs is None else await tokenizer.offsets(prompt, body.add_special_tokens))
    detokenizer = Detokenizer(tokenizer, frozenset(), follows_text=False)
    offsets, pieces = zip(*((detokenizer.offset, detokenizer.push(token_id)) for token_id in prompt), strict=True)
    return _Echo("".join(pieces) + detokenizer.flush(), list(offsets))


class CompletionFormat(ChoicesFormat):
    reply_object = chunk_object = "text_completion"

    def __init__(self, order: Order, body: CompletionBody, echoes: list[_Echo]) -> None:
        super().__init__(order)
        self.body = body
        self.echoes = echoes

    @classmethod
    async def create(cls, order: Order, body: CompletionBody) -> Self:
        prompts = split_prompts(body.prompt)
        if body.truncate_prompt_tokens is not None or body.debug.special_request:
            prompts = [each.prompt_token_ids for each in order.requests]
        return cls(order, body, [await _echo(order.service.tokenizer, prompt, body) for prompt in prompts])

    def reply_fields(self, outputs: list[Output]) -> Json:
        return {"choices": [self._choice(output, is_first=True) for output in outputs]}

    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        return [{"choices": [self._choice(output, is_first)]}]

    def _choice(self, output: Output, is_first: bool) -> Json:
        body, prompt_index = self.body, output.index // self.order.sampling.n
        prompt, echo = self.order.requests[prompt_index].prompt_token_ids, self.echoes[prompt_index]
        choice: Json = {
            "index": output.index,
            "text": (echo.text if is_first else "") + output.text + (body.suffix if output.finish_reason else ""),
            "logprobs": None if output.logprobs is None else self._logprobs(output, prompt, echo),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if body.prompt_logprobs is not None and output.prompt_logprobs is not None:
            choice["prompt_logprobs"] = vllm_prompt_logprobs(
                self.tokenizer, output.prompt_logprobs, body.prompt_logprobs
            )
        if body.return_token_ids or self.order.service.tokenizer is None:
            choice |= {"token_ids": output.token_ids, "prompt_token_ids": prompt if is_first else None}
        if body.return_engine_outputs:
            choice["engine_output"] = to_builtins({name: getattr(output, name) for name in _ENGINE_OUTPUT_FIELDS})
        return choice

    def _logprobs(self, output: Output, prompt: list[int], echo: _Echo) -> Json:
        token_ids, offsets = output.token_ids, [len(echo.text) + offset for offset in output.text_offsets]
        logprobs: list[TokenLogprobs | None] = [*(output.logprobs or ())]
        if self.body.echo and output.prompt_logprobs is not None:
            token_ids, offsets = prompt + token_ids, echo.offsets + offsets
            logprobs[:0] = [
                None,
                *(replace(each, top=each.top[: self.body.logprobs]) for each in output.prompt_logprobs),
            ]
        return completion_logprobs(self.tokenizer, token_ids, logprobs, offsets)
