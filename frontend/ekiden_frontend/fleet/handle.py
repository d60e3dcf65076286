"""What a router is given in place of each `Member`."""

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from contextvars import ContextVar

from ekiden_frontend.fleet.member import Member, RunningAttempt
from ekiden_frontend.router.handle import EngineHandle, Role, State
from ekiden_transport.protocol.messages import Reservation, Submit, TokenOutput
from ekiden_transport.protocol.validation import resolve_position

# The attempt whose router is running in this task.
current_attempt = ContextVar[RunningAttempt | None]("current_attempt", default=None)


class MemberHandle(EngineHandle):
    """Shows only the public names, so that a router can keep attributes of its own on it and disturb nothing.

    A suspect goes through its router like any request, since a router may change it. But whichever engines that
    chooses, all of it runs on the engine of its trial. During a roll-out, only the engines that have a request's
    version of the weights look ready to its router.
    """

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
        attempt = current_attempt.get()
        if attempt is not None and attempt.trial_engine is self._member:  # It is kept for this very request.
            return self._member.health
        if attempt is not None and attempt.weights != self._member.weights and self._member.state == "ready":
            return "draining"
        return self._member.state

    @property
    def num_in_flight(self) -> int:
        return self._member.num_in_flight

    @property
    def num_decoding(self) -> int:
        return self._member.num_decoding

    @property
    def queued_tokens(self) -> int:
        return self._member.queued_tokens

    @property
    def cache_intake(self) -> int:
        return self._member.prefixes.num_added

    def cached_tokens(self, request: Submit) -> int:
        return self._member.cached_tokens(request)

    def tier_tokens(self, request: Submit) -> int:
        return self._member.tier_tokens(request)

    def generate(self, request: Submit) -> AsyncIterator[TokenOutput]:
        return (self._member.trial_engine_of(request) or self._member).generate(request)

    async def prep_recv(self, request: Submit, end: int) -> Reservation:
        if engine := self._member.trial_engine_of(request):
            engine.generate(request)  # `start_generate` reads the outputs.
            return Reservation(request.request_id, "", resolve_position("end", end, request))
        return await self._member.prep_recv(request, end)

    def expecting_send(self, request: Submit, end: int) -> AbstractContextManager[None]:
        return self._member.expecting_send(request, end)

    async def remote_send(self, request: Submit, begin: int, end: int, ticket: str) -> None:
        if not self._member.trial_engine_of(request):
            await self._member.remote_send(request, begin, end, ticket)

    def start_generate(self, request: Submit, begin: int) -> AsyncIterator[TokenOutput]:
        if engine := self._member.trial_engine_of(request):
            return engine.outputs(request)
        self._member.start_generate(request, begin)
        return self._member.outputs(request)
