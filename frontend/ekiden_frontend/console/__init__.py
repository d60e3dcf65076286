"""The web page at `/`: the static files in this folder, and the routes that serve them."""

import functools
from importlib import resources

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.service import Service
from ekiden_transport.errors import NotFoundError

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# Trusted Types with no policy makes the browser refuse every way of turning a string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}


async def page(service: Service, request: Request) -> Response:
    """The console."""
    return _respond("index.html")


async def asset(service: Service, request: Request) -> Response:
    """A script, style sheet or icon of the console."""
    return _respond(request.path_params["name"])


def _respond(name: str) -> Response:
    if name not in _files():
        raise NotFoundError("the console has no such file")
    content, media_type = _files()[name]
    return Response(content, media_type=media_type, headers=_HEADERS)


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    return {
        file.name: (file.read_bytes(), media_type)
        for file in resources.files(__name__).iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
