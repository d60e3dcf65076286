"""The routes about the server as a whole: its health, metrics and version, its caches, and aborts."""

import asyncio
import importlib.metadata

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.generation.bounds import List, Name
from ekiden_frontend.http.parsing import read_body
from ekiden_frontend.http.replies import JsonResponse
from ekiden_frontend.service import Service


class AbortBody(Struct):
    """The ids of the requests to end."""

    request_ids: Name | List[Name]


async def health(service: Service, request: Request) -> Response:
    """200 if an engine is ready, or else 503."""
    service.fleet.check_ready()
    return Response()


async def metrics(service: Service, request: Request) -> Response:
    """The Prometheus series."""
    await asyncio.gather(*(fleet.refresh_metrics() for fleet in service.fleets))
    return Response(service.monitor.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")


async def load(service: Service, request: Request) -> Response:
    """How many generating requests are open."""
    return JsonResponse({"server_load": service.monitor.num_open_requests})


async def version(service: Service, request: Request) -> Response:
    """Ekiden's version."""
    return JsonResponse({"version": importlib.metadata.version("ekiden")})


async def reset_prefix_cache(service: Service, request: Request) -> Response:
    """Empty the prefix caches. An engine with open requests declines, unless `reset_running_requests` is true."""
    force = request.query_params.get("reset_running_requests", "").lower() in ("1", "true", "yes", "on")
    successes = [await fleet.reset_prefix_caches(force) for fleet in service.fleets]
    return JsonResponse({"success": all(successes)})


async def abort_requests(service: Service, request: Request) -> Response:
    """End requests by id."""
    ids = (await read_body(request, AbortBody)).request_ids
    names = {ids} if isinstance(ids, str) else set(ids)
    for fleet in service.fleets:
        fleet.abort(names)
    service.arrivals.abort(names)
    return Response()
