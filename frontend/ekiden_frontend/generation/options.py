"""The options of a request, as callers give them. HTTP bodies and the client library both take their fields from here.

An option that is left out, or is None, takes its default. `RequestBuilder` copies each one to the field of the same
name in `SamplingParams`, `Submit` or `TextOptions`, so no route has to pass a new option along.
"""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from msgspec import Meta


class SamplingOptions(TypedDict, total=False):
    """How to choose tokens and when to stop. Every dialect spells these alike."""

    n: int
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    logit_bias: dict[int, float]
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[Annotated[str, Meta(min_length=1)]]
    bad_words_token_ids: Sequence[Sequence[int]]
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    prompt_logprobs: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool


class Options(SamplingOptions, total=False):
    """Every option: the keywords of the client library. Dialects spell the last few in ways of their own."""

    logprobs: int | None
    structured_outputs: dict[str, Any]
    priority: int
    cache_salt: str | None
    request_id: str
