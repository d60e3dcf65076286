"""The private routes by which `ekiden router` uses this server as one engine. `fleet/remote/wire.py` has their form."""

import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.fleet.failover import RoutedStream
from ekiden_frontend.fleet.remote import wire
from ekiden_frontend.fleet.verbs import ReservedRequest, send_kv
from ekiden_frontend.http.errors import error_body
from ekiden_frontend.http.parsing import read_bytes
from ekiden_frontend.http.replies import EventStream, Framing, unless_disconnected
from ekiden_frontend.http.request_ids import check_id
from ekiden_frontend.monitoring.meter import RequestMeter
from ekiden_frontend.service import Service
from ekiden_transport.errors import EkidenError, InvalidRequestError, NotFoundError, RequestFailedError
from ekiden_transport.protocol.messages import (
    Abort,
    Failure,
    Outputs,
    PrepRecv,
    RemoteSend,
    StartGenerate,
    Submit,
    TokenOutput,
    opened_request,
)
from ekiden_transport.protocol.validation import resolve_position, resolve_send_window


class _OpenRequest(NamedTuple):
    """A request whose reply is being streamed."""

    stream: RoutedStream
    reserved: ReservedRequest | None = None


class EngineRoutes:
    """The two handlers, and the open requests that a `StartGenerate` or an `Abort` may name."""

    def __init__(self) -> None:
        self._open: dict[str, _OpenRequest] = {}

    async def open(self, service: Service, request: Request) -> Response:
        """Open a request. One that is refused, or whose handoff verb fails, gets an HTTP error instead of a stream."""
        arrived_s = time.time()
        body = wire.decode_body(await read_bytes(request), wire.OpenBody)
        submit = await _check(service, body)
        id = submit.request_id
        if id in self._open:
            raise InvalidRequestError("request_id belongs to a request that is still open", "request_id")
        reservation = None
        match body.message:
            case RemoteSend(_, begin, end, ticket):
                begin, end = resolve_send_window(begin, end, submit)
                await unless_disconnected(request, send_kv(service.fleet, submit, begin, end, ticket, [id]))
                sent = Outputs([TokenOutput(id, 0, [], finish_reason="length")])
                return Response(wire.write_frame(sent), media_type=wire.MEDIA_TYPE)
            case PrepRecv(_, end):
                reservation = await self._reserve(service, request, submit, resolve_position("end", end, submit))
            case Submit():
                service.fleet.check_available(1)
                self._open[id] = _OpenRequest(service.fleet.start(submit, [id]))
        relay = _Relay(service, id, arrived_s, self._open[id].stream)

        def close() -> None:
            del self._open[id]
            relay.close()

        framing = Framing(wire.write_frame, lambda error: _failure(id, error))
        return EventStream(relay.outputs(reservation), framing, {"content-type": wire.MEDIA_TYPE}, close)

    async def control(self, service: Service, request: Request) -> Response:
        """Start a request that is reserved, or abort one. An abort of an unknown request is ignored."""
        message = wire.decode_body(await read_bytes(request), wire.ControlBody).message
        found = self._open.get(message.request_id)
        match message:
            case StartGenerate(_, begin) if found and found.reserved:
                found.reserved.start(begin)
            case StartGenerate():
                raise NotFoundError("there is no such reservation; it may have expired")
            case Abort(_, None) if found:
                found.stream.abort()
            case Abort(_, int(choice)) if found:
                found.stream.drop_choice(choice)
        return Response()

    async def _reserve(self, service: Service, request: Request, submit: Submit, end: int) -> Outputs:
        reserved = ReservedRequest(service.fleet, submit, end, [submit.request_id])
        self._open[submit.request_id] = _OpenRequest(reserved.stream, reserved)
        try:
            return Outputs(reservations=[await unless_disconnected(request, reserved.reserved())])
        except BaseException:
            del self._open[submit.request_id]
            reserved.stream.close()
            raise


class _Relay:
    """Passes one request's outputs on as they are, and counts them as the public routes would."""

    def __init__(self, service: Service, id: str, arrived_s: float, stream: RoutedStream) -> None:
        self._stream = stream
        self._metrics = service.monitor.metrics
        # An embedding counts only as a prompt.
        self._meter = None if service.info.embedding_size else RequestMeter(service.monitor, id, arrived_s, [stream])

    async def outputs(self, reservation: Outputs | None) -> AsyncIterator[Outputs]:
        if reservation is not None:
            yield reservation
        try:
            async for output in self._stream:
                if self._meter is None:
                    self._metrics.of(self._stream.member).count_prompt(self._stream.request)
                else:
                    self._meter.count(output.choice, output)
                yield Outputs([output])
        except Exception:
            if self._meter is not None:
                self._meter.has_failed = True
            raise

    def close(self) -> None:
        self._stream.close()
        if self._meter is not None:
            self._meter.close()


async def _check(service: Service, body: wire.OpenBody) -> Submit:
    """The body's request, once it has passed the checks that a public route would have made."""
    submit = opened_request(body.message)
    check_id(submit.request_id, "request_id")
    if not isinstance(body.message, Submit):
        service.handoff_keys()
    if submit.export_kv or submit.kv_ticket is not None:
        raise InvalidRequestError("kv_transfer_params cannot be forwarded", "kv_transfer_params")
    if submit.pin_prompt and not service.monitor.is_debugging:
        raise InvalidRequestError("debug_config.pinned_system_prompt needs --enable-debug", "debug_config")
    return await service.builder.check_forwarded(submit, [(each.data, each.splits) for each in body.image_files])


def _failure(id: str, error: Exception) -> Outputs:
    if not isinstance(error, EkidenError):  # It is logged here, and its details stay here.
        error = RequestFailedError(error_body(error)["error"]["message"])
    return Outputs(failures=[Failure.from_error(id, error)])
