"""Notices an engine that has stopped answering, though its connection is still open."""

import asyncio
import contextlib
from collections.abc import Callable

from ekiden_transport.client.streams import EngineClient

_CHECKS_PER_TIMEOUT = 10


async def wait_until_stalled(
    client: EngineClient, timeout_s: float, is_needed: Callable[[], bool] = lambda: True
) -> bool:
    """Wait until the engine stalls or its connection closes, and return whether it stalled.

    It has stalled once it has not answered, or has waited for its GPU, for `timeout_s`. It is asked only while it
    `is_needed`. Intervals are counted rather than seconds, so that a pause of this process is not held against it.
    """
    interval_s = min(timeout_s, client.info.silence_timeout_s) / _CHECKS_PER_TIMEOUT
    asking: asyncio.Task[float] | None = None
    unanswered_s = 0.0
    try:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    await client.closed.wait()
            if client.closed.is_set():
                return False
            if asking is not None and not asking.done():
                unanswered_s += interval_s
                if unanswered_s >= timeout_s:
                    return True
            elif asking is not None and not asking.exception() and asking.result() > timeout_s:
                return True
            else:
                asking = asyncio.create_task(client.check_health()) if is_needed() else None
                unanswered_s = 0
    finally:
        if asking is not None and not asking.cancel() and not asking.cancelled():
            asking.exception()  # An error that nobody has read would be logged.
