"""A fleet's members as requests see them: waiting for one that can serve, and borrowing one whole."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.timeline import Timeline
from ekiden_transport.errors import EngineUnavailableError

_POLL_S = 0.02


class NoEngineError(EngineUnavailableError):
    """A request has waited for an engine as long as it may."""


class Roster:
    """A request that has lost its engine waits up to `patience_s` for another."""

    def __init__(self, patience_s: float) -> None:
        self.members: list[Member] = []
        self.open_ids: dict[str, Timeline] = {}
        self.patience_s = patience_s
        self._queue = asyncio.Lock()  # So that one waiter polls for all, and they go on in order.
        self._isolation = asyncio.Lock()

    def routable(self) -> list[Member]:
        return [member for member in self.members if member.is_routable]

    async def wait_for_engine(self) -> None:
        if self.routable():
            return
        deadline_s = time.monotonic() + self.patience_s
        async with self._queue:
            while not self.routable():
                if time.monotonic() > deadline_s:
                    raise NoEngineError(f"no engine has been ready for {self.patience_s:g} s")
                await asyncio.sleep(_POLL_S)

    @contextlib.asynccontextmanager
    async def isolated_engine(self) -> AsyncIterator[Member]:
        """One at a time. Whatever was running there goes on elsewhere, or waits."""
        async with self._isolation:
            await self.wait_for_engine()
            member = min(self.routable(), key=lambda each: each.num_in_flight)
            member.is_isolated = True
            try:
                member.client.evict_all()
                yield member
            finally:
                member.is_isolated = False

    def release_kv(self, ticket: str | None) -> None:
        """Any engine can pass this on to the one that holds the KV."""
        if ticket is not None and (member := next((each for each in self.members if each.client.is_reachable), None)):
            member.client.release_kv(ticket)
