"""POST /microserving/prep_recv, /remote_send and /start_generate: MLC's three verbs, tied together by `user`."""

import contextlib
import dataclasses
import secrets
from typing import NamedTuple, TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.body import DebugConfig, RequestId
from ekiden_frontend.api.common.received import ReceivedRequest, receive
from ekiden_frontend.api.common.respond import respond
from ekiden_frontend.api.common.resuming.resumption import asks_to_resume
from ekiden_frontend.api.openai.completions import CompletionBody, CompletionFormat, prepare_completion, read_completion
from ekiden_frontend.budget import Account
from ekiden_frontend.fleet.verbs import ReservedRequest, send_kv
from ekiden_frontend.generation.bounds import Ticket
from ekiden_frontend.generation.pacing import paced
from ekiden_frontend.generation.request import PreparedRequest
from ekiden_frontend.http.parsing import read_object
from ekiden_frontend.http.replies import JsonResponse, unless_disconnected
from ekiden_frontend.http.request_ids import check_id
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.protocol.validation import resolve_position, resolve_send_window

# The fields that `start_generate` decides. As in MLC, the others are fixed at `prep_recv`.
_PRESENTATION = ("stream", "stream_options", "echo", "suffix", "return_token_ids")


class _VerbBody(CompletionBody, kw_only=True):
    """A completion, with the id that ties its three verbs together."""

    user: RequestId | None = None


class PrepRecvBody(_VerbBody, kw_only=True):
    """A completion for whose KV before `end` to reserve room."""

    end: int


class RemoteSendBody(_VerbBody, kw_only=True):
    """A completion whose KV from `begin` to `end` goes to the reservation that `kv_addr_info` names."""

    begin: int
    end: int
    kv_addr_info: Ticket


class StartGenerateBody(_VerbBody, kw_only=True):
    """A completion whose KV before `begin` has been sent."""

    begin: int


B = TypeVar("B", bound=_VerbBody)


class _Reserved(NamedTuple):
    """What `prep_recv` leaves for `start_generate`."""

    body: CompletionBody
    received: ReceivedRequest
    prepared: PreparedRequest
    reservation: ReservedRequest
    account: Account  # For all of these, which outlive the request that brought them.


class HandoffRoutes:
    """The handlers of the three verbs, and the reservations that wait between the first and the last."""

    def __init__(self) -> None:
        self._reserved: dict[str, _Reserved] = {}  # By `user`.

    async def prep_recv(self, service: Service, request: Request) -> Response:
        """Reserve room for a prompt's KV on a decode engine."""
        body, received, prepared = await _read(service, request, PrepRecvBody)
        if not body.user:
            message = "user is required: it is the id by which start_generate finds this request"
            raise InvalidRequestError(message, "user")
        user, submit = body.user, prepared.submits[0]
        end = resolve_position("end", body.end, submit)
        if replaced := self._reserved.pop(user, None):
            replaced.reservation.cancel()
        with contextlib.ExitStack() as on_failure:
            account: Account = request.state.account.duplicate("its reservation")
            on_failure.callback(account.close)
            reservation = ReservedRequest(service.fleet, submit, end, [user])
            on_failure.pop_all()
        reserved = _Reserved(body, received, prepared, reservation, account)
        self._reserved[user] = reserved
        reserved.reservation.stream.ended.add_done_callback(lambda _: self._forget(user, reserved))
        try:
            room = await unless_disconnected(request, reserved.reservation.reserved())
        except BaseException:
            reserved.reservation.stream.close()
            raise
        return JsonResponse({"kv_append_metadata": room.ticket, "prefix_matched_length": room.prefix_matched_length})

    async def remote_send(self, service: Service, request: Request) -> Response:
        """Compute a prompt's KV, and send it to a reservation."""
        body, received, prepared = await _read(service, request, RemoteSendBody)
        submit = prepared.submits[0]
        begin, end = resolve_send_window(body.begin, body.end, submit)
        sending = send_kv(service.fleet, submit, begin, end, body.kv_addr_info, [received.reply_id])
        await unless_disconnected(request, sending)
        return JsonResponse({})

    async def start_generate(self, service: Service, request: Request) -> Response:
        """Generate from a reservation."""
        body, received, prepared = await _read(service, request, StartGenerateBody)
        user, submit = received.reply_id, prepared.submits[0]
        begin = resolve_position("begin", body.begin, submit)
        reserved = self._reserved.get(user)
        if reserved is None or not reserved.reservation.can_start:
            if begin > 0:
                raise NotFoundError("user names no reservation: it has expired, been aborted or been used", "user")
            return await (await CompletionFormat.create(received, prepared, body)).respond(request)

        if submit.prompt_token_ids != reserved.prepared.submits[0].prompt_token_ids:
            raise InvalidRequestError("prompt differs from the one that prep_recv was given", "prompt")
        shown = replace(reserved.body, **{name: getattr(body, name) for name in _PRESENTATION})
        received = dataclasses.replace(reserved.received, body=shown)
        format = await CompletionFormat.create(received, reserved.prepared, shown)
        if not reserved.reservation.can_start:
            raise NotFoundError("the reservation has just ended", "user")
        reserved.reservation.start(begin)
        del self._reserved[user]
        return await respond(request, received, reserved.prepared, format, [reserved.reservation.stream])

    def _forget(self, user: str, reserved: _Reserved) -> None:
        """Let go of a reservation that has ended, whether or not anybody started it."""
        reserved.account.close()
        if self._reserved.get(user) is reserved:
            del self._reserved[user]
            reserved.reservation.cancel()


async def _read(service: Service, request: Request, kind: type[B]) -> tuple[B, ReceivedRequest, PreparedRequest]:
    service.handoff_keys()
    if asks_to_resume(request):
        raise InvalidRequestError("the microserving routes have no resumable streams; use /v1/completions")
    body = await paced(read_completion, await read_object(request), kind, takes_suffix=True)
    # These routes always speak MLC's dialect, and take any name but an adapter's for the model itself.
    model = body.model if body.model in service.adapters else None
    body = replace(body, debug_config=body.debug_config or DebugConfig(), model=model)
    user = check_id(body.user or f"cmpl-{secrets.token_hex(16)}", "user")
    received = receive(service, request, body, id_prefix="", id=user)
    prepared = await prepare_completion(received, body)
    if len(prepared.submits) != 1:
        raise InvalidRequestError("prompt must be one prompt on the microserving routes", "prompt")
    return body, received, dataclasses.replace(prepared, submits=received.with_adapter(prepared.submits))
