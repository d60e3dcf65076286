"""The built-in routers. Costs are in prompt tokens to compute, which needs no calibration for a device."""

import importlib
import inspect
from collections.abc import AsyncIterator

from ekiden_frontend.router.base import Router
from ekiden_frontend.router.handle import EngineHandle
from ekiden_transport.errors import StartupError
from ekiden_transport.protocol.messages import Submit, TokenOutput

_TOKENS_PER_REQUEST_IN_FLIGHT = 64
# A saving under this share of the prompt, such as a chat template's opening, must not draw everything to one engine.
_NEGLIGIBLE_SHARE = 0.25
_LEAST_TOKENS_WORTH_A_HANDOFF = 256


class CacheAwareRouter(Router):
    """Runs each request whole, on the engine that has the least work to do for it."""

    async def translate_request(self, request: Submit, request_id: str) -> AsyncIterator[TokenOutput]:
        async for output in _cheapest(self.ready_engines(), request).generate(request):
            yield output


class DisaggRouter(Router):
    """Hands off every prompt. The decode engine keeps `pd_balance_factor` of it, and at least its last token."""

    async def translate_request(self, request: Submit, request_id: str) -> AsyncIterator[TokenOutput]:
        decode = self.choose_decode(request)
        senders = [each for each in self.ready_engines() if each is not decode and each.role != "decode"]
        outputs = None
        if senders and request.sampling.prompt_logprobs is None:  # Scoring needs logits at every position.
            prefill = _cheapest(senders, request)
            end = min(self.choose_end(request, prefill, decode), len(request.prompt_token_ids) - 1)
            if end:
                outputs = self.hand_off(request, prefill, decode, end)
        async for output in outputs or decode.generate(request):
            yield output

    def choose_decode(self, request: Submit) -> EngineHandle:
        return self.least_busy("decode")

    def choose_end(self, request: Submit, prefill: EngineHandle, decode: EngineHandle) -> int:
        """How many of the prompt's tokens the prefill engine computes. 0 means no handoff."""
        return int((1 - self.pd_balance_factor) * len(request.prompt_token_ids))


class AutoRouter(DisaggRouter):
    """Hands off what the decode engine lacks, less a tail that evens out the two engines' queues."""

    def choose_decode(self, request: Submit) -> EngineHandle:
        return _cheapest(self.ready_engines("decode"), request)

    def choose_end(self, request: Submit, prefill: EngineHandle, decode: EngineHandle) -> int:
        if prefill.role == "both" and prefill.num_decoding > decode.num_decoding:
            return 0  # The prefill would hold up more streams there than here.
        cached = _spared_tokens(decode, request)
        # The sender has to compute its queue first, and any part of the prefix that only the receiver has.
        backlog = prefill.queued_tokens + max(0, cached - _spared_tokens(prefill, request))
        weight = 1 + decode.num_decoding  # A token computed on the decode engine also delays each stream there.
        tail = max(0, (backlog - weight * decode.queued_tokens) // (1 + weight))
        end = len(request.prompt_token_ids) - tail
        return end if end - cached >= _LEAST_TOKENS_WORTH_A_HANDOFF else 0


def _spared_tokens(engine: EngineHandle, request: Submit) -> int:
    """How many tokens the engine would not have to compute."""
    return max(engine.cached_tokens(request), engine.tier_tokens(request))


def _cheapest(engines: list[EngineHandle], request: Submit) -> EngineHandle:
    """The engine with the least work.

    Among near equals that are as busy, it is one that need not read a tier. After that, new prefixes are spread out, so
    that the caches add up.
    """
    if len(engines) == 1:
        return engines[0]
    negligible = _NEGLIGIBLE_SHARE * len(request.prompt_token_ids)
    costs, ranks = {}, {}
    for engine in engines:
        cached, in_tiers = engine.cached_tokens(request), engine.tier_tokens(request)
        load = engine.queued_tokens + _TOKENS_PER_REQUEST_IN_FLIGHT * engine.num_in_flight
        costs[engine] = load - max(cached, in_tiers)
        ranks[engine] = engine.num_in_flight, in_tiers - cached > negligible, engine.cache_intake
    limit = min(costs.values()) + negligible
    return min((each for each in engines if costs[each] <= limit), key=ranks.__getitem__)


MODES = {"auto": AutoRouter, "disagg": DisaggRouter, "round-robin": Router, "cache-aware": CacheAwareRouter}


def find_router(mode: str | type[Router]) -> type[Router]:
    """The class for a built-in mode, `package.module:Class`, or a class itself."""
    found: object = MODES.get(mode, mode) if isinstance(mode, str) else mode
    if isinstance(found, str):
        module, _, name = found.partition(":")
        if not name:
            raise StartupError(f"--router-mode must be {', '.join(MODES)} or package.module:Class, not {mode!r}")
        try:
            found = getattr(importlib.import_module(module), name)
        except Exception as error:  # Importing runs the user's code.
            raise StartupError(
                f"cannot load the router {mode}: {error!r}; check that Python can import it from here"
            ) from None
    if not (isinstance(found, type) and issubclass(found, Router)):
        raise StartupError(f"the router {mode} is not a subclass of ekiden.Router")
    if not inspect.isasyncgenfunction(found.translate_request):
        raise StartupError(f"{found.__name__}.translate_request must be an `async def` that yields the outputs")
    return found
