"""The engines behind one frontend, their router, and the requests that are open on them."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ekiden_frontend.router.base import EngineHandle, Router
from ekiden_frontend.router.member import Member, Role
from ekiden_frontend.router.stream import Route, RoutedStream
from ekiden_transport.errors import EkidenError, EngineUnavailableError, StartupError
from ekiden_transport.messages import EngineInfo, Submit, TokenOutput
from ekiden_transport.streams import EnginePort
from ekiden_transport.tickets import describe_difference
from ekiden_transport.validation import check_queue_room

T = TypeVar("T")

_METRICS_TIMEOUT_S = 5
_CALL_TIMEOUT_S = 30


class Fleet:
    def __init__(
        self, ports: Sequence[EnginePort], roles: list[Role], router_type: type[Router], pd_balance_factor: float
    ) -> None:
        self.info = _common_info([port.info for port in ports])
        self._streams: dict[str, RoutedStream] = {}
        self.members = [Member(id, *each, self._streams) for id, each in enumerate(zip(roles, ports, strict=True))]
        self._router = router_type([EngineHandle(member) for member in self.members], pd_balance_factor)
        self._serials = itertools.count()
        self._exported: set[RoutedStream] = set()  # Finished, but an abort can still release their KV.

    def check_available(self, num_requests: int) -> None:
        """Raise `EngineUnavailableError` unless that many more requests can be started now."""
        self._router.ready_engines()
        check_queue_room(len(self._streams), num_requests, self.info.max_num_queued_reqs)

    def least_busy(self, role: Role) -> Member:
        return self.members[Router.least_busy(self._router, role).id]

    def start(self, request: Submit, names: Collection[str], route: Route | None = None) -> RoutedStream:
        """The caller must close the stream. `route` takes the router's place."""
        unique = replace(request, request_id=f"{request.request_id}#{next(self._serials)}")
        stream = RoutedStream(self.members, unique, route or self._route, {request.request_id, *names}, self._forget)
        self._streams[unique.request_id] = stream
        return stream

    def abort(self, names: Iterable[str]) -> None:
        wanted = set(names)
        for stream in {*self._streams.values(), *self._exported}:
            if not wanted.isdisjoint(stream.names):
                stream.abort()

    async def refresh_metrics(self) -> None:
        """An engine that does not answer in time keeps its last figures, and a dead one its counters."""

        async def refresh(member: Member) -> None:
            with contextlib.suppress(TimeoutError, EkidenError):
                member.metrics = await asyncio.wait_for(member.port.metrics(), _METRICS_TIMEOUT_S)
            if member.state == "dead":
                member.metrics = replace(member.metrics, running=0, waiting=0, held_blocks=0, leases=0)

        await asyncio.gather(*map(refresh, self.members))

    async def ask_all(self, call: Callable[[EnginePort], Awaitable[T]]) -> list[tuple[Member, T]]:
        """The answer of each engine that is alive."""
        members = [member for member in self.members if member.state != "dead"]
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                return list(zip(members, await asyncio.gather(*(call(each.port) for each in members)), strict=True))
        except TimeoutError:
            raise EngineUnavailableError(f"an engine did not answer within {_CALL_TIMEOUT_S} s") from None

    async def reset(self) -> None:
        for stream in {*self._streams.values(), *self._exported}:
            stream.abort()
        for member, _ in await self.ask_all(lambda port: port.reset()):
            member.prefixes.clear()

    async def reset_prefix_caches(self, force: bool) -> bool:
        answers = await self.ask_all(lambda port: port.reset_prefix_cache(force))
        for member, is_reset in answers:
            if is_reset:
                member.prefixes.clear()
        return all(is_reset for _, is_reset in answers)

    async def wait_closed(self) -> None:
        for member in self.members:
            await member.port.closed.wait()

    def close(self, reason: str = "the server is shutting down") -> None:
        for member in self.members:
            member.port.close(reason)

    def _route(self, request: Submit) -> AsyncIterator[TokenOutput]:
        if not request.export_kv and request.kv_ticket is None:
            return self._router.translate_request(request, request.request_id)
        # A proxy is running this handoff.
        return self.least_busy("prefill" if request.export_kv else "decode").generate(request)

    def _forget(self, stream: RoutedStream) -> None:
        self._streams.pop(stream.request.request_id, None)
        if stream.kv_ticket is not None:
            self._exported.add(stream)
            forget = functools.partial(self._exported.discard, stream)
            asyncio.get_running_loop().call_later(self.info.kv_lease_timeout_s, forget)


def _common_info(infos: list[EngineInfo]) -> EngineInfo:
    """The limits within which any of the engines can serve a request, and gives the same answer."""
    for id, info in enumerate(infos):
        if difference := describe_difference(infos[0].fingerprint, info.fingerprint):
            raise StartupError(f"engines 0 and {id} cannot pair: {difference}")
    limits = ("max_model_len", "max_num_seqs", "max_num_queued_reqs", "kv_tokens")
    return replace(infos[0], **{name: min(getattr(info, name) for info in infos) for name in limits})
