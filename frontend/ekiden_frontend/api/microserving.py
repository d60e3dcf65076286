"""POST /microserving/prep_recv, /remote_send and /start_generate: MLC's three verbs, tied together by `user`."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.completions import CompletionBody, CompletionFormat, engine_requests
from ekiden_frontend.api.job import Job
from ekiden_frontend.api.options import UNSUPPORTED, DebugConfig, check_id
from ekiden_frontend.api.parsing import read_body
from ekiden_frontend.generation import TextOptions
from ekiden_frontend.responses import JsonResponse, unless_disconnected
from ekiden_frontend.router.member import Member
from ekiden_frontend.router.stream import RoutedStream
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.messages import Reservation, Submit, TokenOutput
from ekiden_transport.validation import resolve_position, resolve_send_window

_PRESENTATION = ("stream", "stream_options", "echo", "suffix", "return_token_ids", "return_engine_outputs")


class _Body(CompletionBody, kw_only=True):
    user: str | None = None


class _PrepRecvBody(_Body, kw_only=True):
    end: int


class _RemoteSendBody(_Body, kw_only=True):
    begin: int
    end: int
    kv_addr_info: str


class _StartGenerateBody(_Body, kw_only=True):
    begin: int


B = TypeVar("B", bound=_Body)


@dataclass
class Reserved:
    """As in MLC, the prompt and the sampling are frozen at `prep_recv`."""

    body: CompletionBody
    options: TextOptions
    member: Member
    stream: RoutedStream
    is_answered: bool = False


async def prep_recv(service: Service, request: Request) -> Response:
    body, user, submit = await _read(service, request, _PrepRecvBody)
    if not body.user:
        raise InvalidRequestError("user is required: it is the id by which start_generate finds this request", "user")
    end, options = resolve_position("end", body.end, submit), body.text_options(follows_text=True)
    if replaced := service.reservations.pop(user, None):
        _end(replaced)
    service.fleet.check_available(1)
    member = service.fleet.least_busy("decode")
    answers: list[Reservation] = []

    async def route(request: Submit) -> AsyncIterator[TokenOutput]:
        answers.append(await member.prep_recv(request, end))
        yield TokenOutput(request.request_id, 0, [])  # Wakes this handler. The rest is for start_generate's.
        async for output in member.outputs(request):
            yield output

    def forget_if_unclaimed(_: object) -> None:
        if service.reservations.get(user) is reserved:
            _end(service.reservations.pop(user))

    reserved = service.reservations[user] = Reserved(body, options, member, service.fleet.start(submit, [user], route))
    reserved.stream.task.add_done_callback(forget_if_unclaimed)
    try:
        await _await_answer(request, reserved.stream)
    except BaseException:
        reserved.stream.close()
        raise
    reserved.is_answered = True
    if reserved.stream.task.done():
        reserved.stream.close()
    (answer,) = answers
    return JsonResponse({"kv_append_metadata": answer.ticket, "prefix_matched_length": answer.prefix_matched_length})


async def remote_send(service: Service, request: Request) -> Response:
    body, user, submit = await _read(service, request, _RemoteSendBody)
    begin, end = resolve_send_window(body.begin, body.end, submit)
    service.fleet.check_available(1)

    async def route(request: Submit) -> AsyncIterator[TokenOutput]:
        await service.fleet.least_busy("prefill").remote_send(request, begin, end, body.kv_addr_info)
        yield TokenOutput(request.request_id, 0, [])

    stream = service.fleet.start(submit, [user], route)
    try:
        await _await_answer(request, stream)
    finally:
        stream.close()
    return JsonResponse({})


async def start_generate(service: Service, request: Request) -> Response:
    body, user, submit = await _read(service, request, _StartGenerateBody)
    begin = resolve_position("begin", body.begin, submit)
    if (reserved := _find(service, user)) is None:
        if begin > 0:
            raise NotFoundError("user names no reservation: it has expired, been aborted or been used", "user")
        format = await CompletionFormat.create(service.tokenizer, body, [submit])
        job = Job.start(service, user, user, [submit], body.text_options(follows_text=True))
        return await job.respond(request, format, body.streaming)

    frozen = reserved.stream.request
    if submit.prompt_token_ids != frozen.prompt_token_ids:
        raise InvalidRequestError("prompt differs from the one that prep_recv was given", "prompt")
    shown = replace(reserved.body, **{name: getattr(body, name) for name in _PRESENTATION})
    format = await CompletionFormat.create(service.tokenizer, shown, [frozen])
    if _find(service, user) is not reserved:
        raise NotFoundError("the reservation has just ended", "user")
    reserved.member.start_generate(frozen, begin)
    del service.reservations[user]
    return await Job(service, user, user, [reserved.stream], reserved.options).respond(request, format, body.streaming)


async def _read(service: Service, request: Request, kind: type[B]) -> tuple[B, str, Submit]:
    service.handoff_keys()
    body = await read_body(request, kind, UNSUPPORTED)
    body.debug_config = body.debug_config or DebugConfig()  # These routes always speak MLC's dialect.
    user = check_id(body.user or f"cmpl-{secrets.token_hex(16)}", "user")
    submit, *others = await engine_requests(service, body, user)
    if others:
        raise InvalidRequestError("prompt must be one prompt on the microserving routes", "prompt")
    return body, user, submit


async def _await_answer(request: Request, stream: RoutedStream) -> None:
    if (await unless_disconnected(request, stream.__anext__())).finish_reason == "abort":
        raise HTTPException(409, "the request was aborted")


def _find(service: Service, user: str) -> Reserved | None:
    reserved = service.reservations.get(user)
    return reserved if reserved and reserved.is_answered else None


def _end(reserved: Reserved) -> None:
    """A `prep_recv` that is still waiting reads the end of its stream, and closes it itself."""
    reserved.stream.abort()
    if reserved.is_answered:
        reserved.stream.close()
