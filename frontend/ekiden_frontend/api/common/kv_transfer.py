"""vLLM's `kv_transfer_params`: a proxy has one server hold a prompt's KV, and then another pull it."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request

from ekiden_frontend.api.common.resuming.resumption import read_resumption
from ekiden_frontend.fleet.limits import differs_only_in_weights
from ekiden_frontend.fleet.routed_stream import RoutedStream
from ekiden_frontend.generation.bounds import MAX_CHOICES, Ticket
from ekiden_frontend.http.parsing import read_object
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.kv.tickets import check_ticket, open_ticket
from ekiden_transport.protocol.messages import Submit
from ekiden_transport.protocol.validation import MAX_TICKET_CHARS

_FIELD = "kv_transfer_params"


class KvTransferParams(Struct):
    """Asks a server to hold a prompt's KV, or to pull it. Only the tickets, one for each prompt, are followed."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    ekiden_tickets: Annotated[list[Ticket], Meta(max_length=MAX_CHOICES)] | None = None


@contextlib.asynccontextmanager
async def read_object_with_tickets(service: Service, request: Request) -> AsyncIterator[dict[str, Any]]:
    """Read a generating route's body. If the request is then refused, the KV that waits for it elsewhere is released.

    What the request says of resuming is left for `receive`, since it covers the body before any route has changed it.
    """
    values = await read_object(request)
    match values:  # Older proxies put the object among the extra arguments.
        case {"sampling_params": {"extra_args": dict(extra)}} | {"vllm_xargs": dict(extra)} if not values.get(_FIELD):
            values[_FIELD] = extra.get(_FIELD)
    try:
        request.state.resumption = await read_resumption(service, request, values)
        yield values
    except Exception:
        match values:
            case {"kv_transfer_params": {"ekiden_tickets": list(tickets)}}:
                for ticket in tickets[:MAX_CHOICES]:
                    _release(service, ticket)
        raise


def _release(service: Service, ticket: Any) -> None:
    """Release the KV that a ticket leads to, unless it is no ticket of ours."""
    if isinstance(ticket, str) and len(ticket) <= MAX_TICKET_CHARS:
        with contextlib.suppress(InvalidRequestError):
            open_ticket(ticket, "lease", service.handoff_keys())
            service.fleet.members.release_kv(ticket)


def with_kv_transfer(
    service: Service, params: KvTransferParams | None, requests: list[Submit], is_streamed: bool
) -> list[Submit]:
    """The requests, each marked to export its KV or given the ticket to it, as `params` asks."""
    if params is None or not (params.do_remote_decode or params.do_remote_prefill):
        return requests
    service.handoff_keys(_FIELD)
    if params.do_remote_decode and (params.do_remote_prefill or is_streamed):
        raise InvalidRequestError(f"{_FIELD}.do_remote_decode cannot go with do_remote_prefill or stream", _FIELD)
    if params.do_remote_decode:
        # The reply carries all the tickets, so the prompts are held together. If they cannot be, none is exported.
        fits = service.info.can_hold([len(each.prompt_token_ids) + service.info.block_size for each in requests])
        return [replace(request, export_kv=fits) for request in requests]
    if params.ekiden_tickets is None or len(params.ekiden_tickets) != len(requests):
        raise InvalidRequestError(
            f"{_FIELD} must be the whole object that an Ekiden server gave for this prompt", _FIELD
        )
    return [_with_ticket(service, each, text) for each, text in zip(requests, params.ekiden_tickets, strict=True)]


def _with_ticket(service: Service, request: Submit, text: str) -> Submit:
    ticket, _ = open_ticket(text, "lease", service.handoff_keys(_FIELD))
    fingerprint = service.fleet.version_for_request().fingerprint
    if service.takes_updates and differs_only_in_weights(fingerprint, ticket.fingerprint):
        service.fleet.members.release_kv(text)  # One of the two servers was updated first, so this one computes it all.
        return request
    check_ticket(ticket, request, fingerprint)
    return replace(request, kv_ticket=text)


def describe_exports(streams: list[RoutedStream], request: Request, reply_id: str) -> dict[str, Any]:
    """The fields that a reply gains. An aborted request has no tickets, so the decode engine computes the prompt."""
    if not streams[0].request.export_kv:
        return {}
    if not all(stream.kv_ticket for stream in streams):
        return {_FIELD: None}
    host, port = request.scope["server"]
    params = {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": str(streams[0].member.id if streams[0].member else 0),
        "remote_request_id": reply_id,
        "remote_block_ids": [],
        "remote_host": host.removeprefix("::ffff:"),  # As `--host ::` sees an IPv4 address.
        "remote_port": port,
        "tp_size": 1,
        "ekiden_tickets": [stream.kv_ticket for stream in streams],
    }
    return {_FIELD: params}
