"""Runs coroutines side by side, so that none outlives its caller."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def run_together(*work: Coroutine[Any, Any, T]) -> list[T]:
    """Run coroutines concurrently, and return their results in order.

    The first error cancels the rest, and is raised as it is, where a `TaskGroup` would wrap it.
    """
    tasks = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
