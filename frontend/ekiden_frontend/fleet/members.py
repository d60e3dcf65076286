"""The engines of one fleet: who they are, and how a request waits for one or borrows one whole."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from ekiden_frontend.fleet.handle import MemberHandle
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.timeline import Timeline
from ekiden_frontend.router.handle import EngineHandle, Role
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import EngineUnavailableError

_POLL_S = 0.02


class NoEngineError(EngineUnavailableError):
    """A request has waited for an engine as long as it may."""


class Members:
    """A fleet's members, in order of id. A request that has lost its engine waits `engine_wait_timeout_s` for one."""

    def __init__(self, engine_wait_timeout_s: float) -> None:
        self.engine_wait_timeout_s = engine_wait_timeout_s
        self.handles: list[EngineHandle] = []  # The router's own list, so that it cannot disturb the fleet's.
        self.open_attempts: dict[str, Timeline] = {}  # By request id. A member runs no other request.
        self._by_id: dict[int, Member] = {}
        self._queue = asyncio.Lock()  # So that one waiter polls for all, and they go on in order.
        self._isolation = asyncio.Lock()

    def __iter__(self) -> Iterator[Member]:
        return iter(self._by_id.values())

    def add(self, id: int, role: Role, client: EngineClient) -> Member:
        member = self._by_id[id] = Member(id, role, client, self.open_attempts)
        self.handles.append(MemberHandle(member))
        return member

    def remove(self, member: Member) -> None:
        """Close the connection to it, so that any request that it still has fails over."""
        member.client.close("the engine has left")
        del self._by_id[member.id]
        self.handles[:] = [handle for handle in self.handles if handle.id != member.id]

    def __getitem__(self, id: int) -> Member:
        return self._by_id[id]

    def find(self, id: int) -> Member | None:
        return self._by_id.get(id)

    def routable(self) -> list[Member]:
        """Those that may be given a request now."""
        return [member for member in self if member.state == "ready"]

    async def wait_until_routable(self) -> None:
        """Return once any member may be given a request, or raise `NoEngineError`."""
        if self.routable():
            return
        deadline_s = time.monotonic() + self.engine_wait_timeout_s
        async with self._queue:
            while not self.routable():
                if time.monotonic() > deadline_s:
                    raise NoEngineError(f"no engine has been ready for {self.engine_wait_timeout_s:g} s")
                await asyncio.sleep(_POLL_S)

    @contextlib.asynccontextmanager
    async def isolated_engine(self) -> AsyncIterator[Member]:
        """Clear an engine for the caller alone. Its requests go on elsewhere, or wait. Callers take turns."""
        async with self._isolation:
            await self.wait_until_routable()
            member = min(self.routable(), key=lambda each: each.num_in_flight)
            member.is_isolated = True
            try:
                member.client.evict_all()
                yield member
            finally:
                member.is_isolated = False

    def release_kv(self, ticket: str | None) -> None:
        """Say that nobody will pull a ticket's KV. Any engine can pass that on to the one that holds it."""
        if ticket is None:
            return
        for member in self:
            if member.client.is_reachable:
                member.client.release_kv(ticket)
                return
