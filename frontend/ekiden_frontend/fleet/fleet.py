"""The engines behind one frontend or client, their router, and the requests that are open on them."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ekiden_frontend.fleet import limits
from ekiden_frontend.fleet.dispatcher import Dispatcher
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.members import Members
from ekiden_frontend.fleet.pause import Pause
from ekiden_frontend.fleet.rollout import Rollout
from ekiden_frontend.fleet.routed_stream import RoutedStream, Routing
from ekiden_frontend.fleet.timeline import Timeline
from ekiden_frontend.fleet.versions import Version
from ekiden_frontend.router.base import Router
from ekiden_frontend.router.handle import Role
from ekiden_frontend.router.policies import MODES, CacheAwareRouter
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import EkidenError, EngineUnavailableError, StartupError
from ekiden_transport.protocol.messages import EngineInfo, Submit, TokenOutput
from ekiden_transport.protocol.validation import check_queue_room

logger = logging.getLogger(__name__)

T = TypeVar("T")

_METRICS_TIMEOUT_S = 5
_CALL_TIMEOUT_S = 30
_PAST_TIMELINES = 1024
_SHUTTING_DOWN = "the server is shutting down"


class Fleet:
    """Admits requests, routes them to engines that give the same answers, and keeps track of those that are open.

    `info` has the limits within which every engine can serve, and the sum of their queues. Fleets that share `ids`
    number their engines together. Unless it `has_text`, no request has a grammar, so its engines need no tokenizer.
    """

    def __init__(
        self,
        clients: Sequence[EngineClient],
        roles: list[Role],
        router_type: type[Router],
        pd_balance_factor: float,
        engine_wait_timeout_s: float = 30,
        ids: Iterator[int] | None = None,
        has_text: bool = True,
    ) -> None:
        self.info = limits.common_info([client.info for client in clients])
        if not has_text:
            self.info = replace(self.info, has_tokenizer=False)
        self.members = Members()
        self.closed = asyncio.Event()
        self.rollout = Rollout(Version(0, "0", self.info.fingerprint))
        self.pause = Pause(self.members, self.rollout, self.open_streams)
        self.engine_wait_timeout_s = engine_wait_timeout_s
        # Gives an engine that is about to join the current weights and adapters, on a server where those can change.
        self.catch_up: Callable[[EngineClient], Awaitable[None]] | None = None
        self._ids = ids or itertools.count()
        for role, client in zip(roles, clients, strict=True):
            self.add(role, client)
        self._dispatcher = Dispatcher(self.members, self.rollout, engine_wait_timeout_s)
        self.members.on_change = self._note_change
        if self.info.embedding_size:  # An embedding has no decoding to keep apart from its prefill.
            router_type = CacheAwareRouter
        self._router = router_type(self.members.handles, pd_balance_factor)
        self._routing = Routing(self.route, is_transparent=router_type in MODES.values())
        self._streams: set[RoutedStream] = set()
        self._is_idle = asyncio.Event()
        self._serials = itertools.count()
        self._exported: set[RoutedStream] = set()  # Finished, but an abort can still release their KV.
        self._past_timelines: deque[Timeline] = deque(maxlen=_PAST_TIMELINES)
        self._refusal = ""

    # Its engines.

    async def prepare_engine(self, client: EngineClient) -> None:
        """Make an engine fit to join, which it must then do with no wait, or close the connection and raise."""
        if self.catch_up is None:
            return
        with _closing_on_error(client):
            # Nothing is changed on an engine that could not join in any case.
            limits.check_can_join(self._info_with(client.info.weights), client.info)
            await self.catch_up(client)
            if not client.is_reachable:
                raise EngineUnavailableError("the engine stopped while it was catching up")

    def add(self, role: Role, client: EngineClient) -> Member:
        """Give an engine the next id, or close the connection and raise `StartupError` if it cannot join."""
        with _closing_on_error(client):
            self._check_can_join(client.info)
        member = self.members.add(next(self._ids), role, client)
        self._add_up_queues()
        return member

    def remove(self, member: Member) -> None:
        self.members.remove(member)
        self._add_up_queues()

    def replace_engine(self, member: Member, client: EngineClient) -> None:
        """Put an engine in the place of one that was lost, or close the connection and raise `StartupError`."""
        with _closing_on_error(client):
            is_unknown = self.rollout.version_with(client.info.weights) is None
            is_same_model = limits.differs_only_in_weights(self.info.fingerprint, client.info.fingerprint)
            if member.status.is_ours and is_unknown and is_same_model and self.rollout.previous is None:
                self._adopt_from_files(client.info)
            self._check_can_join(client.info)
        member.attach(client)
        self._add_up_queues()

    # Its weights.

    @property
    def version(self) -> Version:
        """The current version. While it rolls out, some engines and requests still have the one before."""
        return self.rollout.current

    @property
    def is_previous_in_use(self) -> bool:
        return self.rollout.previous is not None and any(
            stream.weights != self.version.weights for stream in self.open_streams()
        )

    def version_for_request(self) -> Version:
        if self.rollout.previous is None or self.pause.mode == "keep":
            return self.version
        return self.rollout.version_for_request(list(self.members))

    def version_for_engine(self) -> Version:
        return self.rollout.version_for_engine(list(self.members), self.is_previous_in_use)

    def begin_version(self, version: Version) -> None:
        """Make a version current, for new requests and for any that a pause keeps."""
        self.rollout.begin(version)
        self.info = replace(self.info, fingerprint=version.fingerprint)
        self.pause.note_version()

    # Its requests.

    def open_streams(self) -> Iterator[RoutedStream]:
        """The requests that may yet get more outputs."""
        return (stream for stream in self._streams if not stream.ended.done())

    def check_open(self) -> None:
        """Raise `EngineUnavailableError` if the fleet is closed, or is about to be."""
        if self._refusal:
            raise EngineUnavailableError(self._refusal)

    def check_ready(self) -> None:
        """Raise `EngineUnavailableError` unless the fleet is open and has a healthy engine."""
        self.check_open()
        if not any(member.health == "ready" for member in self.members):
            raise EngineUnavailableError("no engine is ready")

    def check_available(self, num_requests: int) -> None:
        """Raise `EngineUnavailableError` unless that many more requests can be started now."""
        self.check_ready()
        self.pause.check_admits()
        check_queue_room(len(self._streams), num_requests, self.info.max_num_queued_reqs)

    def least_busy(self, role: Role) -> Member:
        """The engine for one side of a handoff that the router does not run."""
        return self.members[Router.least_busy(self._router, role).id]

    def start(self, request: Submit, names: Collection[str], routing: Routing | None = None) -> RoutedStream:
        """Open a request that can be aborted by any of `names`. The caller must close the stream.

        `routing` takes the router's place.
        """
        request = limits.settle_length(request, self.info)
        unique = replace(request, request_id=f"{request.request_id}#{next(self._serials)}")
        version = self.version_for_request()
        stream = RoutedStream(self._dispatcher, unique, version, routing or self._routing, names, self._forget)
        self._streams.add(stream)
        if self.pause.mode == "keep":
            stream.keep()
        return stream

    def route(self, request: Submit) -> AsyncIterator[TokenOutput]:
        """Run one attempt on the engines that the router chooses."""
        if not request.export_kv and request.kv_ticket is None:
            return self._router.translate_request(request, request.request_id)
        # A proxy is running this handoff, or the request is migrating.
        return Router.least_busy(self._router, "prefill" if request.export_kv else "decode").generate(request)

    def routing_to(self, id: int) -> Routing:
        """The routing of a request that asks for one engine. While that one is not ready, the router chooses."""

        def run(request: Submit) -> AsyncIterator[TokenOutput]:
            engine = next((each for each in self.members.handles if each.id == id and each.state == "ready"), None)
            return engine.generate(request) if engine else self.route(request)

        return self.routing_by(run)

    def routing_by(
        self, run: Callable[[Submit], AsyncIterator[TokenOutput]], only_generates: Callable[[], bool] = lambda: True
    ) -> Routing:
        """The routing of a function that passes on the outputs of a member, or of `route`."""
        return Routing(run, self._routing.is_transparent, only_generates)

    def abort(self, names: Iterable[str]) -> None:
        """End the requests that have any of these names, and release any KV that they exported."""
        wanted = set(names)
        for stream in self._streams | self._exported:
            if not wanted.isdisjoint(stream.names):
                stream.abort()

    def find_timeline(self, name: str) -> Timeline | None:
        """The timeline of an open request, or else of the latest one with this name."""
        timelines = itertools.chain((stream.timeline for stream in self._streams), reversed(self._past_timelines))
        return next((each for each in timelines if name in each.names), None)

    async def refresh_metrics(self) -> None:
        """Update each member's `metrics`. A silent one keeps its last figures, and a dead one its counters."""

        async def refresh(member: Member) -> None:
            with contextlib.suppress(TimeoutError, EkidenError):
                async with asyncio.timeout(_METRICS_TIMEOUT_S):
                    member.metrics = await member.client.metrics()
            if member.client.engine_pid is not None:
                member.incidents.add(member.client.take_incidents())
                member.pid = member.client.engine_pid
            if not member.client.is_reachable:
                member.metrics = replace(member.metrics, running=0, waiting=0, held_blocks=0, leases=0)

        await asyncio.gather(*map(refresh, self.members))

    async def ask_all(self, call: Callable[[EngineClient], Awaitable[T]]) -> list[tuple[Member, T]]:
        """Make a call on every engine that is alive, and return each with its answer."""
        members = [member for member in self.members if member.client.is_reachable]
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                return list(zip(members, await asyncio.gather(*(call(each.client) for each in members)), strict=True))
        except TimeoutError:
            raise EngineUnavailableError(f"an engine did not answer within {_CALL_TIMEOUT_S} s") from None

    async def reset(self) -> None:
        """Abort every request, and clear the engines' caches and counters."""
        for stream in self._streams | self._exported:
            stream.abort()
        for member, _ in await self.ask_all(lambda client: client.reset()):
            member.forget_prefixes()

    async def reset_prefix_caches(self, force: bool) -> bool:
        """Return whether every engine emptied its cache. Unless forced, one with open requests declines."""
        answers = await self.ask_all(lambda client: client.reset_prefix_cache(force))
        for member, is_reset in answers:
            if is_reset:
                member.forget_prefixes()
        return all(is_reset for _, is_reset in answers)

    async def stop_admitting(self, timeout_s: float) -> None:
        """Refuse new requests, and return once the open ones have ended, or the time is up."""
        self._refusal = _SHUTTING_DOWN
        self.pause.end()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._streams:
                    self._is_idle.clear()
                    await self._is_idle.wait()

    def close(self, reason: str = _SHUTTING_DOWN) -> None:
        """End the open requests with an error, and disconnect from the engines."""
        self._refusal = reason
        for stream in self._streams.copy():
            stream.fail(EngineUnavailableError(reason))
        for member in self.members:
            member.client.close(reason)
        self.closed.set()

    def _add_up_queues(self) -> None:
        total = sum(member.client.info.max_num_queued_reqs for member in self.members)
        self.info = replace(self.info, max_num_queued_reqs=total)

    def _info_with(self, weights: str) -> EngineInfo:
        return replace(self.info, fingerprint=self.info.fingerprint | {"weights": weights})

    def _check_can_join(self, info: EngineInfo) -> None:
        version = self.rollout.version_with(info.weights) or self.version
        limits.check_can_join(replace(self.info, fingerprint=version.fingerprint), info)

    def _note_change(self) -> None:
        self._dispatcher.plan_soon()
        # Engines that are shared with another frontend may have been updated from there.
        living = [member for member in self.members if member.client.is_reachable]
        if living and self.rollout.previous is None and all(each.weights != self.version.weights for each in living):
            self._adopt(living[0].client.info, "another frontend has updated the engines' weights")

    def _adopt_from_files(self, info: EngineInfo) -> None:
        """Serve the weights that a replacement has found in the model's files, unless an engine has the old ones."""
        changed = f"the weights of {info.model} have changed since the server started"
        if others := [str(each.id) for each in self.members if not each.client.closed.is_set()]:
            raise StartupError(
                f"{changed}, and engine {' and '.join(others)} still has the old ones; "
                "put those back, or stop the other engines too, and all will then load the new ones"
            )
        self._adopt(info, changed)

    def _adopt(self, info: EngineInfo, why: str) -> None:
        """Take an engine's weights as the current version, now that no engine has the old ones."""
        logger.warning("From now on the answers are different: %s, and no engine has the old ones", why)
        number = self.version.number + 1
        self.rollout.current = Version(number, str(number), info.fingerprint)
        self.info = replace(self.info, fingerprint=info.fingerprint)
        for stream in list(self.open_streams()):  # No reply may begin with one set of weights, and end with another.
            stream.fail(EngineUnavailableError(f"{why}; send the request again"))

    def _forget(self, stream: RoutedStream) -> None:
        if stream in self._streams:
            self._past_timelines.append(stream.timeline)
        self._streams.discard(stream)
        if not self._streams:
            self._is_idle.set()
        if stream.kv_ticket is not None:
            self._exported.add(stream)
            forget = functools.partial(self._exported.discard, stream)
            asyncio.get_running_loop().call_later(self.info.kv_lease_timeout_s, forget)


@contextlib.contextmanager
def _closing_on_error(client: EngineClient) -> Iterator[None]:
    try:
        yield
    except BaseException:
        client.close()
        raise
