"""The private routes by which `ekiden router` uses this server as one engine. `fleet/remote/wire.py` has their form."""

import time
from collections.abc import AsyncIterator, Iterator

from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.internal_body import OpenBody
from ekiden_frontend.fleet.remote import wire
from ekiden_frontend.fleet.routed_stream import RoutedStream
from ekiden_frontend.fleet.verbs import ReservedRequest, send_kv
from ekiden_frontend.http.errors import error_body
from ekiden_frontend.http.parsing import read_msgpack
from ekiden_frontend.http.replies import EventStream, Framing, unless_disconnected
from ekiden_frontend.http.request_ids import check_id
from ekiden_frontend.monitoring.meter import RequestMeter
from ekiden_frontend.service import Service
from ekiden_transport.errors import (
    EkidenError,
    EngineUnavailableError,
    InvalidRequestError,
    NotFoundError,
    RequestFailedError,
)
from ekiden_transport.protocol.messages import (
    Abort,
    Failure,
    Outputs,
    PrepRecv,
    PromptScores,
    RemoteSend,
    StartGenerate,
    Submit,
    TokenOutput,
    opened_request,
)
from ekiden_transport.protocol.validation import resolve_position, resolve_send_window

_MAX_CONTROL_BYTES = 4096
_SCORED_TOKENS_PER_FRAME = 512
_EMPTY_FRAME = wire.write_frame(Outputs())


class _Relay:
    """One open request. It passes the outputs on as they are, and counts them as the public routes would."""

    def __init__(self, service: Service, id: str, stream: RoutedStream, reserved: ReservedRequest | None) -> None:
        self.stream = stream
        stream.may_cross = False  # The router takes all of its outputs to have the fingerprint that it asked for.
        self.reserved = reserved
        self._service = service
        self._id = id
        self._meter: RequestMeter | None = None  # Not while it is only reserved, nor for an embedding.

    def start_counting(self, arrived_s: float) -> None:
        if not self._service.info.embedding_size:
            self._meter = RequestMeter(self._service.monitor, self._id, arrived_s, [self.stream])

    async def outputs(self, reservation: Outputs | None) -> AsyncIterator[Outputs]:
        if reservation is not None:
            yield reservation
        try:
            async for output in self.stream:
                if self._meter is not None:
                    self._meter.count(output.choice, output)
                elif output.embedding is not None:
                    self._service.monitor.metrics.of(self.stream.member).count_prompt(self.stream.request)
                if output.prompt_logprobs and self.stream.request.splits_prompt_logprobs:
                    for part in _split_scores(output):
                        yield part
                else:
                    yield Outputs([output])
        except Exception:
            if self._meter is not None:
                self._meter.has_failed = True
            raise

    def stop_choice(self, choice: int) -> None:
        """End one choice. A router asks for that when the choice's text has reached a stop string."""
        self.stream.drop_choice(choice)
        if self._meter is not None and choice in self._meter.usage.choices and choice in self._meter.usage.unfinished:
            self._meter.finish(choice, "stop")

    def close(self) -> None:
        self.stream.close()
        if self._meter is not None:
            self._meter.close()


class EngineRoutes:
    """The two handlers, and the open requests that a `StartGenerate` or an `Abort` may name."""

    def __init__(self) -> None:
        self._open: dict[str, _Relay] = {}

    async def open(self, service: Service, request: Request) -> Response:
        """Open a request. One that is refused, or whose handoff verb fails, gets an HTTP error instead of a stream."""
        arrived_s = time.time()
        body = wire.decode_body(await read_msgpack(request), OpenBody)
        submit = await _check(service, body)
        if service.fleet.pause.mode is not None:
            raise EngineUnavailableError("the server is paused")
        fingerprint = service.fleet.version_for_request().fingerprint
        if request.headers.get("if-match") not in (None, wire.fingerprint_tag(fingerprint)):
            raise HTTPException(wire.OTHER_FINGERPRINT, "this server's fingerprint is not the one in If-Match")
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
                self._open[id] = _Relay(service, id, service.fleet.start(submit, [id]), reserved=None)
                self._open[id].start_counting(arrived_s)
        outputs = self._open[id].outputs(reservation)
        framing = Framing(wire.write_frame, lambda error: _failure(id, error), keep_alive=lambda: _EMPTY_FRAME)
        headers = {"content-type": wire.MEDIA_TYPE}
        return EventStream(outputs, framing, headers, lambda: self._close(id), service.config.sse_keep_alive_interval)

    async def control(self, service: Service, request: Request) -> Response:
        """Start a request that is reserved, or abort one. An abort of an unknown request is ignored."""
        message = wire.decode_body(await read_msgpack(request, _MAX_CONTROL_BYTES), wire.ControlBody).message
        relay = self._open.get(message.request_id)
        match message:
            case StartGenerate(_, begin) if relay and relay.reserved:
                relay.reserved.start(begin)
                relay.start_counting(time.time())
            case StartGenerate():
                raise NotFoundError("there is no such reservation; it may have expired")
            case Abort(_, None) if relay:
                relay.stream.abort()
            case Abort(_, int(choice)) if relay:
                relay.stop_choice(choice)
        return Response()

    async def _reserve(self, service: Service, request: Request, submit: Submit, end: int) -> Outputs:
        id = submit.request_id
        reserved = ReservedRequest(service.fleet, submit, end, [id])
        self._open[id] = _Relay(service, id, reserved.stream, reserved)
        try:
            return Outputs(reservations=[await unless_disconnected(request, reserved.reserved())])
        except BaseException:
            self._close(id)
            raise

    def _close(self, id: str) -> None:
        self._open.pop(id).close()


async def _check(service: Service, body: OpenBody) -> Submit:
    """The body's request, once it has passed the builder's checks and asks for nothing that this server forbids."""
    submit = opened_request(body.message)
    check_id(submit.request_id, "request_id")
    if not isinstance(body.message, Submit):
        service.handoff_keys()
    if submit.export_kv or submit.kv_ticket is not None:
        raise InvalidRequestError("kv_transfer_params cannot be forwarded", "kv_transfer_params")
    if submit.adapter is not None:
        raise InvalidRequestError("an adapter cannot be forwarded", "model")
    if submit.pin_prompt and not service.monitor.is_debugging:
        raise InvalidRequestError("debug_config.pinned_system_prompt needs --enable-debug", "debug_config")
    return await service.builder.check_forwarded(submit, [(each.data, each.splits) for each in body.image_files])


def _split_scores(output: TokenOutput) -> Iterator[Outputs]:
    """A first output's prompt logprobs in parts that are quick to decode, and then the rest of it."""
    logprobs = output.prompt_logprobs or []
    for start in range(0, len(logprobs), _SCORED_TOKENS_PER_FRAME):
        part = logprobs[start : start + _SCORED_TOKENS_PER_FRAME]
        yield Outputs(scores=[PromptScores(output.request_id, start, part)])
    yield Outputs([replace(output, prompt_logprobs=[])])


def _failure(id: str, error: Exception) -> Outputs:
    if not isinstance(error, EkidenError):  # It is logged here, and its details stay here.
        error = RequestFailedError(error_body(error)["error"]["message"])
    return Outputs(failures=[Failure.from_error(id, error)])
