"""What a router is written against. The built-in ones use nothing else."""

import logging
from collections.abc import AsyncIterator, Sequence

from ekiden_frontend.fleet.member import Member, Role, State
from ekiden_transport.errors import EkidenError, EngineLostError, NotFoundError
from ekiden_transport.protocol.messages import Reservation, Submit, TokenOutput

logger = logging.getLogger(__name__)


class EngineHandle:
    """One engine. Positions count tokens, and a negative `end` or `begin` counts back from the prompt's end."""

    def __init__(self, member: Member) -> None:
        self._member = member

    @property
    def id(self) -> int:
        return self._member.id

    @property
    def role(self) -> Role:
        return self._member.role

    @property
    def state(self) -> State:
        return "draining" if self._member.is_isolated and self._member.state == "ready" else self._member.state

    @property
    def num_in_flight(self) -> int:
        """This router's open requests on the engine."""
        return self._member.num_in_flight

    @property
    def num_decoding(self) -> int:
        """Those of them that have had a first token."""
        return self._member.num_decoding

    @property
    def queued_tokens(self) -> int:
        """An estimate of the prompt tokens that the engine has yet to compute for them."""
        return self._member.queued_tokens

    @property
    def cache_intake(self) -> int:
        """How many new blocks the engine's prefix cache has been given so far."""
        return self._member.prefixes.num_added

    def cached_tokens(self, request: Submit) -> int:
        """An estimate of how much of the prompt is in the engine's prefix cache."""
        return self._member.cached_tokens(request)

    def generate(self, request: Submit) -> AsyncIterator[TokenOutput]:
        """Run the whole request here."""
        return self._member.generate(request)

    async def prep_recv(self, request: Submit, end: int) -> Reservation:
        """Reserve room for the KV before `end`, waiting for it if memory is short."""
        return await self._member.prep_recv(request, end)

    async def remote_send(self, request: Submit, begin: int, end: int, ticket: str) -> None:
        """Compute the KV of [begin, end) here, and return once the ticket's engine has it."""
        await self._member.remote_send(request, begin, end, ticket)

    def start_generate(self, request: Submit, begin: int) -> AsyncIterator[TokenOutput]:
        """Run a request that `prep_recv` reserved here. Any KV that has not arrived is computed."""
        self._member.start_generate(request, begin)
        return self._member.outputs(request)


class Router:
    """Override `translate_request`. However it ends, the request is then released on every engine.

    If an engine is lost, let the error through: it is called again, with what remains of the request.
    """

    def __init__(self, engines: Sequence[EngineHandle], pd_balance_factor: float = 0.0) -> None:
        self.engines = engines
        self.pd_balance_factor = pd_balance_factor

    async def translate_request(self, request: Submit, request_id: str) -> AsyncIterator[TokenOutput]:
        """Yield the outputs of one prompt. By default, it runs on the engine with the fewest requests in flight."""
        async for output in self.least_busy().generate(request):
            yield output

    def ready_engines(self, role: Role | None = None) -> list[EngineHandle]:
        """Those that may take the role. If none may, all that are ready."""
        if not (ready := [engine for engine in self.engines if engine.state == "ready"]):
            raise EngineLostError("no engine is ready")
        return [engine for engine in ready if engine.role in (role or engine.role, "both")] or ready

    def least_busy(self, role: Role | None = None) -> EngineHandle:
        return min(self.ready_engines(role), key=lambda engine: engine.num_in_flight)

    async def hand_off(
        self, request: Submit, prefill: EngineHandle, decode: EngineHandle, end: int
    ) -> AsyncIterator[TokenOutput]:
        """The three verbs in order. If the transfer fails, the decode engine computes the prompt itself."""
        with prefill._member.expecting_send(request, end):
            reservation = await decode.prep_recv(request, end)
        if reservation.prefix_matched_length < end % len(request.prompt_token_ids):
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
