"""An asyncio connection to one engine over ZeroMQ, in tokens. The frontend and the client library add text to it."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Self

import zmq
import zmq.asyncio

from ekiden_transport.client.streams import EngineClient
from ekiden_transport.client.watchdog import wait_until_stalled
from ekiden_transport.errors import EngineLostError, EngineUnavailableError, InvalidRequestError, NotFoundError
from ekiden_transport.net.keys import Key
from ekiden_transport.net.sockets import authenticate
from ekiden_transport.protocol import codec
from ekiden_transport.protocol.messages import (
    Call,
    CheckWeights,
    Debug,
    DebugName,
    EngineInfo,
    EngineMetrics,
    GetInfo,
    GetMetrics,
    GetTokenizer,
    LoadAdapter,
    Opening,
    Reply,
    Reset,
    ResetPrefixCache,
    Snapshot,
    Span,
    ToEngine,
    TokenizerFiles,
    UnloadAdapter,
    UpdateWeights,
    UploadSnapshot,
    opened_request,
)
from ekiden_transport.snapshots import read_in_parts

_BEHIND_FOR_S = 0.1
_BACKLOG_AT_ONCE = 64
_UPLOAD_PART_BYTES = 16 << 20


class EngineConnection(EngineClient):
    """An engine behind a ZeroMQ socket. Create one with `connect`.

    Once the engine is lost the connection stays closed, since its successor at that address may differ.
    """

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._uploading = asyncio.Lock()  # The engine keeps one upload for each client.
        self._socket = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        self._socket.sndhwm = 0
        self._socket.ipv6 = "[" in address
        self._socket.linger = 200
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._watch_for_disconnect())]

    @classmethod
    async def connect(cls, address: str, timeout_s: float | None, key: Key | None = None) -> Self:
        """Wait for an engine to answer at the address. The key is used only over TCP."""
        connection = cls(address)
        try:
            if key is not None and address.startswith("tcp://"):
                authenticate(connection._socket, key)
            connection._socket.connect(address)
            async with asyncio.timeout(timeout_s):
                info = await connection._call(GetInfo)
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

    async def metrics(self) -> EngineMetrics:
        metrics = await self._call(GetMetrics)
        assert isinstance(metrics, EngineMetrics)
        return metrics

    async def tokenizer_files(self) -> dict[str, bytes]:
        reply = await self._call(GetTokenizer)
        assert isinstance(reply, TokenizerFiles)
        return reply.files

    async def reset(self, keeps_tiers: bool = False) -> None:
        await self._call(lambda call_id: Reset(call_id, keeps_tiers))

    async def reset_prefix_cache(self, force: bool) -> bool:
        return bool(await self._call(lambda call_id: ResetPrefixCache(call_id, force)))

    async def debug(self, name: DebugName) -> list[Span]:
        spans = await self._call(lambda call_id: Debug(call_id, name))
        return spans if isinstance(spans, list) else []

    async def check_weights(self, snapshot: Snapshot) -> EngineInfo:
        self._check_takes_updates()
        info = await self._call_with(CheckWeights, snapshot)
        assert isinstance(info, EngineInfo)
        return info

    async def update_weights(self, snapshot: Snapshot) -> EngineInfo:
        self._check_takes_updates()
        info = await self._call_with(UpdateWeights, snapshot)
        assert isinstance(info, EngineInfo)
        return info

    async def load_adapter(self, snapshot: Snapshot) -> None:
        if not self.info.max_loras:
            raise InvalidRequestError(f"the engine at {self._address} was not started with --enable-lora")
        await self._call_with(LoadAdapter, snapshot)

    async def unload_adapter(self, digest: str) -> None:
        if self.info.max_loras:
            await self._call(lambda call_id: UnloadAdapter(call_id, digest))

    def time_out_after(self, timeout_s: float) -> None:
        """Fail the open requests and calls whenever the engine stalls for this long. It may yet recover."""

        async def watch() -> None:
            while await wait_until_stalled(self, timeout_s, is_needed=lambda: bool(self._streams or self._calls)):
                reason = f"the engine at {self._address} made no progress for {timeout_s:g} s"
                self._fail_streams(reason)
                self._fail_calls(reason)

        self._tasks.append(asyncio.create_task(watch()))

    def _check_takes_updates(self) -> None:
        """Refuse an update here, since an engine of an older release would never answer it."""
        if not self.info.takes_updates:
            raise InvalidRequestError(f"the engine at {self._address} was not started with --enable-weight-updates")

    def _fail_calls(self, reason: str) -> None:
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(EngineLostError(reason))

    def _disconnect(self, reason: str) -> None:
        self._fail_calls(reason)
        for task in self._tasks:
            task.cancel()
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    def _send(self, message: ToEngine) -> None:
        if self.closed.is_set():
            return
        if isinstance(message, Opening) and opened_request(message).images and self.info.takes_tile_frames:
            self._socket.send_multipart(codec.encode_with_tile_frames(message), copy=False)
        else:
            self._socket.send_multipart(codec.encode(message))

    async def _call(self, kind: Callable[[int], Call]) -> object:
        self._check_open()
        call_id = next(self._ids)
        reply = self._calls[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._send(kind(call_id))
            answer = await reply
        finally:
            del self._calls[call_id]
        if answer.failure is not None:
            raise answer.failure.to_error()
        return answer.value

    async def _call_with(self, kind: Callable[[int, Snapshot], Call], snapshot: Snapshot) -> object:
        """Make a call that names a snapshot, and send its files if the engine cannot see them."""
        with contextlib.suppress(NotFoundError):
            return await self._call(lambda call_id: kind(call_id, snapshot))
        async with self._uploading:
            parts, is_first = read_in_parts(snapshot, _UPLOAD_PART_BYTES), True
            while part := await asyncio.to_thread(next, parts, None):
                name, data, is_last = part
                await self._call(
                    functools.partial(UploadSnapshot, name=name, data=data, is_first=is_first, is_last=is_last)
                )
                is_first = False
            return await self._call(lambda call_id: kind(call_id, snapshot))

    async def _receive(self) -> None:
        """Deliver messages as they come, and give the streams' readers a turn after each.

        If that has long failed to keep up, deliver many at once, which the readers then merge and so handle faster.
        """
        caught_up_s = time.thread_time()  # A pause of the whole process is soon made good, so it does not count.
        while not self.closed.is_set():
            was_behind = self._has_message()
            self._deliver_frames(await self._socket.recv_multipart())
            if not was_behind:
                caught_up_s = time.thread_time()
            elif time.thread_time() > caught_up_s + _BEHIND_FOR_S:
                for _ in range(_BACKLOG_AT_ONCE):
                    if not self._has_message():
                        break
                    self._deliver_frames(await self._socket.recv_multipart())
            await asyncio.sleep(0)

    def _has_message(self) -> bool:
        return not self.closed.is_set() and bool(int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN)

    async def _watch_for_disconnect(self) -> None:
        await self._monitor.recv_multipart()
        while await self._socket.poll(0):  # noqa: ASYNC110 (what the engine sent before it went still counts)
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        problem = "has stopped" if hasattr(self, "info") else "hung up; both ends need the same cluster key, or none"
        self.close(f"the engine at {self._address} {problem}")

    def _deliver_frames(self, frames: list[bytes]) -> None:
        try:
            message = codec.decode_from_engine(frames)
        except codec.MalformedMessageError as error:
            # It may have held tokens, and a stream with a gap must not pass as a success.
            self.close(f"cannot read the engine at {self._address}: {error}")
            return
        if not isinstance(message, Reply):
            self._deliver(message)
        elif (reply := self._calls.get(message.call_id)) and not reply.done():
            reply.set_result(message)
