"""Answers a request that no route takes: OPTIONS, another method that its path lacks, or a path that is mistaken."""

import difflib
import itertools
import re

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path

from ekiden_frontend.http.route import Route

_MAX_PATH_CHARS = 200  # How much of a path is quoted, and searched for what was meant.
_MIN_LIKENESS = 0.85


class Unrouted:
    """Knows the methods of each path, and which path a mistaken one was meant to be."""

    def __init__(self, routes: list[Route], why_missing: dict[str, str] | None = None) -> None:
        self._why_missing = why_missing or {}
        self._routes = [(compile_path(route.path)[0], route) for route in routes]
        self._plain_paths = [route.path for route in routes if route.is_public and "{" not in route.path]

    def answer(self, request: Request) -> Response:
        """The reply to OPTIONS. Anything else raises an error that says what to send instead."""
        path = request.scope["path"]
        methods = self._methods(path)
        allow = {"allow": ", ".join([*methods, "OPTIONS"])}
        if request.method == "OPTIONS" and (methods or path == "*"):
            return Response(status_code=204, headers=allow)
        shown = path[:_MAX_PATH_CHARS]
        if methods and "sec-websocket-key" in request.headers:
            # On this status Codex turns to HTTP at once. On any other it first tries again for some seconds.
            message = f"{shown} has no WebSocket; send it a {methods[0]}"
            raise HTTPException(426, message, allow | {"upgrade": "HTTP/1.1", "connection": "upgrade"})
        if methods:
            raise HTTPException(405, f"{shown} takes {' or '.join(methods)}, not {request.method}", allow)
        if path in self._why_missing:
            raise HTTPException(404, f"there is no route {shown}: {self._why_missing[path]}")
        if meant := self.find_meant_path(path):
            raise HTTPException(404, f"there is no route {shown}; did you mean {meant}? Check the client's base URL")
        raise HTTPException(404, f"there is no route {shown}; /openapi.json lists them")

    def find_meant_path(self, path: str) -> str | None:
        """The route's path that this one would be, but for a wrong base URL, a doubled slash or a slip in spelling."""
        parts = re.findall(r"[^/]+", path[-_MAX_PATH_CHARS:])
        for start, prefix in itertools.product(range(len(parts)), ("/", "/v1/")):
            candidate = prefix + "/".join(parts[start:])
            if self._methods(candidate):
                return candidate
        alike = difflib.get_close_matches("/" + "/".join(parts).lower(), self._plain_paths, 1, _MIN_LIKENESS)
        return alike[0] if alike else None

    def _methods(self, path: str) -> list[str]:
        methods = {route.method for pattern, route in self._routes if pattern.match(path)}
        return sorted(methods | {"HEAD"} if "GET" in methods else methods)
