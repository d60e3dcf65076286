"""Notices an engine that has stalled, and empties one that is draining."""

import asyncio
import contextlib
import time

from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.roster import Roster
from ekiden_transport.client.streams import EngineClient, TokenStream
from ekiden_transport.errors import EkidenError

_CHECKS_PER_TIMEOUT = 10
_DRAIN_POLL_S = 0.01
_DRAIN_WAIT_S = 30

_drains: set[asyncio.Task[None]] = set()


async def wait_until_lost(client: EngineClient, stall_timeout_s: float) -> bool:
    """Return whether it stalled, rather than closed. An engine answers between the layers of a long prefill.

    Checks are counted rather than seconds, so that a pause of this process is not held against the engine.
    """
    interval_s, asking = stall_timeout_s / _CHECKS_PER_TIMEOUT, None
    try:
        while not client.closed.is_set():
            asking = asyncio.create_task(client.metrics())
            for _ in range(_CHECKS_PER_TIMEOUT):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(client.closed.wait(), interval_s)
                if asking.done():
                    break
            else:
                return not client.closed.is_set()
            if not asking.exception() and asking.result().device_wait_seconds > stall_timeout_s:
                return True
        return False
    finally:
        if asking is not None and not asking.cancel():
            asking.exception()


async def drain(member: Member, roster: Roster, awaits_leases: bool = True) -> bool:
    """Return whether it is empty: once it is, or no other is ready, or it takes long. Requests go on leaving."""
    member.is_draining = True
    _drains.add(moving := asyncio.create_task(_move_requests(member, roster)))
    moving.add_done_callback(_drains.discard)
    deadline_s = time.monotonic() + _DRAIN_WAIT_S
    with contextlib.suppress(TimeoutError, EkidenError):
        while member.state == "draining" and (roster.routable() or not member.num_in_flight):
            has_requests = member.num_in_flight > 0
            metrics = await asyncio.wait_for(member.client.metrics(), deadline_s - time.monotonic())
            if not (has_requests or (awaits_leases and metrics.leases)):
                return True
            await asyncio.sleep(_DRAIN_POLL_S)
    return False


async def _move_requests(member: Member, roster: Roster) -> None:
    asked: set[TokenStream] = set()
    while member.state == "draining" and member.generating:
        for stream in set(member.generating.values()) - asked if roster.routable() else ():
            stream.migrate()
            asked.add(stream)
        await asyncio.sleep(_DRAIN_POLL_S)
