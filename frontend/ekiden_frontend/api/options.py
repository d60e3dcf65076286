"""The request fields that completions and chat share, and their translation into an engine request."""

import secrets

from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request

from ekiden_frontend.api.kv_transfer import KvTransferParams
from ekiden_frontend.api.parsing import Unsupported
from ekiden_frontend.generation import TextOptions
from ekiden_frontend.text.stops import check_stop_strings
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.messages import EngineInfo, SamplingParams, Submit
from ekiden_transport.validation import accept_request, fit_default_max_tokens

MAX_REQUEST_ID_CHARS = 256

UNSUPPORTED: Unsupported = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "prompt_embeds": (),
    "response_format": ({"type": "text"}, {"type": "text", "schema": None}, {"type": "text", "json_schema": None}),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "truncate_prompt_tokens": (),
    "return_tokens_as_token_ids": (False,),
}
_SAMPLING_FIELDS = (
    *("n", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "stop_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos", "prompt_logprobs"),
    "allowed_token_ids",
)


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class DebugConfig(Struct):
    """MLC's extension. Its `ignore_eos` turns off every stop, not only the model's own."""

    ignore_eos: bool | None = None
    pinned_system_prompt: bool | None = None
    special_request: str | None = None


class GenerationBody(Struct, kw_only=True):
    """A sampling field that is None takes the model's default."""

    model: str | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: tuple[int, ...] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_logprobs: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    request_id: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    debug_config: DebugConfig | None = None
    kv_transfer_params: KvTransferParams | None = None

    @property
    def ignores_all_stops(self) -> bool:
        return self.debug_config is not None and bool(self.debug_config.ignore_eos)

    @property
    def streaming(self) -> StreamOptions | None:
        return (self.stream_options or StreamOptions()) if self.stream else None

    @property
    def can_stream_prompt_logprobs(self) -> bool:
        return False

    def check(self) -> None:
        if self.stream and self.prompt_logprobs is not None and not self.can_stream_prompt_logprobs:
            raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        for name in ("pinned_system_prompt", "special_request"):
            if getattr(self.debug_config, name, None):
                raise InvalidRequestError(f"debug_config.{name} is not supported", "debug_config")

    def base_id(self, request: Request) -> str:
        return check_id(request.headers.get("x-request-id") or self.request_id or secrets.token_hex(8), "request_id")

    def text_options(self, follows_text: bool) -> TextOptions:
        stop = () if self.ignores_all_stops else check_stop_strings(self.stop)
        return TextOptions(stop, self.include_stop_str_in_output, self.skip_special_tokens, follows_text)

    def sampling(self, info: EngineInfo, logprobs: int | None) -> SamplingParams:
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        if self.ignores_all_stops:
            given |= {"ignore_eos": True, "stop_token_ids": ()}
        return replace(info.generation_defaults, logprobs=logprobs, **given)

    def engine_request(self, request_id: str, prompt: list[int], sampling: SamplingParams, info: EngineInfo) -> Submit:
        """`sampling.max_tokens` is the route's default. A body in MLC's dialect is never refused for its own."""
        if self.max_tokens is not None:
            sampling = replace(sampling, max_tokens=None if self.max_tokens == -1 else self.max_tokens)
        if self.max_tokens is None or self.debug_config is not None:
            sampling = fit_default_max_tokens(sampling, len(prompt), info)
        return accept_request(Submit(request_id, prompt, sampling, self.priority, self.cache_salt), info)


def check_id(id: str, field: str) -> str:
    """An id goes into a response header and the log."""
    if len(id) > MAX_REQUEST_ID_CHARS or not (id.isascii() and id.isprintable() and id == id.strip()):
        raise InvalidRequestError(f"{field} must be at most {MAX_REQUEST_ID_CHARS} printable ASCII characters", field)
    return id
