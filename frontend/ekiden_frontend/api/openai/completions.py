"""POST /v1/completions: continuing a text."""

import dataclasses
from typing import Any, Self, TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.body import GenerationBody
from ekiden_frontend.api.common.choices import ChoicesFormat
from ekiden_frontend.api.common.kv_transfer import read_object_with_tickets
from ekiden_frontend.api.common.logprobs import completion_logprobs, vllm_prompt_logprobs
from ekiden_frontend.api.common.received import ReceivedRequest, receive
from ekiden_frontend.api.common.unsupported import MAX_OUTPUT_TOKENS, STOP_SEQUENCES, UNSUPPORTED
from ekiden_frontend.generation.bounds import MAX_CHOICES, Prompts, ShortText
from ekiden_frontend.generation.collected import CollectedChoice
from ekiden_frontend.generation.options import Options
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.pacing import Pacer, paced
from ekiden_frontend.generation.request import PreparedRequest, TokenPrompt
from ekiden_frontend.http.parsing import convert_body, refusals
from ekiden_frontend.http.replies import Json
from ekiden_frontend.service import Service
from ekiden_frontend.text.detokenizer import DecodedText, decode_all
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import TokenLogprobs
from ekiden_transport.protocol.validation import MAX_PROMPT_TOKENS, check_range

MAX_REPEATED_TOKENS = 8 << 20  # Of the prompts, where each choice of the reply repeats its own.
_DEFAULT_MAX_TOKENS = 16
_UNSUPPORTED = (
    UNSUPPORTED | MAX_OUTPUT_TOKENS | STOP_SEQUENCES | refusals(images=([],), output_token_ids=([],), first_choice=(0,))
)
_UNSUPPORTED_IN_VERBS = {name: refusal for name, refusal in _UNSUPPORTED.items() if name != "suffix"}


class CompletionBody(GenerationBody, kw_only=True):
    """One prompt or several to continue."""

    prompt: Prompts
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True
    suffix: ShortText = ""

    def options(self) -> Options:
        options = super().options()
        options["logprobs"] = self.logprobs
        # An echo has logprobs too, but not for MLC's router, which fails on the null that a first token has.
        if self.echo and self.logprobs is not None and not self.speaks_mlc:
            options["prompt_logprobs"] = max(self.logprobs, options.get("prompt_logprobs") or 0)
        return options


B = TypeVar("B", bound=CompletionBody)


async def create_completion(service: Service, request: Request) -> Response:
    """Continue one prompt or several."""
    async with read_object_with_tickets(service, request) as values:
        body = await paced(read_completion, values, CompletionBody)
        received = receive(service, request, body, "cmpl-")
        prepared = await prepare_completion(received, body)
        format = await CompletionFormat.create(received, prepared, body)
        return await format.respond(request)


def read_completion(values: Json, kind: type[B], takes_suffix: bool = False) -> B:
    # The router of the first release sends this. Were it ignored, a stream that it resumed would repeat itself.
    if values.get("return_engine_outputs"):
        raise InvalidRequestError("this server is newer than the `ekiden router` in front of it; upgrade the router")
    return convert_body(values, kind, _UNSUPPORTED_IN_VERBS if takes_suffix else _UNSUPPORTED)


async def prepare_completion(received: ReceivedRequest, body: CompletionBody) -> PreparedRequest:
    service = received.service
    if body.logprobs is not None:
        check_range("logprobs", body.logprobs, 0, service.info.max_logprobs)
    pacer = Pacer()
    given = [] if body.debug.special_request else split_prompts(body.prompt)
    most = min(MAX_CHOICES // max(1, received.options.get("n", 1)), service.info.max_num_queued_reqs)
    if len(given) > max(1, most):
        raise InvalidRequestError(f"prompt has {len(given)} prompts; the limit is {most} with this n", "prompt")
    prompts, num_tokens = [], 0
    for each in given:
        await pacer.pause()
        prompts.append(TokenPrompt(await received.tokenize(each, body.add_special_tokens)))
        num_tokens += len(prompts[-1].token_ids)
        if len(given) > 1 and num_tokens > MAX_PROMPT_TOKENS:  # One prompt is told of the context instead.
            raise InvalidRequestError(f"prompt has more than {MAX_PROMPT_TOKENS} tokens in all", "prompt")
    defaults = service.info.generation_defaults
    if not body.speaks_mlc:  # MLC's clients expect the rest of the context.
        defaults = replace(defaults, max_tokens=_DEFAULT_MAX_TOKENS)
    spec = dataclasses.replace(
        received.spec(prompts, "prompt", defaults),
        repeats_prompt_logprobs=True,
        prompt_logprobs_field="prompt_logprobs" if "prompt_logprobs" in body.sampling_options() else "logprobs",
    )
    return await service.builder.build(spec)


def split_prompts(prompt: str | list[Any], field: str = "prompt") -> list[str | list[int]]:
    """The prompts in a field that holds one or several, as text or as token ids."""
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if kinds <= {int}:
        return [prompt]
    if len(kinds) > 1:
        raise InvalidRequestError(f"{field} must be a string, strings, token ids or lists of token ids", field)
    return list(prompt)


async def _echoes(tokenizer: Tokenizer | None, prepared: PreparedRequest, body: CompletionBody) -> list[DecodedText]:
    """Each prompt as the reply repeats it. Only logprobs need the offsets."""
    token_lists = [each.prompt_token_ids for each in prepared.submits]
    if not body.echo:
        return [DecodedText("", [])] * len(token_lists)
    if tokenizer is None:
        return [DecodedText("", [0] * len(each)) for each in token_lists]
    with_offsets = body.logprobs is not None
    texts = [each for each in split_prompts(body.prompt) if isinstance(each, str)]
    if not texts or body.truncate_prompt_tokens is not None or body.debug.special_request:  # Echo what is really run.
        return await decode_all(tokenizer, token_lists, "prompt", with_offsets)
    return [
        DecodedText(text, await tokenizer.offsets(text, body.add_special_tokens) if with_offsets else [])
        for text in texts
    ]


def _check_repeats(prepared: PreparedRequest, body: CompletionBody) -> None:
    if not (body.echo or body.return_token_ids):
        return
    count = prepared.sampling.n * sum(len(each.prompt_token_ids) for each in prepared.submits)
    if count > MAX_REPEATED_TOKENS:
        name = "echo" if body.echo else "return_token_ids"
        detail = f"prompt tokens * n is {count}, and the limit is {MAX_REPEATED_TOKENS}"
        raise InvalidRequestError(f"{name} asks for too much: {detail}", name)


class CompletionFormat(ChoicesFormat):
    """Writes a completion's reply. Make one with `create`."""

    reply_object = chunk_object = "text_completion"

    def __init__(
        self, received: ReceivedRequest, prepared: PreparedRequest, body: CompletionBody, echoes: list[DecodedText]
    ) -> None:
        super().__init__(received, prepared)
        self._body = body
        self._echoes = echoes
        self._num_prompt_logprobs = body.sampling_options().get("prompt_logprobs")
        self._shows_token_ids = body.return_token_ids or received.service.builder.tokenizer is None

    @classmethod
    async def create(cls, received: ReceivedRequest, prepared: PreparedRequest, body: CompletionBody) -> Self:
        _check_repeats(prepared, body)
        return cls(received, prepared, body, await _echoes(received.service.builder.tokenizer, prepared, body))

    def reply_fields(self, choices: list[CollectedChoice]) -> Json:
        return {"choices": (self._choice(choice.whole(), is_first=True) for choice in choices)}

    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        return [{"choices": [self._choice(output, is_first)]}]

    def _choice(self, output: Output, is_first: bool) -> Json:
        prompt_index = output.index // self.prepared.sampling.n
        prompt, echo = self.prepared.submits[prompt_index].prompt_token_ids, self._echoes[prompt_index]
        choice: Json = {
            "index": output.index,
            "text": (echo.text if is_first else "") + output.text + (self._body.suffix if output.finish_reason else ""),
            "logprobs": None if output.logprobs is None else self._logprobs(output, prompt, echo),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if self._num_prompt_logprobs is not None and output.prompt_logprobs is not None:
            scored = output.prompt_logprobs
            choice["prompt_logprobs"] = vllm_prompt_logprobs(self.tokenizer, scored, self._num_prompt_logprobs)
        if self._shows_token_ids:
            choice |= {"token_ids": output.token_ids, "prompt_token_ids": prompt if is_first else None}
        return choice

    def _logprobs(self, output: Output, prompt: list[int], echo: DecodedText) -> Json:
        token_ids = output.token_ids
        offsets = [len(echo.text) + offset for offset in output.text_offsets]
        echoed: list[TokenLogprobs | None] = []
        if self._body.echo and output.prompt_logprobs is not None:
            token_ids = prompt + token_ids
            offsets = echo.offsets + offsets
            echoed = [None, *output.prompt_logprobs]  # Nothing predicts the first token.
        count = self.prepared.sampling.logprobs or 0
        return completion_logprobs(self.tokenizer, token_ids, offsets, echoed, output.logprobs or (), count)
