"""Turns any exception into an error body."""

import logging
from typing import Any

from starlette.exceptions import HTTPException

from ekiden_frontend.budget import RequestTooLargeError
from ekiden_transport.errors import (
    EngineUnavailableError,
    InvalidRequestError,
    NotFoundError,
    RequestAbortedError,
    RequestFailedError,
)

logger = logging.getLogger(__name__)

_MAX_MESSAGE_CHARS = 4096
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    409: "ConflictError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def error_body(error: Exception) -> dict[str, Any]:
    """An error in OpenAI's form, whose `code` is the HTTP status. An unexpected one is logged, and not shown."""
    message, param = str(error), None
    match error:
        case NotFoundError():
            status, param = 404, error.param
        case RequestTooLargeError():
            status, param = 413, error.param
        case InvalidRequestError():
            status, param = 400, error.param
        case HTTPException():
            status, message = error.status_code, error.detail
        case EngineUnavailableError():
            status = 503
        case RequestAbortedError():
            status = 409
        case RequestFailedError():
            status = 500
        case _:
            logger.error("A request failed", exc_info=error)
            status, message = 500, "internal error; the server's log has the details"
    if len(message) > _MAX_MESSAGE_CHARS:  # It may quote what the client sent. Its two ends say what is wrong.
        message = f"{message[: _MAX_MESSAGE_CHARS // 2]} ... {message[-_MAX_MESSAGE_CHARS // 2 :]}"
    param = param and param[:_MAX_MESSAGE_CHARS]
    return {
        "error": {"message": message, "type": _TYPES.get(status, "BadRequestError"), "param": param, "code": status}
    }


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    detail = error_body(error)["error"]
    return {"type": "error", "error": detail | {"type": _ANTHROPIC_TYPES.get(detail["code"], "invalid_request_error")}}
