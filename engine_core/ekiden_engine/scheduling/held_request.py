"""A request as an engine holds it: compact, and sharing its large parts with other requests.

One HTTP request can become hundreds of `Submit`s: one for each of its prompts, with the same sampling, or after a
failover one for each of its choices, with the same prompt too. Each arrives with its own copy, which is dropped here.
"""

from array import array
from typing import Any

from msgspec.structs import asdict, replace

from ekiden_engine.scheduling.prompt import Prompt, share_prompt
from ekiden_engine.scheduling.token_rules import TokenRules, share_rules
from ekiden_transport.protocol.messages import EngineInfo, Submit
from ekiden_transport.protocol.validation import stop_token_ids


class HeldRequest(Submit, frozen=True, kw_only=True):
    """A `Submit` whose tokens are in arrays, and whose bias, allowed tokens and bad words have moved to `rules`.

    An array takes a tenth of a list's memory, and can be read, sliced and joined in the same way.
    """

    prompt: Prompt
    rules: TokenRules
    stop_token_ids: frozenset[int]  # With the model's end tokens, unless it ignores those.


def hold(request: Submit, info: EngineInfo) -> HeldRequest:
    """The form in which to keep a request that `accept_request` has passed."""
    prompt = share_prompt(request, info)
    rules = share_rules(request.sampling, info.vocab_size)
    sampling = replace(
        request.sampling, logit_bias={}, allowed_token_ids=None, bad_words_token_ids=(), grammar=rules.grammar
    )
    fields: dict[str, Any] = {
        **asdict(request),
        "prompt_token_ids": prompt.token_ids,
        "output_token_ids": array("i", request.output_token_ids),
        "images": prompt.images,
        "sampling": sampling,
        "prompt": prompt,
        "rules": rules,
        "stop_token_ids": frozenset(stop_token_ids(sampling, info)),
    }
    return HeldRequest(**fields)
