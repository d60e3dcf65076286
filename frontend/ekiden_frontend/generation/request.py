"""From a request's body to what the engines are asked for. Every generating route takes this path."""

import secrets
import time
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request

from ekiden_frontend.generation.options import GenerationBody
from ekiden_frontend.generation.outputs import TextOptions
from ekiden_frontend.service import Service
from ekiden_frontend.structured.constraint import Constraint
from ekiden_frontend.text.stops import check_stop_strings
from ekiden_frontend.text.tokenizer import Truncation
from ekiden_transport.errors import InvalidRequestError, with_field_renamed
from ekiden_transport.protocol.messages import SamplingParams, Submit
from ekiden_transport.protocol.validation import accept_request, fit_default_max_tokens

MAX_REQUEST_ID_CHARS = 256

_SAMPLING_FIELDS = set(SamplingParams.__struct_fields__) - {"max_tokens", "logprobs", "grammar"}


class Order:
    """A route makes one, may then adjust `sampling` and `text`, and adds its prompts."""

    def __init__(
        self,
        service: Service,
        request: Request,
        body: GenerationBody,
        id_prefix: str,
        defaults: SamplingParams | None = None,
    ) -> None:
        self.service = service
        self.body = body
        self.arrived_s = time.time()
        self.requests: list[Submit] = []
        self.base_id = check_id(
            request.headers.get("x-request-id") or body.request_id or secrets.token_hex(8), "request_id"
        )
        self.reply_id = id_prefix + self.base_id
        self.engine_id = _read_header(request, "x-data-parallel-rank")
        priority = _read_header(request, "x-vllm-priority")
        self._priority = body.priority if priority is None else priority
        self.constraint_field = "grammar"
        self.is_aborted = False  # Before it has reached the fleet.
        self._check()
        service.orders.add(self)

        stop = () if body.debug.ignore_eos else check_stop_strings(body.stop)
        if stop:
            service.text_for("stop")
        self.text = TextOptions(stop, body.include_stop_str_in_output, body.skip_special_tokens)
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        if body.debug.ignore_eos:
            given |= {"ignore_eos": True, "stop_token_ids": ()}
        if body.bad_words:
            spelled = service.text_for("bad_words").tokenizer.spell_words(body.bad_words)
            given["bad_words_token_ids"] = (*spelled, *(body.bad_words_token_ids or ()))
        self.sampling = replace(defaults or service.info.generation_defaults, **given)

    async def constrain(self, constraint: Constraint | None) -> None:
        if constraint is not None:
            self.service.text_for(constraint.field)
            self.sampling = replace(self.sampling, grammar=await self.service.grammars.grammar_for(constraint))
            self.constraint_field = constraint.field
            if constraint.answer and constraint.answer.structural_tag is None:  # A leading space is then meant.
                self.text = replace(self.text, follows_text=True)

    async def tokenize(self, prompt: str | list[int], add_special_tokens: bool = True) -> list[int]:
        start_s, truncation = time.time(), self._truncation()
        if isinstance(prompt, list):
            return truncation.apply(prompt) if truncation else prompt
        tokenizer = self.service.text_for("prompt").tokenizer
        token_ids = await tokenizer.encode(prompt, add_special_tokens, self.service.info.max_model_len, truncation)
        self.service.trace(self.reply_id, "tokenization", start_s)
        return token_ids

    def add(self, prompt: list[int], field: str = "prompt", **more: Any) -> None:
        """`sampling.max_tokens` is the route's default. A body in MLC's dialect is never refused for its own."""
        body, sampling, info = self.body, self.sampling, self.service.info
        if body.max_tokens is not None:
            sampling = replace(sampling, max_tokens=None if body.max_tokens == -1 else body.max_tokens)
        if body.max_tokens is None or body.debug_config is not None:
            sampling = fit_default_max_tokens(sampling, len(prompt), info)
        pins = bool(body.debug.pinned_system_prompt)
        request = Submit(self.reply_id, prompt, sampling, self._priority, body.cache_salt, pin_prompt=pins, **more)
        try:
            self.requests.append(accept_request(request, info))
        except InvalidRequestError as error:
            raise with_field_renamed(error, {"prompt": field}) from None

    def _check(self) -> None:
        body, service = self.body, self.service
        service.check_model(body.model)
        if service.info.embedding_size:
            raise InvalidRequestError(f"model {service.model_name} gives embeddings, and does not generate", "model")
        if body.stream and body.prompt_logprobs is not None and not body.can_stream_prompt_logprobs:
            raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        for name in ("pinned_system_prompt", "special_request"):
            if getattr(body.debug, name) and not service.is_debugging:
                raise InvalidRequestError(f"debug_config.{name} needs --enable-debug", "debug_config")
        if self.engine_id is not None and service.fleet.find(self.engine_id) is None:
            raise InvalidRequestError(f"x-data-parallel-rank must be an engine's id, not {self.engine_id}")

    def _truncation(self) -> Truncation | None:
        if (count := self.body.truncate_prompt_tokens) is None:
            return None
        limit = self.service.info.max_model_len
        if count == -1:
            count = max(1, limit - max(1, self.body.max_tokens or 1))
        elif not 0 < count <= limit:
            name = "truncate_prompt_tokens"
            raise InvalidRequestError(f"{name} must be -1, or between 1 and {limit}, not {count}", name)
        return Truncation(count, self.body.truncation_side)


def check_id(id: str, field: str) -> str:
    """An id goes into a response header and the log."""
    if not is_valid_id(id):
        raise InvalidRequestError(f"{field} must be at most {MAX_REQUEST_ID_CHARS} printable ASCII characters", field)
    return id


def is_valid_id(id: str) -> bool:
    return 0 < len(id) <= MAX_REQUEST_ID_CHARS and id.isascii() and id.isprintable() and id == id.strip()


def _read_header(request: Request, name: str) -> int | None:
    try:
        return int(request.headers[name]) if name in request.headers else None
    except ValueError:
        raise InvalidRequestError(f"the header {name} must be an integer") from None
