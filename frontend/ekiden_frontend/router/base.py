"""The class that every router extends. The built-in ones use only it and `EngineHandle`, as a user's does."""

import logging
from collections.abc import AsyncIterator, Sequence

from ekiden_frontend.router.handle import EngineHandle, Role
from ekiden_transport.errors import EkidenError, EngineLostError, NotFoundError
from ekiden_transport.protocol.messages import Submit, TokenOutput

logger = logging.getLogger(__name__)


class Router:
    """Chooses the engines for each prompt. A subclass overrides `translate_request`.

    However that ends, the request is then released on every engine. If an engine is lost, let the error through:
    `translate_request` is called again, with what remains of the request.
    """

    def __init__(self, engines: Sequence[EngineHandle], pd_balance_factor: float = 0.0) -> None:
        self.engines = engines
        self.pd_balance_factor = pd_balance_factor

    async def translate_request(self, request: Submit, request_id: str) -> AsyncIterator[TokenOutput]:
        """Yield the outputs of one prompt. By default, it runs on the engine with the fewest requests in flight."""
        async for output in self.least_busy().generate(request):
            yield output

    def ready_engines(self, role: Role | None = None) -> list[EngineHandle]:
        """The ready engines that may take the role. If none may, all that are ready."""
        ready = [engine for engine in self.engines if engine.state == "ready"]
        if not ready:
            raise EngineLostError("no engine is ready")
        if role is None:
            return ready
        return [engine for engine in ready if engine.role in (role, "both")] or ready

    def least_busy(self, role: Role | None = None) -> EngineHandle:
        """The one of `ready_engines(role)` with the fewest requests in flight."""
        return min(self.ready_engines(role), key=lambda engine: engine.num_in_flight)

    async def hand_off(
        self, request: Submit, prefill: EngineHandle, decode: EngineHandle, end: int
    ) -> AsyncIterator[TokenOutput]:
        """Compute the KV before `end` on one engine, and generate on another, which does it all if the send fails.

        A request that has been resumed needs no handoff if `decode` can read its KV from a tier.
        """
        if request.output_token_ids and decode.tier_tokens(request) >= len(request.prompt_token_ids):
            async for output in decode.generate(request):
                yield output
            return
        with prefill.expecting_send(request, end):
            reservation = await decode.prep_recv(request, end)
        num_wanted = end % len(request.prompt_token_ids)  # A negative `end` counts from the end of the prompt.
        if reservation.prefix_matched_length < num_wanted:
            try:
                await prefill.remote_send(request, reservation.prefix_matched_length, end, reservation.ticket)
            except EkidenError as error:
                logger.warning("The handoff from engine %d to %d failed: %r", prefill.id, decode.id, str(error))
        try:
            async for output in decode.start_generate(request, end):
                yield output
        except NotFoundError:  # The reservation has expired, so nothing has been generated.
            async for output in decode.generate(request):
                yield output
