"""Replaces the processes of a fleet when they die or stall."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from ekiden._launch.child import Child, Launch, Supervised
from ekiden_engine.backends.cuda.fallbacks import format_fallbacks, parse_fallbacks
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.health import wait_until_lost
from ekiden_frontend.fleet.member import Member
from ekiden_transport.client.connection import EngineConnection
from ekiden_transport.errors import EkidenError, EngineUnavailableError
from ekiden_transport.net.keys import Key
from ekiden_transport.support.tasks import run_together

logger = logging.getLogger("ekiden")

_CONNECT_TIMEOUT_S = 60
FAILED_STARTS_TO_GIVE_UP = 5
_FIRST_DELAY_S = 0.25
_LONGEST_DELAY_S = 8
_STABLE_AFTER_S = 10


class BackOff:
    """The delay before a replacement starts: none after a process that ran for a while, and then a doubling one."""

    def __init__(self) -> None:
        self._delay_s = 0.0
        self._ready_s: float | None = None

    def note_ready(self) -> None:
        self._ready_s = time.monotonic()

    async def wait(self) -> None:
        if self._ready_s is not None and time.monotonic() > self._ready_s + _STABLE_AFTER_S:
            self._delay_s = 0
        await asyncio.sleep(self._delay_s)
        self._delay_s = min(_LONGEST_DELAY_S, max(_FIRST_DELAY_S, 2 * self._delay_s))
        self._ready_s = None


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


class Supervisor:
    """Watches the engines that this server started, and starts a new one in the place of each that is lost.

    It keeps `children` up to date. They, their launches and `members` are in one order.
    """

    def __init__(
        self,
        members: list[tuple[Member, Fleet]],
        children: list[Supervised],
        launches: list[Launch],
        start: Callable[[Launch], Awaitable[Supervised]],
        key: Key | None,
        stall_timeout_s: float,
        start_timeout_s: float,
    ) -> None:
        self._members = members
        self._start = start
        self._key = key
        self._children = children
        self._launches = launches
        self._stall_timeout_s = stall_timeout_s
        self._start_timeout_s = start_timeout_s
        self._failed_starts = Counter[Member]()

    async def run(self) -> None:
        """Supervise for ever. Raises `EngineUnavailableError` once a fleet has no engine left, and none will start."""
        await run_together(asyncio.Event().wait(), *map(self._keep_alive, range(len(self._children))))

    async def _keep_alive(self, place: int) -> None:
        member, _ = self._members[place]
        back_off = BackOff()
        while True:
            child = self._children[place]
            if await wait_until_lost(member.client, self._stall_timeout_s):
                reason = f"{child.name} made no progress for {self._stall_timeout_s:g} s"
                member.client.close(reason)
                child.kill()
                await child.stop()
            else:
                reason = await child.describe_exit()
            logger.error("%s, and is being replaced", reason)
            while not member.client.is_reachable:
                await back_off.wait()
                await self._try_to_replace(place)
            back_off.note_ready()

    async def _try_to_replace(self, place: int) -> None:
        member, fleet = self._members[place]
        launch = self._launches[place].with_config(
            # With less free memory it would choose a smaller pool, which might not hold the requests that are waiting.
            kv_tokens=member.client.info.kv_tokens,
            # It can pair only if it does without the same variants, even those that would pass its own self-test.
            gpu_fallbacks=member.client.info.fingerprint["gpu_fallbacks"],
        )
        client = None
        try:
            child = self._children[place] = await self._start(launch)
            member.is_starting, member.pid = True, child.pid
            client = await asyncio.wait_for(connect(child, self._key), self._start_timeout_s)
            fleet.check_can_join(client.info)
        except (EkidenError, OSError) as error:
            member.is_starting = False
            if client is not None:
                client.close()
            await self._children[place].stop()
            self._note_failed_start(place, str(error) or f"it was not ready within {self._start_timeout_s:.0f} s")
        else:
            member.attach(client)
            member.incidents.restarts += 1
            self._failed_starts[member] = 0
            logger.info("Replaced %s", child.name)

    def _note_failed_start(self, place: int, reason: str) -> None:
        member, fleet = self._members[place]
        self._failed_starts[member] += 1
        logger.error("Could not replace %s: %s", self._children[place].name, reason)
        fewest = min(self._failed_starts[each] for each, own in self._members if own is fleet)
        if fewest >= FAILED_STARTS_TO_GIVE_UP and not any(each.client.is_reachable for each in fleet.members):
            raise EngineUnavailableError(f"no engine is left, and none will start: {reason}")
