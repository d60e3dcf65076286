"""What every engine behind a separate HTTP server has: health checks, calls for operators, and a task for each call."""

import asyncio
import contextlib
import logging
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import aiohttp
import msgspec
import orjson

from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import (
    EkidenError,
    EngineLostError,
    EngineUnavailableError,
    InvalidRequestError,
    NotFoundError,
    RequestFailedError,
)
from ekiden_transport.protocol.fingerprint import describe_difference
from ekiden_transport.protocol.messages import DebugName, EngineInfo, EngineMetrics, Outputs, Span

logger = logging.getLogger(__name__)

Json = dict[str, Any]

QUICK = aiohttp.ClientTimeout(total=10)
UNREACHABLE = (aiohttp.ClientError, TimeoutError)
_CONNECT_TIMEOUT_S = 5
_CHECKS_PER_SILENCE = 10
_DOWN = "it is down"


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """The session for all endpoints. Queues can be long, so no call has a time limit; a failed health check ends it."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # Servers commonly close idle ones at 5 s.
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
    )


async def describe_engines(session: aiohttp.ClientSession, url: str) -> list[Json]:
    """The entries of a server's `/admin/engines`. One that is not Ekiden has none."""
    try:
        async with session.get(f"{url}/admin/engines", timeout=QUICK) as response:
            return list((await response.json())["engines"]) if response.ok else []
    except (*UNREACHABLE, KeyError, ValueError) as error:
        raise EngineUnavailableError(f"cannot read the endpoint {url}: {error!r}") from None


async def read_fingerprint(session: aiohttp.ClientSession, url: str) -> dict[str, str] | None:
    """A server's fingerprint: None if it is down, and empty if it is not Ekiden.

    This is also the health check, since MLC has no /health.
    """
    with contextlib.suppress(*UNREACHABLE, ValueError):
        async with session.get(f"{url}/v1/models", timeout=QUICK) as response:
            match orjson.loads(await response.read()) if response.ok else None:
                case {"data": [{"ekiden_fingerprint": dict(fingerprint)}, *_]}:
                    return fingerprint
                case dict():
                    return {}
    return None


def read_error(status: int | None, body: bytes) -> EkidenError:
    """The error in an endpoint's reply, so that the client gets the endpoint's own status and message."""
    try:
        error = orjson.loads(body)["error"]
        message, param = str(error["message"]), error.get("param")
    except (ValueError, TypeError, KeyError):
        message, param = body[:500].decode(errors="replace"), None
    if status in (429, 503):
        return EngineUnavailableError(message)
    if status == 404:
        return NotFoundError(message, param)
    if status in (400, 413, 422):
        return InvalidRequestError(message, param)
    return RequestFailedError(message)


class Endpoint(EngineClient):
    """A separate server, used as one engine. A subclass turns the engine's messages into its HTTP calls.

    It is left out of routing while it is down, or has been replaced by a server with another fingerprint.
    """

    def __init__(self, url: str, session: aiohttp.ClientSession, info: EngineInfo) -> None:
        super().__init__()
        self.info = info
        self.url = url
        self._session = session
        self._problem = ""
        self._tasks: set[asyncio.Task[None]] = set()
        self.note_up()
        self._spawn(self._watch_health())

    @property
    def is_reachable(self) -> bool:
        return not self._problem and super().is_reachable

    @property
    def down_for_s(self) -> float:
        return time.monotonic() - self._answered_s if self._problem == _DOWN else 0

    def note_up(self) -> None:
        """Count `down_for_s` from now."""
        self._answered_s = time.monotonic()

    async def metrics(self) -> EngineMetrics:
        """The sums over the server's engines."""
        total: Json = {}
        for engine in await describe_engines(self._session, self.url):
            total = _summed(total, {name: engine[name] for name in EngineMetrics.__struct_fields__ if name in engine})
        return msgspec.convert(total, EngineMetrics, str_keys=True)

    async def reset(self) -> None:
        await self._operate("/debug/reset_engine")

    async def reset_prefix_cache(self, force: bool) -> bool:
        return bool((await self._operate(f"/reset_prefix_cache?reset_running_requests={force}"))["success"])

    async def debug(self, name: DebugName) -> list[Span]:
        """Start or stop the profiler. The trace is not fetched: an endpoint keeps its own, under its own ids."""
        if name != "read_trace":
            await self._operate(f"/debug/cuda_profiler_{name.removesuffix('_profile')}")
        return []

    @abstractmethod
    def _abandon(self, request_id: str) -> None:
        """Abort a request on the server, and forget it. An unknown one is ignored."""

    def _disconnect(self, reason: str) -> None:
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _spawn_for(self, request_id: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a call for a request, which fails if the call does."""

        def settle(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._abandon(request_id)
                self._fail(request_id, self._explain(error))

        task = self._spawn(work)
        task.add_done_callback(settle)
        return task

    @contextlib.asynccontextmanager
    async def _post(self, path: str, data: bytes, media_type: str) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield the reply if its status is 200, and raise its error otherwise."""
        async with self._session.post(self.url + path, data=data, headers={"content-type": media_type}) as reply:
            if reply.status == 503 and not await self._is_accepting():
                raise self._lose("takes no new requests")
            if reply.status != 200:
                raise read_error(reply.status, await reply.read())
            yield reply

    async def _operate(self, path: str) -> Any:
        try:
            async with self._session.post(self.url + path, json={"model": None}, timeout=QUICK) as reply:
                if reply.status != 200:
                    raise NotFoundError(f"the endpoint {self.url} answered {path} with status {reply.status}")
                return await reply.json()
        except UNREACHABLE as error:
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> EkidenError:
        if isinstance(error, EkidenError):
            return error
        if isinstance(error, UNREACHABLE):
            return self._lose(f"is unreachable: {error!r}")
        return RequestFailedError(f"cannot read the reply of the endpoint {self.url}: {error!r}")

    def _lose(self, problem: str) -> EngineLostError:
        """Leave the endpoint out until its next health check, and return the error for the request that found out."""
        self._problem = self._problem or _DOWN
        return EngineLostError(f"the endpoint {self.url} {problem}")

    async def _is_accepting(self) -> bool:
        """Whether it takes new requests. An Ekiden server does not while it replaces its engine or shuts down."""
        with contextlib.suppress(*UNREACHABLE):
            async with self._session.get(f"{self.url}/health", timeout=QUICK) as response:
                return response.status != 503
        return False

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(self.info.silence_timeout_s / _CHECKS_PER_SILENCE)
            fingerprint = await read_fingerprint(self._session, self.url)
            if fingerprint is not None:
                self.note_up()
            problem = _DOWN if fingerprint is None else describe_difference(self.info.fingerprint, fingerprint)
            is_lost = bool(problem)
            if not is_lost and not await self._is_accepting():
                problem = "it takes no new requests"
            if problem != self._problem:
                logger.warning("The endpoint %s %s", self.url, f"is left out: {problem!r}" if problem else "is back")
            self._problem = problem
            if is_lost:
                self._fail_streams(f"the endpoint {self.url} is left out: {problem}")
            else:
                self._deliver(Outputs())  # A sign of life, as an engine sends.


def _summed(total: Any, more: Any) -> Any:
    """The sum of two numbers, or of two lists or dicts of them. None is nothing."""
    if total is None:
        return more
    if more is None:
        return total
    if isinstance(total, dict):
        return {key: _summed(total.get(key), more.get(key)) for key in total | more}
    if isinstance(total, list):
        return list(map(_summed, total, more))
    return total + more
