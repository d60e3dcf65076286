"""Runs changes one at a time, and each to its end."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ekiden_transport.errors import EngineUnavailableError

T = TypeVar("T")


class Turns:
    """A queue of changes, in order of arrival.

    A caller that is cancelled while it waits leaves the queue. Once its change has begun, that goes on without it.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._running: asyncio.Task[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    async def run(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        await self._lock.acquire()
        task = asyncio.create_task(change())
        self._running = task
        task.add_done_callback(self._end_turn)
        await asyncio.wait([task])  # Unlike awaiting the task itself, this passes no cancellation on.
        if task.cancelled():
            raise EngineUnavailableError("the server is shutting down")
        return task.result()

    def close(self) -> None:
        if self._running is not None:
            self._running.cancel()

    def _end_turn(self, task: asyncio.Task[Any]) -> None:
        self._lock.release()
        if not task.cancelled():
            task.exception()  # An error that nobody has read would be logged.
