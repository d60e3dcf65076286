"""Health, metrics, aborts and the fleet's administration."""

import asyncio
import importlib.metadata

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.fleet.attachments import Attachments
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.health import drain
from ekiden_frontend.fleet.member import Member, Role
from ekiden_frontend.http.parsing import read_body
from ekiden_frontend.http.replies import Json, JsonResponse
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError, NotFoundError


class AbortBody(Struct):
    request_ids: str | list[str]


class AttachBody(Struct):
    address: str
    role: Role = "both"


class RoleBody(Struct):
    role: Role


async def health(service: Service, request: Request) -> Response:
    """200 if an engine is ready, or else 503."""
    service.fleet.check_ready()
    return Response()


async def metrics(service: Service, request: Request) -> Response:
    """The Prometheus series."""
    await asyncio.gather(*(fleet.refresh_metrics() for fleet in service.fleets))
    return Response(service.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


async def load(service: Service, request: Request) -> Response:
    """How many generating requests are open."""
    return JsonResponse({"server_load": service.num_open_jobs})


async def version(service: Service, request: Request) -> Response:
    """Ekiden's version."""
    return JsonResponse({"version": importlib.metadata.version("ekiden")})


async def reset_prefix_cache(service: Service, request: Request) -> Response:
    """Empty the prefix caches. An engine with open requests declines, unless `reset_running_requests` is true."""
    force = request.query_params.get("reset_running_requests", "").lower() in ("1", "true", "yes", "on")
    return JsonResponse({"success": all([await fleet.reset_prefix_caches(force) for fleet in service.fleets])})


async def abort_requests(service: Service, request: Request) -> Response:
    """End requests by id."""
    ids = (await read_body(request, AbortBody)).request_ids
    names = {ids} if isinstance(ids, str) else set(ids)
    for fleet in service.fleets:
        fleet.abort(names)
    for order in service.orders:
        order.is_aborted |= order.base_id in names or order.reply_id in names
    return Response()


async def list_engines(service: Service, request: Request) -> Response:
    """Each engine's role, state and counters."""
    await asyncio.gather(*(fleet.refresh_metrics() for fleet in service.fleets))
    return JsonResponse({"engines": [_describe(member) for fleet in service.fleets for member in fleet.members]})


async def set_role(service: Service, request: Request) -> Response:
    """Change an engine's role. Open requests stay where they are."""
    member, _ = _find_member(service, request)
    member.role = (await read_body(request, RoleBody)).role
    return JsonResponse(_summary(member))


async def drain_engine(service: Service, request: Request) -> Response:
    """Give an engine no more requests, and move those that it has, with their KV."""
    member, fleet = _find_member(service, request)
    if not member.client.is_reachable:
        raise HTTPException(409, f"engine {member.id} is {member.state}, so it has nothing to drain")
    is_drained = await drain(member, fleet.roster)
    return JsonResponse(_summary(member) | {"drained": is_drained})


async def attach_engine(service: Service, request: Request) -> Response:
    """Add an engine that is already running."""
    body = await read_body(request, AttachBody)
    return JsonResponse(_summary(await _attachments(service).join(body.address, body.role)))


async def detach_engine(service: Service, request: Request) -> Response:
    """Drain an attached engine, and then forget it. It goes on running."""
    await _attachments(service).leave(member := _find_member(service, request)[0])
    return JsonResponse({"id": member.id})


def _attachments(service: Service) -> Attachments:
    if service.attachments is None:
        raise InvalidRequestError("this is a router; attach engines to its endpoints")
    return service.attachments


async def resume_engine(service: Service, request: Request) -> Response:
    """End a drain."""
    (member := _find_member(service, request)[0]).is_draining = False
    return JsonResponse(_summary(member))


async def read_timeline(service: Service, request: Request) -> Response:
    """Which engines prefilled, handed off, decoded or took over an open or recent request."""
    if (timeline := service.fleet.find_timeline(request.path_params["id"])) is None:
        raise NotFoundError("no open or recent request has that id")
    events = [event._asdict() for event in timeline.events]
    return JsonResponse({"elapsed_s": timeline.elapsed_s, "events": events})


def _find_member(service: Service, request: Request) -> tuple[Member, Fleet]:
    members = {str(member.id): (member, fleet) for fleet in service.fleets for member in fleet.members}
    if (found := members.get(request.path_params["id"])) is None:
        raise NotFoundError(f"there is no such engine; the ids are {', '.join(members)}")
    return found


def _summary(member: Member) -> Json:
    return {"id": member.id, "role": member.role, "state": member.state}


def _describe(member: Member) -> Json:
    info = member.client.info
    head = (
        _summary(member)
        | {"pid": member.pid, "rank_pids": (member.client.is_reachable and info.rank_pids) or [member.pid]}
        | vars(member.incidents)
    )
    return head | dict(msgspec.to_builtins(asdict(member.metrics) | {"config": info}, str_keys=True))
