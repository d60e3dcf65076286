"""Empties an engine, by moving its requests to the others."""

import asyncio
import contextlib

from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.members import Members
from ekiden_transport.client.streams import TokenStream
from ekiden_transport.errors import EkidenError

_WAIT_S = 30
_LEASE_POLL_S = 0.01  # An engine does not announce the end of a lease.

_drains: set[asyncio.Task[None]] = set()  # The event loop holds only weak references to tasks.


async def drain(member: Member, members: Members, awaits_leases: bool = True) -> bool:
    """Give an engine no more requests, move those that it has, and return whether it is now empty.

    It returns False early if no other engine is ready to take them, or after 30 s. They still leave when they can.
    With `awaits_leases`, the engine is empty only once it holds no KV for others either.
    """
    member.start_draining()
    moving = asyncio.create_task(_move_requests(member, members))
    _drains.add(moving)
    moving.add_done_callback(_drains.discard)
    with contextlib.suppress(TimeoutError, EkidenError):
        async with asyncio.timeout(_WAIT_S):
            while member.health == "draining" and member.num_in_flight and members.can_relieve(member):
                await members.next_change()
            while member.health == "draining" and not member.num_in_flight:
                metrics = await member.client.metrics()  # Its answer also shows that it has read every abort.
                if not (awaits_leases and metrics.leases):
                    return True
                await asyncio.sleep(_LEASE_POLL_S)
    return False


async def _move_requests(member: Member, members: Members) -> None:
    asked: set[TokenStream] = set()
    while member.health == "draining" and member.num_in_flight:
        if members.can_relieve(member):
            for stream in set(member.generating.values()) - asked:
                stream.migrate()
                asked.add(stream)
        await members.next_change()
