"""The options of a request, as callers give them. HTTP bodies and the client library both take their fields from here.

An option that is left out, or is None, takes its default. `RequestBuilder` copies each one to the field of the same
name in `SamplingParams`, `Submit` or `TextOptions`, so no route has to pass a new option along.
"""

from typing import TypedDict

from ekiden_frontend.generation.bounds import (
    AllowedTokenIds,
    BadWords,
    BadWordsTokenIds,
    CacheSalt,
    FreeForm,
    JsonObject,
    LogitBias,
    Name,
    StopString,
    StopStrings,
    StopTokenIds,
)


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
    logit_bias: LogitBias
    allowed_token_ids: AllowedTokenIds
    bad_words: BadWords
    bad_words_token_ids: BadWordsTokenIds
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    prompt_logprobs: int | None
    stop: StopString | StopStrings
    stop_token_ids: StopTokenIds
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool


class Options(SamplingOptions, total=False):
    """Every option: the keywords of the client library. Dialects spell the last few in ways of their own."""

    logprobs: int | None
    structured_outputs: FreeForm[JsonObject]
    priority: int
    cache_salt: CacheSalt | None
    request_id: Name
    adapter: Name | None  # A digest, from `load_adapter`. Over HTTP, `model` names it.
