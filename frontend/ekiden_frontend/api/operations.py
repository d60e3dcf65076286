"""Health, metrics, aborts and the fleet's administration."""

import msgspec
from msgspec import Struct
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.job import Json
from ekiden_frontend.api.parsing import read_body
from ekiden_frontend.responses import JsonResponse
from ekiden_frontend.router.member import Member, Role
from ekiden_frontend.service import Service
from ekiden_transport.errors import NotFoundError


class _AbortBody(Struct):
    request_ids: str | list[str]


class _RoleBody(Struct):
    role: Role


async def health(service: Service, request: Request) -> Response:
    service.fleet.check_available(0)
    return Response()


async def metrics(service: Service, request: Request) -> Response:
    await service.fleet.refresh_metrics()
    return Response(service.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


async def abort_requests(service: Service, request: Request) -> Response:
    ids = (await read_body(request, _AbortBody)).request_ids
    service.fleet.abort([ids] if isinstance(ids, str) else ids)
    return Response()


async def list_engines(service: Service, request: Request) -> Response:
    await service.fleet.refresh_metrics()
    return JsonResponse({"engines": [_describe(member) for member in service.fleet.members]})


async def set_role(service: Service, request: Request) -> Response:
    """Open requests stay where they are."""
    members = {str(member.id): member for member in service.fleet.members}
    if (member := members.get(request.path_params["id"])) is None:
        raise NotFoundError(f"there is no such engine; the ids are 0 to {len(members) - 1}")
    member.role = (await read_body(request, _RoleBody)).role
    return JsonResponse({"id": member.id, "role": member.role})


def _describe(member: Member) -> Json:
    info = member.port.info
    head = {"id": member.id, "pid": info.pid, "rank_pids": [info.pid], "role": member.role, "state": member.state}
    return head | asdict(member.metrics) | {"config": msgspec.to_builtins(info, str_keys=True)}
