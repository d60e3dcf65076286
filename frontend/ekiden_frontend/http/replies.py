"""JSON replies and event streams. Both notice a client that leaves without waiting for a write to fail."""

import asyncio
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
        ending, is_sending = framing.ending, False
        try:
            async for chunk in chunks:
                event = framing.event(chunk)
                is_sending = True
                await self._send({"type": "http.response.body", "body": event, "more_body": True})
                is_sending = False
        except Exception as error:
            if is_sending:  # The write has failed, so nobody is there to tell.
                raise
            ending = framing.event(framing.error(error)) + ending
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
