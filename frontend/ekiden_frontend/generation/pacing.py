"""Lets one request's long work share the event loop with everybody's streams."""

import asyncio
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_TURN_S = 0.01
# A token takes several rounds of the loop to get from an engine to its socket, and `sleep(0)` would allow only one.
_PAUSE_S = 0.001


class Pacer:
    """Call `pause` between the steps of some work. It waits only once they have held the loop for a while."""

    def __init__(self) -> None:
        self._turn_end_s = time.monotonic() + _TURN_S

    async def pause(self) -> None:
        if time.monotonic() > self._turn_end_s:
            await asyncio.sleep(_PAUSE_S)
            self._turn_end_s = time.monotonic() + _TURN_S


async def paced(step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Take one step, such as checking a body, and pause after it if it was long."""
    pacer = Pacer()
    result = step(*args, **kwargs)
    await pacer.pause()
    return result
