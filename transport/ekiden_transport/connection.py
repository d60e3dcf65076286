"""An asyncio connection to one engine, in tokens. The frontend and the client library add text to it."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Self

import zmq
import zmq.asyncio
from msgspec.structs import replace

from ekiden_transport import codec
from ekiden_transport.errors import EkidenError, EngineUnavailableError
from ekiden_transport.messages import (
    Abort,
    Call,
    EngineInfo,
    EngineMetrics,
    FromEngine,
    GetInfo,
    GetMetrics,
    GetTokenizer,
    Reply,
    Reset,
    Submit,
    ToEngine,
    TokenizerFiles,
    TokenOutput,
)
from ekiden_transport.validation import check_queue_room


class TokenStream:
    """The outputs of one request, until each choice has finished. Closing it early aborts the request."""

    def __init__(self, connection: "EngineConnection", request: Submit, wire_id: str) -> None:
        self.request_id = request.request_id
        self._connection = connection
        self._wire_id = wire_id
        self._open_choices = set(range(request.sampling.n))
        self._inbox: asyncio.Queue[TokenOutput | EkidenError] = asyncio.Queue()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenOutput:
        while self._open_choices:
            output = await self._inbox.get()
            if isinstance(output, EkidenError):
                self._open_choices.clear()
                raise output
            if output.choice in self._open_choices:
                if output.finish_reason is not None:
                    self._open_choices.remove(output.choice)
                return output
        raise StopAsyncIteration

    def drop_choice(self, choice: int) -> None:
        """Stop one choice, and ignore whatever more arrives for it."""
        if choice in self._open_choices:
            self._open_choices.remove(choice)
            self._connection._send(Abort(self._wire_id, choice))

    def close(self) -> None:
        if self._connection._streams.pop(self._wire_id, None) and self._open_choices:
            self._connection._send(Abort(self._wire_id))
        self._open_choices.clear()


class EngineConnection:
    """Create one with `connect`. Once the engine is lost the connection stays closed: a successor may differ."""

    info: EngineInfo

    def __init__(self, address: str) -> None:
        self.closed = asyncio.Event()
        self._address = address
        self._close_reason = ""
        self._ids = itertools.count()
        self._streams: dict[str, TokenStream] = {}
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        self._socket.sndhwm = 0  # Sending never waits, so an abort can be sent while a task is being cancelled.
        self._socket.ipv6 = "[" in address
        self._socket.linger = 200
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._watch_for_disconnect())]

    @classmethod
    async def connect(cls, address: str, timeout_s: float) -> Self:
        connection = cls(address)
        try:
            connection._socket.connect(address)
            info = await asyncio.wait_for(connection._call(GetInfo), timeout_s)
        except BaseException as error:
            connection.close()
            if isinstance(error, zmq.ZMQError):
                raise EngineUnavailableError(f"{address!r} is not an address such as ipc:///path/to/socket") from None
            if isinstance(error, TimeoutError):
                raise EngineUnavailableError(f"no engine answered at {address} within {timeout_s:g} s") from None
            raise
        assert isinstance(info, EngineInfo)
        connection.info = info
        return connection

    def check_available(self, num_requests: int = 1) -> None:
        """Raise `EngineUnavailableError` unless that many more requests can be submitted now."""
        self._check_open()
        check_queue_room(len(self._streams), num_requests, self.info)

    def submit(self, request: Submit) -> TokenStream:
        """Send a request that `accept_request` has passed. The caller must close the stream."""
        self.check_available()
        # Callers may reuse an id while late outputs of its last use are still on their way.
        wire_id = f"{request.request_id}#{next(self._ids)}"
        self._send(replace(request, request_id=wire_id))
        stream = self._streams[wire_id] = TokenStream(self, request, wire_id)
        return stream

    def abort(self, request_id: str) -> None:
        """End the open requests with this id. Their streams finish with the reason `abort`."""
        for wire_id, stream in self._streams.items():
            if stream.request_id == request_id:
                self._send(Abort(wire_id))

    async def metrics(self) -> EngineMetrics:
        metrics = await self._call(GetMetrics)
        assert isinstance(metrics, EngineMetrics)
        return metrics

    async def tokenizer_files(self) -> dict[str, bytes]:
        reply = await self._call(GetTokenizer)
        assert isinstance(reply, TokenizerFiles)
        return reply.files

    async def reset(self) -> None:
        await self._call(Reset)

    def close(self, reason: str = "the connection to the engine is closed") -> None:
        """Abort every open request, and fail its stream and any waiting call with `reason`."""
        if self.closed.is_set():
            return
        for wire_id, stream in self._streams.items():
            self._send(Abort(wire_id))
            stream._inbox.put_nowait(EngineUnavailableError(reason))
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(EngineUnavailableError(reason))
        self._close_reason = reason
        self.closed.set()
        for task in self._tasks:
            task.cancel()
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise EngineUnavailableError(self._close_reason)

    def _send(self, message: ToEngine) -> None:
        if not self.closed.is_set():
            self._socket.send_multipart(codec.encode(message))

    async def _call(self, kind: Callable[[int], Call]) -> object:
        self._check_open()
        call_id = next(self._ids)
        reply = self._calls[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._send(kind(call_id))
            return (await reply).value
        finally:
            del self._calls[call_id]

    async def _receive(self) -> None:
        while not self.closed.is_set():
            self._deliver_frames(await self._socket.recv_multipart())
            await asyncio.sleep(0)  # A backlog would otherwise keep the loop from the streams' readers.

    async def _watch_for_disconnect(self) -> None:
        await self._monitor.recv_multipart()
        while await self._socket.poll(0):  # noqa: ASYNC110 (what the engine sent before it went still counts)
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        self.close(f"the engine at {self._address} has stopped")

    def _deliver_frames(self, frames: list[bytes]) -> None:
        try:
            self._deliver(codec.decode_from_engine(frames))
        except codec.MalformedMessageError as error:
            # It may have held tokens, and a stream with a gap must not pass as a success.
            self.close(f"cannot read the engine at {self._address}: {error}")

    def _deliver(self, message: FromEngine) -> None:
        if isinstance(message, Reply):
            if (reply := self._calls.get(message.call_id)) and not reply.done():
                reply.set_result(message)
            return
        for output in message.tokens:
            if stream := self._streams.get(output.request_id):
                stream._inbox.put_nowait(output)
        for failure in message.failures:
            if stream := self._streams.get(failure.request_id):
                stream._inbox.put_nowait(failure.to_error())
