"""Starts the processes of a fleet's engines and connects to them, at first and whenever one has to be replaced."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from ekiden._launch.child import Child, Launch, Supervised
from ekiden_engine.backends.cuda.fallbacks import format_fallbacks, parse_fallbacks
from ekiden_frontend.fleet.supervisor import EngineSource
from ekiden_transport.client.connection import EngineConnection
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import EngineUnavailableError
from ekiden_transport.net.keys import Key

logger = logging.getLogger("ekiden")

_CONNECT_TIMEOUT_S = 60
_LEAST_START_TIMEOUT_S = 60


def time_allowed_to_replace(first_start_s: float) -> float:
    """A replacement loads beside engines that are busy, and so takes longer than they did."""
    return max(_LEAST_START_TIMEOUT_S, 10 * first_start_s)


async def start_engine(launch: Launch) -> Child:
    return await Child.start("ekiden._launch.engine_main", launch)


async def connect(child: Supervised, key: Key | None) -> EngineConnection:
    """Wait for a child to be ready, and connect to it, unless it exits first."""
    connecting = asyncio.create_task(EngineConnection.connect(await child.wait_until_ready(), _CONNECT_TIMEOUT_S, key))
    exiting = asyncio.create_task(child.wait_for_exit())
    try:
        await asyncio.wait([connecting, exiting], return_when=asyncio.FIRST_COMPLETED)
        if not connecting.done():
            raise EngineUnavailableError(f"{await child.describe_exit()} while it was starting")
        return connecting.result()
    finally:
        connecting.cancel()
        exiting.cancel()


async def agree_on_fallbacks(
    children: list[Supervised],
    clients: list[EngineConnection],
    launches: list[Launch],
    start: Callable[[Launch], Awaitable[Supervised]],
    key: Key | None,
) -> None:
    """Start engines again until each has every fallback that any has, since a race may show in only one self-test.

    `children` and `clients` are kept up to date. There is a client for each engine of the fleet that was started here.
    """
    while True:
        taken = [client.info.fingerprint["gpu_fallbacks"] for client in clients]
        if len(set(taken)) <= 1:
            return
        needed = format_fallbacks(parse_fallbacks(",".join(taken)))
        places = [place for place, own in enumerate(taken) if own != needed]
        for place in places:
            logger.warning("Starting %s again with --gpu-fallbacks %s, to pair", children[place].name, needed)
            clients[place].close()
            await children[place].stop()
            children[place] = await start(launches[place].with_config(gpu_fallbacks=needed))
        for place in places:
            clients[place] = await connect(children[place], key)


class OwnProcess(EngineSource):
    """An engine or an endpoint that this server has started. It keeps its `place` in `children` up to date.

    `connect` waits for a new child to be ready. With `always_kills`, a lost one gets no time to exit by itself.
    """

    is_ours = True

    def __init__(
        self,
        children: list[Supervised],
        place: int,
        start: Callable[[], Awaitable[Supervised]],
        connect: Callable[[Supervised], Awaitable[EngineClient]],
        start_timeout_s: float,
        always_kills: bool = False,
    ) -> None:
        self.name = children[place].name
        self._children = children
        self._place = place
        self._start = start
        self._connect = connect
        self._start_timeout_s = start_timeout_s
        self._always_kills = always_kills

    async def connect(self, note_start: Callable[[int], None]) -> EngineClient:
        child = self._children[self._place] = await self._start()
        note_start(child.pid)
        try:
            async with asyncio.timeout(self._start_timeout_s):
                return await self._connect(child)
        except TimeoutError:
            raise EngineUnavailableError(f"it was not ready within {self._start_timeout_s:.0f} s") from None

    async def stop(self, has_stalled: bool) -> str:
        child = self._children[self._place]
        if has_stalled or self._always_kills:
            child.kill()
        return await child.describe_exit()
