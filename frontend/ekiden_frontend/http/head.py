"""What HTTP's standards say about a request's head, where uvicorn and its parser leave it to the application."""

import re

import httptools
from starlette.exceptions import HTTPException

Headers = list[tuple[bytes, bytes]]

_REQUEST_LINE = re.compile(rb"[\w-]+ \S+ HTTP/")
_TLS_HANDSHAKE = b"\x16\x03"
_ONLY_HTTP_1 = "this server speaks HTTP/1.1 and HTTP/1.0; for HTTP/2, put a proxy in front of it"


def check_head(method: bytes, version: str, headers: Headers) -> None:
    """Refuse a request that depends on a part of HTTP that this server lacks."""
    if version not in ("1.0", "1.1"):
        raise HTTPException(505, _ONLY_HTTP_1)
    if method == b"CONNECT":
        raise HTTPException(501, "this server is not a proxy, and opens no tunnels")
    if _list_items(headers, b"transfer-encoding") not in ([], [b"chunked"]):
        raise HTTPException(501, "Transfer-Encoding must be chunked; to compress a body, use Content-Encoding")
    if version == "1.1" and set(_list_items(headers, b"expect")) - {b"100-continue"}:
        raise HTTPException(417, "Expect must be 100-continue")


def to_origin_form(target: bytes, headers: Headers) -> bytes:
    """A target's path and query. If it is a whole URL, its host replaces the one in `headers`."""
    if target.startswith((b"/", b"*")):
        return target
    url = httptools.parse_url(target)
    host = b"[%b]" % url.host if b":" in url.host else url.host
    headers[:] = [header for header in headers if header[0] != b"host"]
    headers.append((b"host", b"%b:%d" % (host, url.port) if url.port else host))
    return (url.path or b"/") + (b"?" + url.query if url.query else b"")


def explain_parser_error(error: httptools.HttpParserError, data: bytes) -> HTTPException:
    """The refusal of `data`, which the parser could not read."""
    if isinstance(error, httptools.HttpParserCallbackError):
        if isinstance(error.__context__, HTTPException):
            return error.__context__
        return HTTPException(400, "the request is not valid HTTP: Invalid URL")  # Other callbacks fail only on that.
    if isinstance(error, httptools.HttpParserInvalidMethodError) and _REQUEST_LINE.match(data):
        return HTTPException(501, "the request's method is not one of HTTP's")
    if str(error) in ("Pause on PRI/Upgrade", "Invalid HTTP version"):  # The first is how HTTP/2 begins.
        return HTTPException(505, _ONLY_HTTP_1)
    reason = "it is TLS; use http:// and not https://" if data.startswith(_TLS_HANDSHAKE) else str(error)[:200]
    return HTTPException(400, f"the request is not valid HTTP: {reason}")


def _list_items(headers: Headers, name: bytes) -> list[bytes]:
    """The items of a header that is a list, which may be spread over several lines."""
    items = [item.strip().lower() for each, value in headers if each == name for item in value.split(b",")]
    return [item for item in items if item]
