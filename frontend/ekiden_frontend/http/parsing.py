"""Reads a request's JSON body into a struct."""

import asyncio
import json
import math
from typing import Any, TypeVar

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ekiden_frontend.generation.fields import convert_fields
from ekiden_transport.errors import InvalidRequestError

T = TypeVar("T")
# Fields that would change the result if we honoured them, with their harmless values.
Unsupported = dict[str, tuple[Any, ...]]

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 100
_BODY_TIMEOUT_S = 15
_SLOWEST_BYTES_PER_S = 10_000


async def read_body(request: Request, kind: type[T], unsupported: Unsupported | None = None) -> T:
    return convert_body(await read_object(request), kind, unsupported or {})


async def read_object(request: Request) -> dict[str, Any]:
    return _parse_object(await read_bytes(request) or bytearray(b"{}"))


def convert_body(values: dict[str, Any], kind: type[T], unsupported: Unsupported) -> T:
    """Check a parsed body against a struct. Unknown fields are ignored, unless they are among the unsupported."""
    for name, harmless in unsupported.items():
        if values.get(name) is not None and values[name] not in harmless:
            raise InvalidRequestError(f"{name} is not supported", name)
    return convert_fields(values, kind, str_keys=True)


async def read_bytes(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytearray:
    """A request's body, unless it is too large or arrives too slowly."""
    limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes} bytes"
    too_large = HTTPException(413, f"the request body is larger than {limit}")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S) as deadline:
            start_s = deadline.when() or 0
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
                deadline.reschedule(start_s + len(body) / _SLOWEST_BYTES_PER_S)
    except TimeoutError:  # It would otherwise keep its place among the requests in progress.
        raise HTTPException(408, "the request body arrived too slowly", {"connection": "close"}) from None
    return body


def _parse_object(body: bytearray) -> dict[str, Any]:
    try:
        values = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise _blame_a_field(body) or InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InvalidRequestError("the body must be a JSON object")
    if body.count(b"[") + body.count(b"{") > MAX_NESTING:
        for name, value in values.items():
            if _is_too_deep(value):
                raise InvalidRequestError(f"{name[:100]} is nested more than {MAX_NESTING} levels deep", name[:100])
    return values


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        parents = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        # The first test passes over a list of token ids at C's speed.
        level = [child for parent in parents if not {dict, list}.isdisjoint(map(type, parent)) for child in parent]
        if not level:
            return False
    return True


def _blame_a_field(body: bytearray) -> InvalidRequestError | None:
    """Find the field with a NaN or a lone surrogate. Python clients write them, and orjson does not say where."""
    try:
        for name, value in json.loads(body).items():
            if name.isidentifier() and (fault := _find_fault(value)):
                return InvalidRequestError(f"{name} has {fault}", name)
    except (ValueError, AttributeError, RecursionError):
        pass
    return None


def _find_fault(value: Any) -> str | None:
    match value:
        case float() if not math.isfinite(value):
            return "a number that is not finite"
        case str() if value.encode(errors="ignore").decode() != value:
            return "a lone surrogate"
        case dict():
            return _find_fault([*value, *value.values()])
        case list():
            return next(filter(None, map(_find_fault, value)), None)
    return None
