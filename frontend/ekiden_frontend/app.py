"""The table of routes, and the HTTP server that runs it."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ekiden_frontend.api import chat, completions, microserving, models, operations
from ekiden_frontend.errors import error_body
from ekiden_frontend.responses import JsonResponse
from ekiden_frontend.service import Service

Handler = Callable[[Service, Request], Awaitable[Response]]

_ROUTES: list[tuple[str, str, Handler]] = [
    ("POST", "/v1/completions", completions.create_completion),
    ("POST", "/v1/chat/completions", chat.create_chat_completion),
    ("GET", "/v1/models", models.list_models),
    ("GET", "/v1/models/{name:path}", models.retrieve_model),
    ("POST", "/microserving/prep_recv", microserving.prep_recv),
    ("POST", "/microserving/remote_send", microserving.remote_send),
    ("POST", "/microserving/start_generate", microserving.start_generate),
    ("POST", "/abort_requests", operations.abort_requests),
    ("POST", "/inference/v1/abort_requests", operations.abort_requests),
    ("GET", "/admin/engines", operations.list_engines),
    ("POST", "/admin/engines/{id}/role", operations.set_role),
    ("GET", "/health", operations.health),
    ("GET", "/metrics", operations.metrics),
]
_CLIENT_CLOSED_REQUEST = 499
_SHUTDOWN_TIMEOUT_S = 3
_KEEP_ALIVE_S = 75  # Longer than common clients and proxies keep theirs, so that they close first.


def create_app(service: Service) -> Starlette:
    def route(method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                return await handler(service, request)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            except Exception as error:
                return await _error_response(request, error)

        return Route(path, endpoint, methods=[method])

    return Starlette(routes=[route(*each) for each in _ROUTES], exception_handlers={HTTPException: _error_response})


async def _error_response(request: Request, error: Exception) -> Response:
    body = error_body(error)
    status = body["error"]["code"]
    headers = {"retry-after": "1"} if status == 503 else getattr(error, "headers", None)
    return JsonResponse(body, status, headers)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The launcher owns the signals.


async def serve_http(service: Service, listener: socket.socket) -> None:
    """Serve until the connections to all engines have closed, which also ends every open request with an error."""
    config = uvicorn.Config(
        create_app(service),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
    )
    server = _Server(config)
    closed = asyncio.create_task(service.fleet.wait_closed())
    closed.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        closed.cancel()
