"""The routes under /admin/: the fleet's engines, and the way that a request took through them."""

import asyncio

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.fleet.attachments import Attachments
from ekiden_frontend.fleet.drain import drain
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.generation.bounds import Name
from ekiden_frontend.http.parsing import read_body
from ekiden_frontend.http.replies import Json, JsonResponse
from ekiden_frontend.router.handle import Role
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError, NotFoundError


class AttachBody(Struct):
    """The address of a running engine, and its role."""

    address: Name
    role: Role = "both"


class RoleBody(Struct):
    """An engine's new role."""

    role: Role


async def list_engines(service: Service, request: Request) -> Response:
    """Each engine's role, state and counters."""
    await asyncio.gather(*(fleet.refresh_metrics() for fleet in service.fleets))
    return JsonResponse({"engines": [_describe(member, fleet) for fleet in service.fleets for member in fleet.members]})


async def set_role(service: Service, request: Request) -> Response:
    """Change an engine's role. Open requests stay where they are."""
    member, _ = _find_member(service, request)
    member.role = (await read_body(request, RoleBody)).role
    return JsonResponse(_summary(member))


async def drain_engine(service: Service, request: Request) -> Response:
    """Give an engine no more requests, and move those that it has, with their KV."""
    member, fleet = _find_member(service, request)
    if not member.client.is_reachable:
        raise HTTPException(409, f"engine {member.id} is {member.health}, so it has nothing to drain")
    is_drained = await drain(member, fleet.members)
    return JsonResponse(_summary(member) | {"drained": is_drained})


async def attach_engine(service: Service, request: Request) -> Response:
    """Add an engine that is already running."""
    body = await read_body(request, AttachBody)
    return JsonResponse(_summary(await _attachments(service).join(body.address, body.role)))


async def detach_engine(service: Service, request: Request) -> Response:
    """Drain an attached engine, and then forget it. It goes on running."""
    member, _ = _find_member(service, request)
    await _attachments(service).leave(member)
    return JsonResponse({"id": member.id})


async def resume_engine(service: Service, request: Request) -> Response:
    """End a drain."""
    member, _ = _find_member(service, request)
    member.stop_draining()
    return JsonResponse(_summary(member))


async def read_timeline(service: Service, request: Request) -> Response:
    """Which engines prefilled, handed off, decoded or took over an open or recent request."""
    if (timeline := service.fleet.find_timeline(request.path_params["id"])) is None:
        raise NotFoundError("no open or recent request has that id")
    events = [event._asdict() for event in timeline.events]
    return JsonResponse({"elapsed_s": timeline.elapsed_s, "events": events})


def _attachments(service: Service) -> Attachments:
    if service.attachments is None:
        raise InvalidRequestError("this is a router; attach engines to its endpoints")
    return service.attachments


def _find_member(service: Service, request: Request) -> tuple[Member, Fleet]:
    members = {str(member.id): (member, fleet) for fleet in service.fleets for member in fleet.members}
    if (found := members.get(request.path_params["id"])) is None:
        raise NotFoundError(f"there is no such engine; the ids are {', '.join(members)}")
    return found


def _summary(member: Member) -> Json:
    return {"id": member.id, "role": member.role, "state": member.health}


def _describe(member: Member, fleet: Fleet) -> Json:
    info = member.client.info
    # The pids of a dead engine's ranks would mislead.
    rank_pids = info.rank_pids if info.rank_pids and member.client.is_reachable else [member.pid]
    figures = msgspec.to_builtins(asdict(member.metrics) | {"config": info}, str_keys=True)
    version = fleet.rollout.version_with(member.weights)
    figures["weight_version"] = version.label if version else None
    return {**_summary(member), "pid": member.pid, "rank_pids": rank_pids, **vars(member.incidents), **figures}
