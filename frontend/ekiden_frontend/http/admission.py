"""Lets a request in if there is room for it: a connection, a place among those being prepared, and memory."""

import contextlib
from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ekiden_frontend.budget import Account
from ekiden_frontend.http.listener import Listener
from ekiden_frontend.http.replies import EventStream
from ekiden_frontend.http.route import Route
from ekiden_frontend.service import Service
from ekiden_transport.errors import EngineUnavailableError

_SPARE_REQUESTS = 256
_REQUEST_BYTES = 16 << 10  # The tasks and objects that any request has.
_HEADER_BYTES = 128  # The same for a header.
_SMALL_REPLY_BYTES = 16 << 10  # Refusing one of these would save nothing.


class Admission:
    """Runs handlers within the server's bounds. Urgent requests have room of their own beyond each bound."""

    def __init__(self, service: Service, listener: Listener) -> None:
        self._service = service
        self._listener = listener
        self._num_with_bodies = 0

    async def run(self, request: Request, route: Route) -> Response:
        """The handler's reply, charged to the request, or else an error that says what there is no room in."""
        account: Account = request.state.account
        account.is_urgent = route.is_urgent
        self._check_connections(route)
        headers_bytes = sum(len(name) + len(value) + _HEADER_BYTES for name, value in request.scope["headers"])
        url_bytes = len(request.scope["raw_path"]) + len(request.scope["query_string"])
        head_bytes = _REQUEST_BYTES + headers_bytes + url_bytes
        account.charge(head_bytes, "its head")
        with self._counted(route):
            response = await route.handler(self._service, request)
        # A streamed reply still needs what its handler held. A whole one is all that is left of it.
        if not isinstance(response, EventStream | StreamingResponse):
            account.release(account.num_bytes - head_bytes)
            if len(response.body) > _SMALL_REPLY_BYTES:
                account.charge(len(response.body), "its reply")
        return response

    def _check_connections(self, route: Route) -> None:
        """Keep some connections free of requests, so that a new client can always be heard, if only to be refused."""
        max_connections = self._listener.max_connections
        max_busy = max_connections - max_connections // (16 if route.is_urgent else 8)
        if self._listener.num_busy > max_busy:
            raise EngineUnavailableError(
                f"{max_busy} requests are open, which is all that the server's `ulimit -n` allows; retry later"
            )

    @contextlib.contextmanager
    def _counted(self, route: Route) -> Iterator[None]:
        """Count a request with a body while its handler runs, since a fleet's queue sees it only once it is ready."""
        if route.body is None:
            yield
            return
        max_requests = sum(fleet.info.max_num_queued_reqs for fleet in self._service.fleets) + _SPARE_REQUESTS
        if route.is_urgent:
            max_requests += _SPARE_REQUESTS
        if self._num_with_bodies >= max_requests:
            raise EngineUnavailableError(f"too many requests are in progress, {max_requests} at most; retry later")
        self._num_with_bodies += 1
        try:
            yield
        finally:
            self._num_with_bodies -= 1
