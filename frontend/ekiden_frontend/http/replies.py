"""JSON replies and event streams. Both notice a client that leaves without waiting for a write to fail."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import orjson
from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ekiden_frontend.http.errors import error_body

T = TypeVar("T")
Json = dict[str, Any]


class JsonResponse(Response):
    """A JSON reply, written by orjson."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


class Framing(NamedTuple, Generic[T]):
    """How an API writes a stream: each event, an error as its last event, and what follows them all.

    `keep_alive` gives what is sent to break a silence, or nothing if the stream is in the middle of an event. In SSE
    a blank line means nothing, and so does a comment, but MLC's router and `vllm bench` fail on those.
    """

    event: Callable[[T], bytes]
    error: Callable[[Exception], T]
    ending: bytes = b""
    keep_alive: Callable[[], bytes] = lambda: b"\n"


def named_event(chunk: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), orjson.dumps(chunk))


DATA_EVENTS: Framing[Json] = Framing(
    lambda chunk: b"data: %b\n\n" % orjson.dumps(chunk), error_body, b"data: [DONE]\n\n"
)


class EventStream(EventSourceResponse):
    """A streamed reply. `on_close` runs however the stream ends, even if it never starts.

    Proxies and clients give up on a silent stream, so it gets a keep-alive after each `keep_alive_s`, unless that is 0.
    """

    def __init__(
        self,
        chunks: AsyncIterator[T],
        framing: Framing[T],
        headers: Mapping[str, str],
        on_close: Callable[[], None],
        keep_alive_s: float = 0,
    ) -> None:
        # The library's pings come at fixed times, and so might land inside an event that is written in blocks.
        super().__init__(self._events(chunks, framing), headers=headers, ping=0)
        del self.headers["connection"]  # It says keep-alive even if the connection is about to close.
        self._on_close = on_close
        self._keep_alive_s = keep_alive_s
        self._last_sent_s = time.monotonic()
        self._is_sending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_close()

    async def _events(self, chunks: AsyncIterator[T], framing: Framing[T]) -> AsyncIterator[bytes]:
        """Write the events directly, and yield only the ending.

        The library opens a cancel scope for each event that is yielded to it, which adds half to its cost.
        """
        ending = framing.ending
        keeping_alive = asyncio.create_task(self._keep_alive(framing))
        try:
            async for chunk in chunks:
                event = framing.event(chunk)
                self._is_sending = True
                await self._send({"type": "http.response.body", "body": event, "more_body": True})
                self._is_sending, self._last_sent_s = False, time.monotonic()
        except Exception as error:
            if self._is_sending:  # The write has failed, so nobody is there to tell.
                raise
            ending = framing.event(framing.error(error)) + ending
        finally:
            keeping_alive.cancel()
        if ending:
            yield ending

    async def _keep_alive(self, framing: Framing[T]) -> None:
        while self._keep_alive_s:
            due_in_s = self._last_sent_s + self._keep_alive_s - time.monotonic()
            if due_in_s > 0:
                await asyncio.sleep(due_in_s)
                continue
            if not self._is_sending:  # Otherwise it is the reader that the stream waits for.
                await self._send({"type": "http.response.body", "body": framing.keep_alive(), "more_body": True})
            self._last_sent_s = time.monotonic()


async def unless_disconnected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, or cancel it and raise `ClientDisconnect`. The request's body must have been read."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
