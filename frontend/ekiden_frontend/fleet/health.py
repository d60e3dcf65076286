"""Notices an engine that has stalled, and empties one that is draining."""

import asyncio
import contextlib
import time

from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.members import Members
from ekiden_transport.client.streams import EngineClient, TokenStream
from ekiden_transport.errors import EkidenError

_CHECKS_PER_TIMEOUT = 10
_DRAIN_POLL_S = 0.01
_DRAIN_WAIT_S = 30

_drains: set[asyncio.Task[None]] = set()  # The event loop holds only weak references to tasks.


async def wait_until_lost(client: EngineClient, stall_timeout_s: float) -> bool:
    """Wait until the engine's connection closes or the engine stalls, and return whether it stalled.

    The engine is asked for its metrics, which it gives even between the layers of a long prefill. Checks are counted
    rather than seconds, so that a pause of this process is not held against the engine.
    """
    interval_s = stall_timeout_s / _CHECKS_PER_TIMEOUT
    asking = None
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
            asking.exception()  # An error that nobody has read would be logged.


async def drain(member: Member, members: Members, awaits_leases: bool = True) -> bool:
    """Give an engine no more requests, move those that it has, and return whether it is now empty.

    It returns False early if no other engine is ready to take them, or after 30 s. They still leave when they can.
    With `awaits_leases`, the engine is empty only once it holds no KV for others either.
    """
    member.is_draining = True
    moving = asyncio.create_task(_move_requests(member, members))
    _drains.add(moving)
    moving.add_done_callback(_drains.discard)
    deadline_s = time.monotonic() + _DRAIN_WAIT_S
    with contextlib.suppress(TimeoutError, EkidenError):
        while member.health == "draining" and (members.routable() or not member.num_in_flight):
            has_requests = member.num_in_flight > 0
            metrics = await asyncio.wait_for(member.client.metrics(), deadline_s - time.monotonic())
            if not (has_requests or (awaits_leases and metrics.leases)):
                return True
            await asyncio.sleep(_DRAIN_POLL_S)
    return False


async def _move_requests(member: Member, members: Members) -> None:
    asked: set[TokenStream] = set()
    while member.health == "draining" and member.generating:
        if members.routable():
            for stream in set(member.generating.values()) - asked:
                stream.migrate()
                asked.add(stream)
        await asyncio.sleep(_DRAIN_POLL_S)
