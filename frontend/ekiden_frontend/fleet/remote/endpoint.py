"""What every engine behind a separate HTTP server has: health checks, calls for operators, and a task for each call."""

import asyncio
import contextlib
import errno
import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import aiohttp
import msgspec
import orjson

from ekiden_frontend.fleet.remote import wire
from ekiden_frontend.fleet.totals import total_metrics
from ekiden_transport.client.streams import EngineClient, TokenStream
from ekiden_transport.errors import (
    EkidenError,
    EngineLostError,
    EngineUnavailableError,
    InvalidRequestError,
    NotFoundError,
    RequestFailedError,
    RequestState,
)
from ekiden_transport.protocol.fingerprint import describe_difference
from ekiden_transport.protocol.messages import DebugName, EngineInfo, EngineMetrics, Opening, Outputs, Span

logger = logging.getLogger(__name__)

Json = dict[str, Any]

QUICK = aiohttp.ClientTimeout(total=10)
UNREACHABLE = (aiohttp.ClientError, TimeoutError)
_CONNECT_TIMEOUT_S = 5
_RETRY_S = 0.25
_INCIDENTS = ("restarts", "failovers", "migrations")


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """The session for all endpoints. Queues can be long, so no call has a time limit; a failed health check ends it."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # Servers commonly close idle ones at 5 s.
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
    )


def describe(error: BaseException) -> str:
    """An error of a call, for a message. Its `repr` may have the call's headers, and so the API key."""
    return f"{type(error).__name__} {str(error)[:500]!r}"


async def describe_engines(session: aiohttp.ClientSession, url: str) -> list[Json]:
    """The entries of a server's `/admin/engines`. One that is not Ekiden has none."""
    try:
        async with session.get(f"{url}/admin/engines", timeout=QUICK) as response:
            return list((await response.json())["engines"]) if response.ok else []
    except (*UNREACHABLE, KeyError, ValueError) as error:
        raise EngineUnavailableError(f"cannot read the endpoint {url}: {describe(error)}") from None


async def is_serving(session: aiohttp.ClientSession, url: str) -> bool:
    with contextlib.suppress(*UNREACHABLE):
        return await _read_fingerprint(session, url, QUICK) is not None
    return False


async def _read_fingerprint(
    session: aiohttp.ClientSession, url: str, limit: aiohttp.ClientTimeout
) -> dict[str, str] | None:
    """A server's fingerprint: None if it answers with an error, and empty if it is not Ekiden.

    This is also the health check, since MLC has no /health.
    """
    async with session.get(f"{url}/v1/models", timeout=limit) as response:
        with contextlib.suppress(ValueError):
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

    As with any engine, the connection closes for good once the server is down, or has another fingerprint. While it
    only takes no new requests, it is left out of routing, and keeps those that it has.
    """

    def __init__(self, url: str, session: aiohttp.ClientSession, info: EngineInfo) -> None:
        super().__init__()
        self.info = info
        self.url = url
        self.engine_pid = info.pid
        self._session = session
        self._is_accepting = True
        self._tasks: set[asyncio.Task[None]] = set()
        self._incidents: Counter[str] | None = None  # The server's own counts, when they were last read.
        self._new_incidents = Counter[str]()

    @property
    def is_reachable(self) -> bool:
        return self._is_accepting and super().is_reachable

    def open(self, message: Opening) -> TokenStream:
        stream = super().open(message)
        stream.has_started = True  # A server does not say which requests are in its steps.
        return stream

    async def check_health(self) -> float:
        """Wait for any answer, since even a refusal is a sign of life. A server watches its own engines' GPUs."""
        while not self.closed.is_set():
            try:
                fingerprint = await _read_fingerprint(self._session, self.url, self._session.timeout)
            except UNREACHABLE as error:
                if isinstance(error, OSError) and error.errno == errno.ECONNREFUSED:
                    self._leave_out("nothing listens there")
                else:  # A busy server may drop a connection. If it drops them all, that is a stall.
                    self._note_accepting(False)
                    await asyncio.sleep(_RETRY_S)
                continue
            if fingerprint is not None and (difference := describe_difference(self.info.fingerprint, fingerprint)):
                self._leave_out(difference)
            else:
                self._deliver(Outputs())  # As an engine would, to say that it is there.
                self._note_accepting(fingerprint is not None and await self._ask_if_accepting())
            break
        return 0

    async def metrics(self) -> EngineMetrics:
        """The sums over the server's engines."""
        self._check_open()
        engines = await describe_engines(self._session, self.url)
        incidents = Counter({name: sum(each.get(name, 0) for each in engines) for name in _INCIDENTS})
        if self._incidents is not None:
            self._new_incidents += incidents - self._incidents
        self._incidents = incidents
        self.engine_pid = engines[0]["pid"] if engines else 0
        return total_metrics(msgspec.convert(each, EngineMetrics, str_keys=True) for each in engines)

    def take_incidents(self) -> Counter[str]:
        taken, self._new_incidents = self._new_incidents, Counter()
        return taken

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
    async def _post(self, path: str, data: bytes, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield the reply if its status is 200, and raise its error otherwise."""
        async with self._session.post(self.url + path, data=data, headers=headers) as reply:
            if reply.status == 503 and not await self._ask_if_accepting():
                raise self._lose("takes no new requests", "unsent")
            if reply.status == wire.OTHER_FINGERPRINT:
                raise self._lose("has another fingerprint now", "unsent")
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
            is_unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            return self._lose(f"is unreachable: {describe(error)}", "unsent" if is_unsent else "running")
        return RequestFailedError(f"cannot read the reply of the endpoint {self.url}: {describe(error)}")

    def _leave_out(self, problem: str) -> None:
        logger.warning("The endpoint %s is left out: %s", self.url, problem)
        self.close(f"the endpoint {self.url} is left out: {problem}")

    def _lose(self, problem: str, request_state: RequestState = "running") -> EngineLostError:
        """Leave the endpoint out until its next health check, and return the error for the request that found out."""
        self._note_accepting(False)
        return EngineLostError(f"the endpoint {self.url} {problem}", request_state)

    def _note_accepting(self, is_accepting: bool) -> None:
        if is_accepting != self._is_accepting and not self.closed.is_set():
            logger.warning("The endpoint %s %s", self.url, "is back" if is_accepting else "takes no new requests")
            self._is_accepting = is_accepting
            self.on_change()

    async def _ask_if_accepting(self) -> bool:
        """Whether it takes new requests. An Ekiden server does not while it replaces its engine or shuts down."""
        with contextlib.suppress(*UNREACHABLE):
            async with self._session.get(f"{self.url}/health", timeout=QUICK) as response:
                return response.status != 503
        return False
