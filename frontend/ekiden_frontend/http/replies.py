"""JSON replies and event streams. Both notice a client that leaves without waiting for a write to fail."""

import asyncio
import contextlib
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

_SEND_TIMEOUT_S = 300  # A client that reads nothing for this long gives up its place in the queue.


class JsonResponse(Response):
    """A JSON reply, written by orjson."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


class Framing(NamedTuple, Generic[T]):
    """How an API writes a stream: each event, an error as its last event, and what follows them all."""

    event: Callable[[T], bytes]
    error: Callable[[Exception], T]
    ending: bytes = b""


def named_event(chunk: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), orjson.dumps(chunk))


DATA_EVENTS: Framing[Json] = Framing(
    lambda chunk: b"data: %b\n\n" % orjson.dumps(chunk), error_body, b"data: [DONE]\n\n"
)


class EventStream(EventSourceResponse):
    """A streamed reply. `on_close` runs however the stream ends, even if it never starts."""

    def __init__(
        self, chunks: AsyncIterator[T], framing: Framing[T], headers: Mapping[str, str], on_close: Callable[[], None]
    ) -> None:
        # No pings: they break common clients.
        super().__init__(self._events(chunks, framing), headers=headers, ping=0)
        self._on_close = on_close
        self._sending_since_s: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as deadline:
                    self._watch_sends(deadline)
                    await super().__call__(scope, receive, send)
        finally:
            self._timer.cancel()
            self._on_close()

    def _watch_sends(self, deadline: asyncio.Timeout) -> None:
        """End the stream if a write has waited too long. One timer does it, since one for each write is costly."""
        waited_s = 0 if self._sending_since_s is None else time.monotonic() - self._sending_since_s
        if waited_s >= _SEND_TIMEOUT_S:
            deadline.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(_SEND_TIMEOUT_S - waited_s, self._watch_sends, deadline)

    async def _events(self, chunks: AsyncIterator[T], framing: Framing[T]) -> AsyncIterator[bytes]:
        """Write the events directly, and yield only the ending.

        The library opens a cancel scope for each event that is yielded to it, which adds half to its cost.
        """
        ending = framing.ending
        try:
            async for chunk in chunks:
                event = framing.event(chunk)
                self._sending_since_s = time.monotonic()
                await self._send({"type": "http.response.body", "body": event, "more_body": True})
                self._sending_since_s = None
        except Exception as error:
            if self._sending_since_s is not None:  # The write has failed, so nobody is there to tell.
                raise
            ending = framing.event(framing.error(error)) + ending
        self._sending_since_s = time.monotonic()
        if ending:
            yield ending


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
