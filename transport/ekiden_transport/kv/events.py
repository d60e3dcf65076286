"""Announces changes to an engine's prefix cache over ZeroMQ PUB, in vLLM's format."""

import contextlib
import logging
import time
from collections import deque
from typing import Annotated, Any, Literal, Self

import msgspec
import zmq
from msgspec import Meta, Struct

from ekiden_transport.errors import StartupError

logger = logging.getLogger(__name__)

_END_OF_REPLAY = (-1).to_bytes(8, signed=True)


class BlockStored(Struct, tag=True):
    """Consecutive blocks have entered the prefix cache."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = "GPU"  # Subscribers take this to mean the pool that the engine computes in.
    lora_name: None = None
    extra_keys: list[list[str] | None] | None = None


class BlockRemoved(Struct, tag=True):
    """Blocks have left the prefix cache."""

    block_hashes: list[int]
    medium: str = "GPU"


class AllBlocksCleared(Struct, tag=True):
    """The prefix cache has been emptied."""


KvEvent = BlockStored | BlockRemoved | AllBlocksCleared


class KvEventsConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The value of `--kv-events-config`, whose fields are vLLM's."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str | None = None
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: Annotated[int, Meta(ge=0, lt=2**31)] = 10000
    hwm: Annotated[int, Meta(ge=0, lt=2**31)] = 100000
    max_queue_size: int = 0  # Accepted and unused: it sizes a queue that only vLLM's publisher has.
    event_format: Literal["map", "array"] = "map"

    @classmethod
    def parse(cls, text: str | None) -> Self | None:
        """Read the flag's JSON. Return None if it leaves events off."""
        try:
            config = msgspec.json.decode(text or "{}", type=cls)
        except msgspec.DecodeError as error:
            raise StartupError(
                f"cannot read --kv-events-config: {error}; give a JSON object with vLLM's fields"
            ) from None
        return config if config.enable_kv_cache_events and config.publisher == "zmq" else None


class KvEventPublisher(contextlib.AbstractContextManager["KvEventPublisher"]):
    """Publishes one engine's events in numbered batches, and replays recent ones to a subscriber that asks."""

    def __init__(self, config: KvEventsConfig, engine_id: int) -> None:
        self._config = config
        self._engine_id = engine_id
        self._sequence = 0
        self._sent: deque[list[bytes]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._context = zmq.Context()
        self._context.linger = 0
        self._context.sndhwm = config.hwm
        self._context.maxmsgsize = 1 << 16
        self._socket = self._context.socket(zmq.PUB)
        self.replay_socket = self._context.socket(zmq.ROUTER)
        endpoint = config.endpoint or "tcp://127.0.0.1:5557"
        try:
            binds = config.endpoint is None or "*" in endpoint or "::" in endpoint or not endpoint.startswith("tcp:")
            self._open(self._socket, endpoint, binds)
            if config.replay_endpoint:
                self._open(self.replay_socket, config.replay_endpoint, binds=True)
        except StartupError:
            self._context.destroy()
            raise

    def __exit__(self, *exception: object) -> None:
        self._context.destroy()

    def publish(self, events: list[KvEvent]) -> None:
        written: list[Any] = events
        if self._config.event_format == "array":
            written = [(type(each).__name__, *msgspec.structs.astuple(each)) for each in events]
        payload = msgspec.msgpack.encode((time.time(), written, self._engine_id))
        frames = [self._config.topic.encode(), self._sequence.to_bytes(8), payload]
        self._sequence += 1
        self._sent.append(frames)
        self._socket.send_multipart(frames)

    def answer_replay(self) -> None:
        """Send a subscriber the buffered batches from the number that it asks for.

        Call this when `replay_socket` is readable.
        """
        match self.replay_socket.recv_multipart():
            case [client, b"", start] if len(start) == 8:
                missed = (frames for frames in self._sent if frames[1] >= start)
                for frames in (*missed, [b"", _END_OF_REPLAY, b""]):
                    self.replay_socket.send_multipart([client, b"", *frames])

    def _open(self, socket: zmq.Socket[bytes], endpoint: str, binds: bool) -> None:
        """Bind or connect a socket to this engine's own variant of `endpoint`.

        Engines that bind need an address each. So that vLLM's subscribers find them, every TCP port is offset by the
        engine's id, even one that is connected to.
        """
        host, _, port = endpoint.rpartition(":")
        if endpoint.startswith("tcp:") and port.isdecimal():
            endpoint = f"{host}:{int(port) + self._engine_id}"
        elif self._engine_id:
            endpoint = f"{endpoint}_dp{self._engine_id}"
        socket.ipv6 = "[" in endpoint
        try:
            if binds:
                socket.bind(endpoint)
            else:
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise StartupError(
                f"--kv-events-config: cannot use {endpoint}: {zmq.strerror(error.errno or 0)}; choose another endpoint"
            ) from None
        logger.info("KV events, which hold the tokens of prompts, go unauthenticated to %s", endpoint)
