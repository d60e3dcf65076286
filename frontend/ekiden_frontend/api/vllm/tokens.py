"""POST /inference/v1/generate: vLLM's API of tokens in and tokens out."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.openai.choices import ChoicesFormat
from ekiden_frontend.api.openai.logprobs import chat_logprobs, token_logprobs, vllm_prompt_logprobs
from ekiden_frontend.api.vllm.kv_transfer import KvTransferParams, read_object_with_tickets
from ekiden_frontend.generation.options import UNSUPPORTED, GenerationBody, SamplingFields, StreamOptions
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.request import Order
from ekiden_frontend.http.parsing import Unsupported, convert_body
from ekiden_frontend.http.replies import Json
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import SamplingParams
from ekiden_transport.protocol.validation import check_range

_UNSUPPORTED: Unsupported = {"features": ({},), "content_parts": ([],), "ec_transfer_params": ({},)}
_RETIRED: Unsupported = {f"guided_{kind}": () for kind in ("json", "regex", "choice", "grammar")}
_SHARED_FIELDS = (
    *("model", "request_id", "stream", "stream_options", "priority", "cache_salt"),
    *("kv_transfer_params", "return_token_ids"),
)


class TokensSampling(SamplingFields, kw_only=True):
    logprobs: int | None = None
    detokenize: bool = True
    extra_args: dict[str, Any] | None = None


class TokensBody(Struct, kw_only=True):
    token_ids: list[int]
    sampling_params: TokensSampling
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: int = 0
    cache_salt: str | None = None
    kv_transfer_params: KvTransferParams | None = None
    return_token_ids: bool = False
    output_mode: Literal["tokens", "text"] = "tokens"


async def generate(service: Service, request: Request) -> Response:
    """Generate token ids from token ids."""
    async with read_object_with_tickets(service, request) as values:
        if isinstance(given := values.get("sampling_params"), dict):  # Apart, so that an error names its own field.
            values["sampling_params"] = convert_body(given, TokensSampling, UNSUPPORTED | _RETIRED)
        body = convert_body(values, TokensBody, _UNSUPPORTED | _RETIRED)
        params = body.sampling_params
        if body.output_mode == "text":
            service.text_for("output_mode")
        if not params.detokenize and (params.stop or body.output_mode == "text"):
            raise InvalidRequestError("stop strings and text need detokenize to be true", "detokenize")
        if params.max_tokens is not None:
            check_range("max_tokens", params.max_tokens, 1, 2**63 - 1)

        fields = {name: value for name, value in asdict(params).items() if name in SamplingFields.__struct_fields__}
        flat = GenerationBody(**fields, **{name: getattr(body, name) for name in _SHARED_FIELDS})
        defaults = SamplingParams(max_tokens=service.info.generation_defaults.max_tokens)
        order = Order(service, request, flat, "generate-tokens-", defaults)
        order.sampling = replace(order.sampling, logprobs=params.logprobs)
        await order.constrain(flat.constraint())
        order.add(body.token_ids, "token_ids")
        return await _TokensFormat(order, body.output_mode).respond(request)


class _TokensFormat(ChoicesFormat):
    def __init__(self, order: Order, mode: str) -> None:
        super().__init__(order)
        self._mode = mode
        self._has_sent_prompt = False

    def envelope(self, is_chunk: bool) -> Json:
        head = {"request_id": self.order.reply_id, "output_mode": self._mode, "usage": None}
        whole = {"model": self.order.service.model_name, "created": int(self.order.arrived_s)}
        return head if is_chunk else head | whole | {"kv_transfer_params": None}

    def reply_fields(self, outputs: list[Output]) -> Json:
        count, scored = self.order.sampling.prompt_logprobs, outputs[0].prompt_logprobs
        tokenizer = self.tokenizer if self._mode == "text" else None
        prompt_logprobs = None if count is None or scored is None else vllm_prompt_logprobs(tokenizer, scored, count)
        return {"choices": list(map(self._choice, outputs)), "prompt_logprobs": prompt_logprobs} | self._prompt_once()

    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        return [{"choices": [self._choice(output)]} | self._prompt_once()]

    def _prompt_once(self) -> Json:
        is_due, self._has_sent_prompt = self.order.body.return_token_ids and not self._has_sent_prompt, True
        return {"prompt_token_ids": self.order.requests[0].prompt_token_ids} if is_due else {}

    def _choice(self, output: Output) -> Json:
        logprobs, has_text = None, self._mode == "text"
        if output.logprobs is not None:
            logprobs = chat_logprobs(self.tokenizer, output.logprobs) if has_text else token_logprobs(output.logprobs)
        choice = {
            "index": output.index,
            "token_ids": output.token_ids,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        return choice | {"text": output.text} if has_text else choice
