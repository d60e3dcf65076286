"""Builds what engines are sent from what a caller asks for: for every generating route, and the client library."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from ekiden_frontend import budget
from ekiden_frontend.generation.bounds import MAX_TOKENIZED_CHARS, StructuredOutputsField
from ekiden_frontend.generation.fields import convert_fields
from ekiden_frontend.generation.options import Options
from ekiden_frontend.generation.outputs import TextOptions
from ekiden_frontend.generation.pacing import Pacer
from ekiden_frontend.images.reader import ImageReader
from ekiden_frontend.structured.checker import GrammarChecker
from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from ekiden_frontend.text.parsing.thoughts import ExpectedThought
from ekiden_frontend.text.stops import check_stop_strings
from ekiden_frontend.text.tokenizer import Tokenizer, Truncation
from ekiden_transport.errors import InvalidRequestError, with_field_renamed
from ekiden_transport.protocol.messages import EngineInfo, Image, SamplingParams, Submit
from ekiden_transport.protocol.validation import (
    accept_prompt,
    accept_request,
    check_all_but_prompt,
    check_prompt_logprobs,
    fit_default_max_tokens,
)
from ekiden_transport.support.nulls import without_nulls

# Each prompt takes a copy of the sampling to its engine. These bound all of a request's copies together.
MAX_COPIED_TOKEN_IDS = 1 << 20
MAX_COPIED_GRAMMAR_CHARS = 32 << 20
_PROMPT_LOGPROB_BYTES = 128


class TokenPrompt(NamedTuple):
    """A prompt's tokens, and the pictures that its image tokens stand for."""

    token_ids: list[int]
    images: Sequence[Image] = ()


@dataclass(frozen=True, kw_only=True)
class RequestSpec:
    """What a caller asks for, in no dialect."""

    prompts: list[TokenPrompt]
    options: Options
    # For the options that are left out. None is the model's own. A `max_tokens` from here gives way to the context.
    defaults: SamplingParams | None = None
    constraint: Constraint | None = None  # In place of the option `structured_outputs`.
    pins_prompt: bool = False
    follows_text: bool = True  # These three are as in `TextOptions`.
    shown_token_ids: frozenset[int] = frozenset()
    thought: ExpectedThought | None = None
    repeats_prompt_logprobs: bool = False  # Whether each choice of the reply has them, and not only the reply.
    prompt_field: str = "prompt"  # What the caller calls these two, for errors.
    prompt_logprobs_field: str = "prompt_logprobs"


@dataclass(frozen=True)
class PreparedRequest:
    """A request that has passed every check: a message for each prompt, and how to turn their tokens into text."""

    submits: list[Submit]
    sampling: SamplingParams  # What the prompts share. Each has its own seed and `max_tokens` filled in.
    text: TextOptions
    constraint_field: str  # What the caller calls its grammar, for errors that the engine finds in it.


class _StructuredOption(Struct):
    """Lets an error in `structured_outputs` name that field."""

    structured_outputs: StructuredOutputsField | None = None


class RequestBuilder:
    """Prepares requests for one model. `why_no_tokenizer` ends the error for text, if there is no tokenizer."""

    def __init__(
        self,
        info: EngineInfo,
        tokenizer: Tokenizer | None,
        why_no_tokenizer: str,
        allowed_media_domains: str | None = None,
    ) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.images = ImageReader(info, allowed_media_domains)
        self._grammars = GrammarChecker(tokenizer.files if tokenizer else {}, info)
        self._why_no_tokenizer = why_no_tokenizer

    async def close(self) -> None:
        """Stop the processes that check grammars and decode images."""
        await self._grammars.close()
        await asyncio.to_thread(self.images.close)

    def tokenizer_for(self, field: str) -> Tokenizer:
        """The tokenizer, or else an error that names the field that needed it."""
        if self.tokenizer is None:
            raise InvalidRequestError(f"{field} needs a tokenizer, and {self._why_no_tokenizer}", field)
        return self.tokenizer

    async def tokenize(self, text: str, add_special_tokens: bool, truncation: Truncation | None = None) -> list[int]:
        """A prompt's tokens. A text that cannot possibly fit the context is refused before it is tokenized."""
        return await self.tokenizer_for("prompt").encode(text, add_special_tokens, self.info.max_model_len, truncation)

    async def tokenize_any_length(self, text: str, add_special_tokens: bool) -> list[int]:
        """The tokens of a text, for callers who count them to learn whether it fits."""
        if len(text) > MAX_TOKENIZED_CHARS:
            raise InvalidRequestError(f"the prompt has more than {MAX_TOKENIZED_CHARS} characters", "prompt")
        return await self.tokenizer_for("prompt").encode(text, add_special_tokens, MAX_TOKENIZED_CHARS)

    async def build(self, spec: RequestSpec) -> PreparedRequest:
        """Fill in the defaults, the grammar and a seed, and check every limit, or raise `InvalidRequestError`."""
        pacer = Pacer()
        constraint = spec.constraint or _constraint_in(spec.options)
        text = self._text_options(spec, constraint)
        sampling = self._sampling_params(spec)
        if constraint is not None:
            sampling = await self._with_grammar(sampling, constraint, len(spec.prompts))
        fields = {"request_id": secrets.token_hex(8), **spec.options, "prompt_token_ids": []}
        shared = replace(convert_fields(fields, Submit), sampling=sampling, pin_prompt=spec.pins_prompt)
        constraint_field = constraint.field if constraint else "grammar"
        await pacer.pause()
        check_all_but_prompt(shared, self.info)
        _check_copies(sampling, len(spec.prompts), constraint_field)
        _check_prompt_logprobs(spec, sampling)
        submits = []
        for prompt in spec.prompts:
            await pacer.pause()
            submits.append(self._accept(shared, prompt, spec))
        return PreparedRequest(submits, sampling, text, constraint_field)

    async def check_forwarded(self, request: Submit, image_files: Sequence[tuple[bytes, bool]]) -> Submit:
        """Check a request that another server has built, and give it its pictures, as `ImageReader` takes them.

        It comes over HTTP, so nothing in it is trusted: a grammar could crash an engine, and a picture with another's
        digest would be served from the cache in its place.
        """
        pictures = await self.images.read_all(image_files, "images")
        request = accept_request(replace(request, images=[picture.image for picture in pictures]), self.info)
        _charge_for_prompt_logprobs(len(request.prompt_token_ids), request.sampling)
        if request.sampling.grammar is None:
            return request
        constraint = Constraint("structured_outputs", StructuredOutputs(grammar=request.sampling.grammar))
        return replace(request, sampling=await self._with_grammar(request.sampling, constraint, num_prompts=1))

    def _text_options(self, spec: RequestSpec, constraint: Constraint | None) -> TextOptions:
        stop = check_stop_strings(spec.options.get("stop"))
        if stop:
            self.tokenizer_for("stop")
        # Where a grammar covers the answer from its start, a leading space is meant, and so is kept.
        is_space_meant = bool(constraint and constraint.answer and constraint.answer.structural_tag is None)
        return replace(
            convert_fields({**spec.options, "stop": stop}, TextOptions),
            follows_text=spec.follows_text or is_space_meant,
            shown_token_ids=spec.shown_token_ids,
            thought=spec.thought,
        )

    def _sampling_params(self, spec: RequestSpec) -> SamplingParams:
        defaults = spec.defaults or self.info.generation_defaults
        sampling = convert_fields(asdict(defaults) | without_nulls(spec.options), SamplingParams)
        if words := spec.options.get("bad_words"):
            spelled = self.tokenizer_for("bad_words").spell_words(list(words))
            sampling = replace(sampling, bad_words_token_ids=(*spelled, *sampling.bad_words_token_ids))
        return sampling

    async def _with_grammar(self, sampling: SamplingParams, constraint: Constraint, num_prompts: int) -> SamplingParams:
        self.tokenizer_for(constraint.field)
        return replace(sampling, grammar=await self._grammars.grammar_for(constraint, num_prompts * sampling.n))

    def _accept(self, shared: Submit, prompt: TokenPrompt, spec: RequestSpec) -> Submit:
        sampling = shared.sampling
        if spec.options.get("max_tokens") is None:
            sampling = fit_default_max_tokens(sampling, len(prompt.token_ids), self.info)
        request = replace(shared, prompt_token_ids=prompt.token_ids, images=list(prompt.images), sampling=sampling)
        try:
            return accept_prompt(request, self.info)
        except InvalidRequestError as error:
            raise with_field_renamed(error, {"prompt": spec.prompt_field}) from None


def _check_copies(sampling: SamplingParams, num_prompts: int, constraint_field: str) -> None:
    sizes = [
        ("logit_bias", len(sampling.logit_bias), MAX_COPIED_TOKEN_IDS),
        ("allowed_token_ids", len(sampling.allowed_token_ids or ()), MAX_COPIED_TOKEN_IDS),
        ("bad_words", sum(map(len, sampling.bad_words_token_ids)), MAX_COPIED_TOKEN_IDS),
        (constraint_field, len(sampling.grammar or ""), MAX_COPIED_GRAMMAR_CHARS),
    ]
    for name, size, limit in sizes:
        if num_prompts * size > limit:
            detail = f"prompts * its size is {num_prompts * size}, and the limit is {limit}"
            raise InvalidRequestError(f"{name} is too large for {num_prompts} prompts: {detail}", name)


def _check_prompt_logprobs(spec: RequestSpec, sampling: SamplingParams) -> None:
    """Bound those of the whole reply, and charge for them. An engine bounds only each prompt's."""
    num_tokens = sum(len(prompt.token_ids) for prompt in spec.prompts)
    num_copies = sampling.n if spec.repeats_prompt_logprobs else 1
    check_prompt_logprobs(spec.prompt_logprobs_field, num_tokens * num_copies, sampling)
    _charge_for_prompt_logprobs(num_tokens, sampling)


def _charge_for_prompt_logprobs(num_tokens: int, sampling: SamplingParams) -> None:
    if sampling.prompt_logprobs is not None:
        budget.charge(num_tokens * (1 + sampling.prompt_logprobs) * _PROMPT_LOGPROB_BYTES, "its prompt logprobs")


def _constraint_in(options: Options) -> Constraint | None:
    field = "structured_outputs"
    answer = convert_fields({field: options.get("structured_outputs")}, _StructuredOption).structured_outputs
    return Constraint(field, answer) if answer and answer.checked(field) else None
