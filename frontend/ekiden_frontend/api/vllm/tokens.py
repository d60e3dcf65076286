"""POST /inference/v1/generate: vLLM's API of tokens in and tokens out."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.body import GenerationBody, RequestId, SamplingFields, StreamOptions
from ekiden_frontend.api.common.choices import ChoicesFormat
from ekiden_frontend.api.common.kv_transfer import KvTransferParams, read_object_with_tickets
from ekiden_frontend.api.common.logprobs import chat_logprobs, token_logprobs, vllm_prompt_logprobs
from ekiden_frontend.api.common.received import ReceivedRequest, receive
from ekiden_frontend.api.common.unsupported import UNSUPPORTED
from ekiden_frontend.generation.bounds import CacheSalt, FreeForm, JsonObject, Name, TokenIds
from ekiden_frontend.generation.collected import CollectedChoice
from ekiden_frontend.generation.options import Options
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.pacing import paced
from ekiden_frontend.generation.request import PreparedRequest, TokenPrompt
from ekiden_frontend.http.parsing import convert_body, refusals
from ekiden_frontend.http.replies import Json
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import SamplingParams
from ekiden_transport.protocol.validation import check_range

_IN_SAMPLING = UNSUPPORTED | refusals(
    "use sampling_params.structured_outputs",
    response_format=({}, {"type": "text"}),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
)
_UNSUPPORTED = (
    _IN_SAMPLING
    | refusals(features=({},), content_parts=([],))
    | refusals(
        "it belongs in sampling_params",
        structured_outputs=({},),
        n_predict=(-1,),
        repeat_penalty=(1,),
        **dict.fromkeys(["json_schema", "grammar", "ebnf", "regex"], ("",)),
    )
)


class TokensSampling(SamplingFields, kw_only=True):
    """How to choose tokens and when to stop."""

    logprobs: int | None = None
    detokenize: bool = True
    extra_args: FreeForm[JsonObject] | None = None


class TokensBody(Struct, kw_only=True):
    """Token ids to continue."""

    token_ids: TokenIds
    sampling_params: TokensSampling
    model: Name | None = None
    request_id: RequestId | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: int = 0
    cache_salt: CacheSalt | None = None
    kv_transfer_params: KvTransferParams | None = None
    return_token_ids: bool = False
    return_weight_versions: bool = False
    output_mode: Literal["tokens", "text"] = "tokens"


class _FlatBody(GenerationBody, kw_only=True):
    """The same request with its sampling fields at the top, as the other routes have them."""

    logprobs: int | None = None

    def options(self) -> Options:
        return super().options() | {"logprobs": self.logprobs}


async def generate(service: Service, request: Request) -> Response:
    """Generate token ids from token ids."""
    async with read_object_with_tickets(service, request) as values:
        if isinstance(given := values.get("sampling_params"), dict):  # Apart, so that an error names its own field.
            values["sampling_params"] = await paced(convert_body, given, TokensSampling, _IN_SAMPLING)
        body = await paced(convert_body, values, TokensBody, _UNSUPPORTED)
        _check(service, body)
        fields = asdict(body) | asdict(body.sampling_params)
        flat = _FlatBody(**{name: value for name, value in fields.items() if name in _FlatBody.__struct_fields__})
        received = receive(service, request, flat, "generate-tokens-")
        # Of the model's own defaults, this API applies only the length.
        defaults = SamplingParams(max_tokens=service.info.generation_defaults.max_tokens)
        prepared = await service.builder.build(received.spec([TokenPrompt(body.token_ids)], "token_ids", defaults))
        return await _TokensFormat(received, prepared, body.output_mode).respond(request)


def _check(service: Service, body: TokensBody) -> None:
    options = body.sampling_params.sampling_options()
    if body.output_mode == "text":
        service.builder.tokenizer_for("output_mode")
    if not body.sampling_params.detokenize and (options.get("stop") or body.output_mode == "text"):
        raise InvalidRequestError("stop strings and text need detokenize to be true", "detokenize")
    if (max_tokens := options.get("max_tokens")) is not None:
        check_range("max_tokens", max_tokens, 1, 2**63 - 1)


class _TokensFormat(ChoicesFormat):
    """Writes the tokens API's reply."""

    def __init__(self, received: ReceivedRequest, prepared: PreparedRequest, mode: str) -> None:
        super().__init__(received, prepared)
        self._mode = mode
        self._owes_prompt = received.body.return_token_ids

    def envelope(self, is_chunk: bool, origin: Json) -> Json:
        head = {"request_id": self.received.reply_id, "output_mode": self._mode, "usage": None}
        if is_chunk:
            return head | {name: value for name, value in origin.items() if name == "weight_version"}
        return head | origin | {"created": self.received.created_s, "kv_transfer_params": None}

    def reply_fields(self, choices: list[CollectedChoice]) -> Json:
        count, scored = self.prepared.sampling.prompt_logprobs, choices[0].prompt_logprobs
        tokenizer = self.tokenizer if self._mode == "text" else None
        prompt_logprobs = None if count is None or scored is None else vllm_prompt_logprobs(tokenizer, scored, count)
        written = (self._choice(choice.whole()) for choice in choices)
        return {"choices": written, "prompt_logprobs": prompt_logprobs} | self._prompt_once()

    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        return [{"choices": [self._choice(output)]} | self._prompt_once()]

    def _prompt_once(self) -> Json:
        if not self._owes_prompt:
            return {}
        self._owes_prompt = False
        return {"prompt_token_ids": self.prepared.submits[0].prompt_token_ids}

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
