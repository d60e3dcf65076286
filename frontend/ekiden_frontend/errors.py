"""Turns any exception into OpenAI's error body."""

import logging
from typing import Any

from starlette.exceptions import HTTPException

from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError, NotFoundError, RequestFailedError

logger = logging.getLogger(__name__)

_TYPES = {404: "NotFoundError", 409: "ConflictError", 500: "InternalServerError", 503: "ServiceUnavailableError"}


def error_body(error: Exception) -> dict[str, Any]:
    """`code` is the HTTP status."""
    message, param = str(error), None
    match error:
        case InvalidRequestError():
            status, param = 404 if isinstance(error, NotFoundError) else 400, error.param
        case HTTPException():
            status, message = error.status_code, error.detail
        case EngineUnavailableError():
            status = 503
        case RequestFailedError():
            status = 500
        case _:
            logger.error("A request failed", exc_info=error)
            status, message = 500, "internal error; the server's log has the details"
    return {
        "error": {"message": message, "type": _TYPES.get(status, "BadRequestError"), "param": param, "code": status}
    }
