"""Another Ekiden server as an engine. It is sent the engine's own messages, so no field has to be translated."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Self

import aiohttp
from msgspec.structs import replace

from ekiden_frontend.fleet.remote import wire
from ekiden_frontend.fleet.remote.endpoint import UNREACHABLE, Endpoint, describe
from ekiden_transport.errors import EkidenError, NotFoundError, RequestMovedError, StartupError
from ekiden_transport.protocol.messages import (
    Abort,
    EngineInfo,
    Migrate,
    Opening,
    Outputs,
    PrepRecv,
    RemoteSend,
    StartGenerate,
    Submit,
    ToEngine,
    opened_request,
    renamed,
)


@dataclass
class _Exchange:
    """The call that carries one request, from its opening to its end."""

    open_choices: set[int]
    # The request's id on the server. It is random, since the server has other callers and routers.
    remote_id: str = field(default_factory=lambda: secrets.token_hex(16))
    task: asyncio.Task[None] = field(init=False)


class EkidenEndpoint(Endpoint):
    """Speaks `wire` to the routes in `api/internal.py`."""

    def __init__(self, url: str, session: aiohttp.ClientSession, info: EngineInfo) -> None:
        super().__init__(url, session, info)
        self._exchanges: dict[str, _Exchange] = {}
        self._headers = {"content-type": wire.MEDIA_TYPE, "if-match": wire.fingerprint_tag(info.fingerprint)}

    @classmethod
    async def connect(cls, url: str, session: aiohttp.ClientSession, info: EngineInfo) -> Self:
        """Raise `StartupError` unless the server has those routes, which one of another release may lack."""
        endpoint = cls(url, session, info)
        try:
            await endpoint._control(Abort(request_id=""))
            await endpoint.metrics()  # Its incidents are counted from here on.
        except (EkidenError, *UNREACHABLE) as error:
            endpoint.close()
            if isinstance(error, NotFoundError):
                raise StartupError(f"{url} runs another release of Ekiden; give it that of the router") from None
            raise StartupError(f"cannot use the endpoint {url}: {describe(error)}") from None
        return endpoint

    def _send(self, message: ToEngine) -> None:
        match message:
            case Submit() | PrepRecv() | RemoteSend():
                self._open_exchange(message)
            case StartGenerate(id) if exchange := self._exchanges.get(id):
                self._spawn_for(id, self._control(replace(message, request_id=exchange.remote_id)))
            case Abort(id, None):
                self._abandon(id)
            case Abort(id, int(choice)) if exchange := self._exchanges.get(id):
                exchange.open_choices.discard(choice)
                if exchange.open_choices:
                    self._spawn_for(id, self._control(replace(message, request_id=exchange.remote_id)))
                else:
                    self._abandon(id)
            case Migrate(id) if id in self._exchanges:  # A server keeps its engines' KV to itself.
                self._abandon(id)
                self._fail(id, RequestMovedError())

    def _abandon(self, request_id: str) -> None:
        if exchange := self._exchanges.pop(request_id, None):
            exchange.task.cancel()  # This hangs up.

    def _open_exchange(self, message: Opening) -> None:
        request = opened_request(message)
        num_choices = 1 if isinstance(message, RemoteSend) else request.sampling.n
        exchange = self._exchanges[request.request_id] = _Exchange(set(range(num_choices)))
        exchange.task = self._spawn_for(request.request_id, self._carry(message, exchange))

    async def _carry(self, message: Opening, exchange: _Exchange) -> None:
        """Open the request on the server, and deliver its outputs until it has ended."""
        id = opened_request(message).request_id
        body = wire.encode_opening(renamed(message, exchange.remote_id))
        async with self._post(wire.OPEN_PATH, body, self._headers) as response:
            try:
                async for outputs in wire.read_frames(response.content.readexactly):
                    self._take(id, exchange, outputs)
                    if not exchange.open_choices:
                        break
            except asyncio.IncompleteReadError:
                raise self._lose("ended its stream early") from None
            del self._exchanges[id]
            await response.content.read()  # Up to its end, so that the connection can be used again.

    def _take(self, id: str, exchange: _Exchange, outputs: Outputs) -> None:
        for failure in outputs.failures:
            if failure.kind == "unavailable":  # It had accepted the request, so it is stopping or has no engine.
                raise self._lose(f"has stopped: {failure.message}")
            raise failure.to_error()
        exchange.open_choices.difference_update(each.choice for each in outputs.tokens if each.finish_reason)
        tokens = [replace(each, request_id=id) for each in outputs.tokens]
        reservations = [replace(each, request_id=id) for each in outputs.reservations]
        scores = [replace(each, request_id=id) for each in outputs.scores]
        self._deliver(Outputs(tokens, reservations=reservations, scores=scores))

    async def _control(self, message: StartGenerate | Abort) -> None:
        async with self._post(wire.CONTROL_PATH, wire.encode_control(message), self._headers) as response:
            await response.read()
