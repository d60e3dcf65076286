"""Keeps an engine in a member's place. Kinds of engine differ only in their `EngineSource`."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.member import Member
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.client.watchdog import wait_until_stalled
from ekiden_transport.errors import EkidenError, EngineUnavailableError

logger = logging.getLogger(__name__)


class EngineSource(ABC):
    """Where one member's engines come from. By default, they run by themselves, and are neither stopped nor started."""

    name: str  # For the log, such as "the engine at ipc:///run/a".
    is_ours = False  # Whether this server starts them.

    @abstractmethod
    async def connect(self, note_start: Callable[[int], None]) -> EngineClient:
        """Connect to a new engine, or raise `EkidenError` or `OSError`. `note_start` takes a new process's pid."""

    async def stop(self, has_stalled: bool) -> str:
        """Be rid of the present engine, and say how it ended."""
        return f"{self.name} has {'stalled' if has_stalled else 'gone'}"


async def supervise(member: Member, fleet: Fleet, source: EngineSource, stall_timeout_s: float) -> None:
    """Watch the member's engine for ever, and put another in its place whenever it is lost.

    Raises `EngineUnavailableError` once the fleet has no engine left, and none of its own will start.
    """
    member.status.is_ours = source.is_ours
    while True:
        has_stalled = await wait_until_stalled(member.client, stall_timeout_s)
        member.client.close(f"{source.name} made no progress for {stall_timeout_s:g} s")
        ending = await source.stop(has_stalled)
        if has_stalled:
            ending = f"{source.name} has stalled: it made no progress for {stall_timeout_s:g} s"
        logger.error("%s, and %s", ending, "is being replaced" if source.is_ours else "is left out until it is back")
        await _replace(member, fleet, source)
        logger.info("Replaced %s" if source.is_ours else "Reconnected to %s", source.name)


async def _replace(member: Member, fleet: Fleet, source: EngineSource) -> None:
    logged_problem = ""
    while True:
        await asyncio.sleep(member.status.delay_s)
        try:
            client = await source.connect(member.note_start)
            await fleet.prepare_engine(client)
            fleet.replace_engine(member, client)
        except (EkidenError, OSError) as error:
            problem = str(error)
        else:
            return
        member.note_failed_start()
        await source.stop(has_stalled=False)
        if source.is_ours:
            logger.error("Could not replace %s: %s", source.name, problem)
            if _is_hopeless(fleet):
                raise EngineUnavailableError(f"no engine is left, and none will start: {problem}")
        elif problem != logged_problem:  # It is asked for every second, perhaps for days.
            logger.warning("Waiting for %s: %s", source.name, problem)
            logged_problem = problem


def _is_hopeless(fleet: Fleet) -> bool:
    if any(member.client.is_reachable for member in fleet.members):
        return False
    return all(member.status.is_hopeless for member in fleet.members if member.status.is_ours)
