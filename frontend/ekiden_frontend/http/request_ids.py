"""The ids that callers may choose for their requests. An id goes into a response header and the log."""

import secrets

from starlette.requests import Request

from ekiden_transport.errors import InvalidRequestError

MAX_REQUEST_ID_CHARS = 256


def choose_id(request: Request, in_body: str | None = None) -> str:
    """The caller's id from the header, or else from the body, or else a random one."""
    return check_id(request.headers.get("x-request-id") or in_body or secrets.token_hex(8), "request_id")


def check_id(id: str, field: str) -> str:
    if not is_valid_id(id):
        raise InvalidRequestError(f"{field} must be at most {MAX_REQUEST_ID_CHARS} printable ASCII characters", field)
    return id


def is_valid_id(id: str) -> bool:
    return 0 < len(id) <= MAX_REQUEST_ID_CHARS and id.isascii() and id.isprintable() and id == id.strip()
