"""The HTTP server around a table of routes."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from ekiden_frontend.fleet.crash_blame import PoisonedRequestError
from ekiden_frontend.http.access import Gate
from ekiden_frontend.http.admission import Admission
from ekiden_frontend.http.errors import anthropic_error_body, error_body
from ekiden_frontend.http.openapi import openapi_route
from ekiden_frontend.http.replies import JsonResponse
from ekiden_frontend.http.request_ids import is_valid_id
from ekiden_frontend.http.route import Route
from ekiden_frontend.service import Service
from ekiden_transport.errors import RequestAbortedError

logger = logging.getLogger(__name__)

_CLIENT_CLOSED_REQUEST = 499
_SHUTDOWN_TIMEOUT_S = 3
_KEEP_ALIVE_S = 75  # Longer than common clients and proxies keep theirs, so that they close first.


def create_app(service: Service, routes: list[Route]) -> Starlette:
    """An app that checks the key and the load before each handler, and turns its errors into replies."""
    gate, admission = Gate(service.config), Admission(service.fleet)

    def mount(route: Route) -> routing.Route:
        async def endpoint(request: Request) -> Response:
            try:
                gate.check(request, route.access)
                with admission.hold(request, route):
                    response = await route.handler(service, request)
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_CLOSED_REQUEST)
            except Exception as error:
                response = await _error_response(request, error)
            id = request.headers.get("x-request-id", "")
            if is_valid_id(id):
                response.headers["x-request-id"] = id
            return response

        return routing.Route(route.path, endpoint, methods=[route.method])

    origins, exposed = service.config.origins, ["x-request-id", "retry-after"]
    cors = Middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)
    return Starlette(
        routes=[*map(mount, routes), mount(openapi_route([route for route in routes if route.is_public]))],
        middleware=[cors] if origins else [],
        exception_handlers={HTTPException: _error_response},
    )


async def _error_response(request: Request, error: Exception) -> Response:
    is_anthropic = request.scope["path"].startswith("/v1/messages")
    body = anthropic_error_body(error) if is_anthropic else error_body(error)
    status = body["error"]["code"]
    # A request that has started logs its own end, and a failing GET is usually a probe that will be repeated.
    if request.method == "POST" and not hasattr(request.state, "logs_own_end"):
        logger.info(
            "Request to %.100r refused with %d: %.200r", request.scope["path"], status, body["error"]["message"]
        )
    headers = {"retry-after": "1"} if status == 503 else getattr(error, "headers", None)
    if isinstance(error, PoisonedRequestError | RequestAbortedError):  # Clients retry both statuses by default.
        headers = {"x-should-retry": "false"}
    return JsonResponse(body, status, headers)


class _Server(uvicorn.Server):
    """uvicorn's server without its signal handlers, since the launcher owns the signals."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve_http(service: Service, routes: list[Route], listener: socket.socket) -> None:
    """Serve until the fleet is closed, which also ends every open request with an error."""
    config = uvicorn.Config(
        create_app(service, routes),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    server = _Server(config)
    closed = asyncio.create_task(service.fleet.closed.wait())
    closed.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        closed.cancel()
        await service.builder.close()
