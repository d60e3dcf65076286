"""Bounds the requests that are being read and prepared, which the fleet's own queue does not count yet."""

import contextlib
from collections.abc import Iterator

from starlette.requests import Request

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.http.parsing import MAX_BODY_BYTES
from ekiden_frontend.http.route import Route
from ekiden_transport.errors import EngineUnavailableError

MAX_BYTES_IN_PROGRESS = 512 << 20
_SMALL_BODY_BYTES = 1 << 20
_SPARE_REQUESTS = 256


class Admission:
    """Counts the requests in progress and their bytes, and refuses those that would pass its limits."""

    def __init__(self, fleet: Fleet) -> None:
        self._max_requests = fleet.info.max_num_queued_reqs + _SPARE_REQUESTS
        self._num_requests = 0
        self._num_bytes = 0

    @contextlib.contextmanager
    def hold(self, request: Request, route: Route) -> Iterator[None]:
        """Count a request while its handler runs, or refuse it. Aborts and operators are always let in."""
        if route.body is None or route.access != "client" or route.path.endswith("abort_requests"):
            yield
            return
        size = min(int(request.headers.get("content-length", 2 * _SMALL_BODY_BYTES)), MAX_BODY_BYTES)
        if size <= _SMALL_BODY_BYTES:  # Only large bodies count as bytes, so that they cannot crowd out the others.
            size = 0
        if self._num_requests >= self._max_requests or self._num_bytes + size > MAX_BYTES_IN_PROGRESS:
            raise EngineUnavailableError("too many requests are in progress; retry later")
        self._num_requests += 1
        self._num_bytes += size
        try:
            yield
        finally:
            self._num_requests -= 1
            self._num_bytes -= size
