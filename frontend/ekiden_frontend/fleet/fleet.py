"""The engines behind one frontend, their router, and the requests that are open on them."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ekiden_frontend.fleet.failover import Route, RoutedStream
from ekiden_frontend.fleet.member import Member, Role
from ekiden_frontend.fleet.roster import Roster
from ekiden_frontend.fleet.timeline import Timeline
from ekiden_frontend.router.base import EngineHandle, Router
from ekiden_frontend.router.policies import CacheAwareRouter
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import EkidenError, EngineUnavailableError, StartupError
from ekiden_transport.kv.tickets import describe_difference
from ekiden_transport.protocol.messages import EngineInfo, Submit, TokenOutput
from ekiden_transport.protocol.validation import check_queue_room

T = TypeVar("T")

_METRICS_TIMEOUT_S = 5
_CALL_TIMEOUT_S = 30
_PAST_TIMELINES = 1024
_LIMITS = ("max_model_len", "max_num_seqs", "max_num_queued_reqs", "kv_tokens")
_SHUTTING_DOWN = "the server is shutting down"


class Fleet:
    """`patience_s` is how long a request that has lost its engine waits for another. Fleets can share `ids`."""

    def __init__(
        self,
        clients: Sequence[EngineClient],
        roles: list[Role],
        router_type: type[Router],
        pd_balance_factor: float,
        patience_s: float = 30,
        ids: Iterator[int] | None = None,
    ) -> None:
        self.info = _common_info([client.info for client in clients])
        self.roster = Roster(patience_s)
        self.members = self.roster.members
        self._ids = ids or itertools.count()
        self._handles: list[EngineHandle] = []
        for role, client in zip(roles, clients, strict=True):
            self.add(role, client)
        self.closed = asyncio.Event()
        self._streams: set[RoutedStream] = set()
        # An embedding has no decoding to keep apart from its prefill.
        self._router = (CacheAwareRouter if self.info.embedding_size else router_type)(self._handles, pd_balance_factor)
        self._serials = itertools.count()
        self._exported: set[RoutedStream] = set()  # Finished, but an abort can still release their KV.
        self._past_timelines: deque[Timeline] = deque(maxlen=_PAST_TIMELINES)
        self._refusal = ""

    def add(self, role: Role, client: EngineClient) -> Member:
        self.members.append(member := Member(next(self._ids), role, client, self.roster.open_ids))
        self._handles.append(EngineHandle(member))
        return member

    def remove(self, member: Member) -> None:
        member.client.close("the engine has left")
        del self._handles[self.members.index(member)]
        self.members.remove(member)

    def find(self, id: int) -> Member | None:
        return next((member for member in self.members if member.id == id), None)

    def check_ready(self) -> None:
        if self._refusal or not any(member.state == "ready" for member in self.members):
            raise EngineUnavailableError(self._refusal or "no engine is ready")

    def check_available(self, num_requests: int) -> None:
        """Raise `EngineUnavailableError` unless that many more requests can be started now."""
        self.check_ready()
        check_queue_room(
            max(len(self._streams), len(self.roster.open_ids)), num_requests, self.info.max_num_queued_reqs
        )

    def check_can_join(self, info: EngineInfo) -> None:
        """An engine that comes later must be able to take over any request that has been accepted."""
        if difference := describe_difference(self.info.fingerprint, info.fingerprint):
            raise StartupError(f"the engine cannot pair with the others: {difference}")
        needs = {name: getattr(self.info, name) for name in _LIMITS} | {"kv_tokens": self.info.max_sequence_len}
        for name, needed in needs.items():
            if getattr(info, name) < needed:
                raise StartupError(f"the engine's --{name.replace('_', '-')} is {getattr(info, name)}, under {needed}")

    def least_busy(self, role: Role) -> Member:
        return Router.least_busy(self._router, role)._member

    def start(self, request: Submit, names: Collection[str], route: Route | None = None) -> RoutedStream:
        """The caller must close the stream. `route` takes the router's place."""
        unique = replace(request, request_id=f"{request.request_id}#{next(self._serials)}")
        self._streams.add(stream := RoutedStream(self.roster, unique, route or self.route, names, self._forget))
        return stream

    def route(self, request: Submit) -> AsyncIterator[TokenOutput]:
        if not request.export_kv and request.kv_ticket is None:
            return self._router.translate_request(request, request.request_id)
        # A proxy is running this handoff, or the request is migrating.
        return self.least_busy("prefill" if request.export_kv else "decode").generate(request)

    def route_to(self, id: int, request: Submit) -> AsyncIterator[TokenOutput]:
        return (member.generate if (member := self.find(id)) and member.is_routable else self.route)(request)

    def abort(self, names: Iterable[str]) -> None:
        wanted = set(names)
        for stream in self._streams | self._exported:
            if not wanted.isdisjoint(stream.names):
                stream.abort()

    def find_timeline(self, name: str) -> Timeline | None:
        """That of an open request, or else of the latest one with this name."""
        timelines = itertools.chain((stream.timeline for stream in self._streams), reversed(self._past_timelines))
        return next((each for each in timelines if name in each.names), None)

    async def refresh_metrics(self) -> None:
        """An engine that does not answer in time keeps its last figures, and a dead one its counters."""

        async def refresh(member: Member) -> None:
            with contextlib.suppress(TimeoutError, EkidenError):
                member.metrics = await asyncio.wait_for(member.client.metrics(), _METRICS_TIMEOUT_S)
            if not member.client.is_reachable:
                member.metrics = replace(member.metrics, running=0, waiting=0, held_blocks=0, leases=0)

        await asyncio.gather(*map(refresh, self.members))

    async def ask_all(self, call: Callable[[EngineClient], Awaitable[T]]) -> list[tuple[Member, T]]:
        """The answer of each engine that is alive."""
        members = [member for member in self.members if member.client.is_reachable]
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                return list(zip(members, await asyncio.gather(*(call(each.client) for each in members)), strict=True))
        except TimeoutError:
            raise EngineUnavailableError(f"an engine did not answer within {_CALL_TIMEOUT_S} s") from None

    async def reset(self) -> None:
        for stream in self._streams | self._exported:
            stream.abort()
        for member, _ in await self.ask_all(lambda client: client.reset()):
            member.prefixes.clear()

    async def reset_prefix_caches(self, force: bool) -> bool:
        answers = await self.ask_all(lambda client: client.reset_prefix_cache(force))
        for member, is_reset in answers:
            if is_reset:
                member.prefixes.clear()
        return all(is_reset for _, is_reset in answers)

    async def stop_admitting(self, timeout_s: float) -> None:
        """Return once the open requests have ended, or the time is up."""
        self._refusal, deadline_s = _SHUTTING_DOWN, time.monotonic() + timeout_s
        while self._streams and time.monotonic() < deadline_s:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def close(self, reason: str = _SHUTTING_DOWN) -> None:
        self._refusal = reason
        for stream in self._streams.copy():
            stream.fail(EngineUnavailableError(reason))
        for member in self.members:
            member.client.close(reason)
        self.closed.set()

    def _forget(self, stream: RoutedStream) -> None:
        if stream in self._streams:
            self._past_timelines.append(stream.timeline)
        self._streams.discard(stream)
        if stream.kv_ticket is not None:
            self._exported.add(stream)
            forget = functools.partial(self._exported.discard, stream)
            asyncio.get_running_loop().call_later(self.info.kv_lease_timeout_s, forget)


def _common_info(infos: list[EngineInfo]) -> EngineInfo:
    """The limits within which any of the engines can serve a request, and gives the same answer."""
    for id, info in enumerate(infos):
        if difference := describe_difference(infos[0].fingerprint, info.fingerprint):
            raise StartupError(f"engines 0 and {id} cannot pair: {difference}; give them one model and the same flags")
    return replace(infos[0], **{name: min(getattr(info, name) for info in infos) for name in _LIMITS})
