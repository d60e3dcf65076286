"""POST /microserving/prep_recv, /remote_send and /start_generate: MLC's three verbs, tied together by `user`."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.openai.completions import CompletionBody, CompletionFormat, order_completion
from ekiden_frontend.fleet.failover import RoutedStream
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.generation.job import Job
from ekiden_frontend.generation.options import UNSUPPORTED, DebugConfig
from ekiden_frontend.generation.request import Order, check_id
from ekiden_frontend.http.parsing import read_body
from ekiden_frontend.http.replies import JsonResponse, unless_disconnected
from ekiden_frontend.service import Service
from ekiden_transport.errors import (
    EngineLostError,
    InvalidRequestError,
    NotFoundError,
    RequestAbortedError,
    RequestMovedError,
)
from ekiden_transport.protocol.messages import Reservation, Submit, TokenOutput
from ekiden_transport.protocol.validation import resolve_position, resolve_send_window

_PRESENTATION = ("stream", "stream_options", "echo", "suffix", "return_token_ids", "return_engine_outputs")


class _Body(CompletionBody, kw_only=True):
    user: str | None = None


class PrepRecvBody(_Body, kw_only=True):
    end: int


class RemoteSendBody(_Body, kw_only=True):
    begin: int
    end: int
    kv_addr_info: str


class StartGenerateBody(_Body, kw_only=True):
    begin: int


B = TypeVar("B", bound=_Body)


@dataclass
class Reserved:
    """As in MLC, the prompt and the sampling are frozen at `prep_recv`."""

    body: CompletionBody
    order: Order
    request: Submit  # As its engine knows it.
    stream: RoutedStream
    member: Member | None = None
    is_answered: bool = False
    is_started: asyncio.Event = field(default_factory=asyncio.Event)


async def prep_recv(service: Service, request: Request) -> Response:
    """Reserve room for a prompt's KV on a decode engine."""
    body, order, submit = await _read(service, request, PrepRecvBody)
    if not body.user:
        raise InvalidRequestError("user is required: it is the id by which start_generate finds this request", "user")
    user, end = order.reply_id, resolve_position("end", body.end, submit)
    if replaced := service.reservations.pop(user, None):
        _end(replaced)
    service.fleet.check_available(1)
    answers: list[Reservation] = []

    async def route(request: Submit) -> AsyncIterator[TokenOutput]:
        if reserved.is_started.is_set():  # It is being resumed.
            outputs = service.fleet.route(request)
        else:
            member = reserved.member = service.fleet.least_busy("decode")
            answers.append(await member.prep_recv(request, end))
            reserved.request = request
            yield TokenOutput(request.request_id, 0, [])  # Wakes this handler. The rest is for start_generate's.
            outputs = member.outputs(request)
        try:
            async for output in outputs:
                yield output
        except (EngineLostError, RequestMovedError):
            await _wait_for_start(reserved, service.info.kv_lease_timeout_s)
            raise

    def forget_if_unclaimed() -> None:
        if service.reservations.get(user) is reserved:
            _end(service.reservations.pop(user))

    reserved = service.reservations[user] = Reserved(body, order, submit, service.fleet.start(submit, [user], route))
    reserved.stream.on_end, reserved.stream.only_generates = forget_if_unclaimed, False
    try:
        await _await_answer(request, reserved.stream)
    except BaseException:
        reserved.stream.close()
        raise
    reserved.is_answered = True
    if reserved.stream.has_ended:
        reserved.stream.close()
    (answer,) = answers
    return JsonResponse({"kv_append_metadata": answer.ticket, "prefix_matched_length": answer.prefix_matched_length})


async def remote_send(service: Service, request: Request) -> Response:
    """Compute a prompt's KV, and send it to a reservation."""
    body, order, submit = await _read(service, request, RemoteSendBody)
    begin, end = resolve_send_window(body.begin, body.end, submit)
    service.fleet.check_available(1)

    async def route(request: Submit) -> AsyncIterator[TokenOutput]:
        await service.fleet.least_busy("prefill").remote_send(request, begin, end, body.kv_addr_info)
        yield TokenOutput(request.request_id, 0, [])

    stream = service.fleet.start(submit, [order.reply_id], route)
    stream.only_generates = False
    try:
        await _await_answer(request, stream)
    finally:
        stream.close()
    return JsonResponse({})


async def start_generate(service: Service, request: Request) -> Response:
    """Generate from a reservation."""
    body, order, submit = await _read(service, request, StartGenerateBody)
    user, begin = order.reply_id, resolve_position("begin", body.begin, submit)
    if (reserved := _find(service, user)) is None:
        if begin > 0:
            raise NotFoundError("user names no reservation: it has expired, been aborted or been used", "user")
        return await (await CompletionFormat.create(order, body)).respond(request)

    frozen = reserved.request
    if submit.prompt_token_ids != frozen.prompt_token_ids:
        raise InvalidRequestError("prompt differs from the one that prep_recv was given", "prompt")
    shown = reserved.order.body = replace(reserved.body, **{name: getattr(body, name) for name in _PRESENTATION})
    format = await CompletionFormat.create(reserved.order, shown)
    if _find(service, user) is not reserved:
        raise NotFoundError("the reservation has just ended", "user")
    assert reserved.member is not None
    reserved.member.start_generate(frozen, begin)
    reserved.is_started.set()
    reserved.stream.only_generates = True
    del service.reservations[user]
    return await Job(reserved.order, [reserved.stream]).respond(request, format, body.stream)


async def _read(service: Service, request: Request, kind: type[B]) -> tuple[B, Order, Submit]:
    service.handoff_keys()
    body = await read_body(request, kind, UNSUPPORTED)
    body.debug_config = body.debug_config or DebugConfig()  # These routes always speak MLC's dialect.
    user = check_id(body.user or f"cmpl-{secrets.token_hex(16)}", "user")
    body.model = None
    order = await order_completion(service, request, body, user)
    if len(order.requests) != 1:
        raise InvalidRequestError("prompt must be one prompt on the microserving routes", "prompt")
    return body, order, order.requests[0]


async def _await_answer(request: Request, stream: RoutedStream) -> None:
    if (await unless_disconnected(request, stream.__anext__())).finish_reason == "abort":
        raise RequestAbortedError


async def _wait_for_start(reserved: Reserved, timeout_s: float) -> None:
    """A reservation that has lost its engine can still be started, on another."""
    try:
        await asyncio.wait_for(reserved.is_started.wait(), timeout_s)
    except TimeoutError:
        raise NotFoundError("the reservation has expired") from None


def _find(service: Service, user: str) -> Reserved | None:
    reserved = service.reservations.get(user)
    return reserved if reserved and reserved.is_answered else None


def _end(reserved: Reserved) -> None:
    """A `prep_recv` that is still waiting reads the end of its stream, and closes it itself."""
    reserved.stream.abort()
    if reserved.is_answered:
        reserved.stream.close()
