"""What is sent to a separate HTTP server, and how its replies are read."""

import base64
import secrets
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson
from msgspec.structs import asdict, replace

from ekiden_transport.errors import (
    EkidenError,
    EngineUnavailableError,
    InvalidRequestError,
    NotFoundError,
    RequestFailedError,
)
from ekiden_transport.protocol.messages import Submit

Json = dict[str, Any]


def summed(total: Any, more: Any) -> Any:
    if total is None or more is None:
        return more if total is None else total
    if isinstance(total, dict):
        return {key: summed(total.get(key), more.get(key)) for key in total | more}
    return list(map(summed, total, more)) if isinstance(total, list) else total + more


def as_longer_prompt(request: Submit) -> Submit:
    """The nearest thing to resuming, for a server of another make."""
    sampling, count = request.sampling, len(request.output_token_ids)
    max_tokens = sampling.max_tokens and max(0, sampling.max_tokens - count)
    sampling = replace(sampling, max_tokens=max_tokens, min_tokens=max(0, sampling.min_tokens - count))
    return replace(request, prompt_token_ids=request.token_ids, output_token_ids=[], sampling=sampling)


def completion_body(request: Submit) -> Json:
    """Every value is spelled out, so that the endpoint's own defaults never apply."""
    sampling = request.sampling
    fields = asdict(sampling)
    grammar = fields.pop("grammar")
    return fields | {
        "structured_outputs": grammar and {"grammar": grammar},
        "prompt": request.prompt_token_ids,
        "output_token_ids": request.output_token_ids,
        "images": [
            {"data": base64.b64encode(each.source).decode(), "splits": len(each.tiles) > 1} for each in request.images
        ],
        "first_choice": request.first_choice,
        "max_tokens": -1 if sampling.max_tokens is None else sampling.max_tokens,
        "priority": request.priority,
        "cache_salt": request.cache_salt,
        "user": f"cmpl-{secrets.token_hex(16)}",
        "stream": True,
        "debug_config": {
            "ignore_eos": sampling.ignore_eos and not sampling.stop_token_ids,
            "pinned_system_prompt": request.pin_prompt,
        },
        "return_engine_outputs": True,
    }


async def read_events(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    pending = bytearray()  # Not aiohttp's lines, whose limit the logprobs of a long prompt would pass.
    async for data in response.content.iter_any():
        pending += data
        if b"\n" in data:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    yield orjson.loads(line[6:])


def read_error(status: int | None, body: bytes) -> EkidenError:
    """The endpoint's own error, so that the client gets its status and message."""
    try:
        error = orjson.loads(body)["error"]
        message, param = str(error["message"]), error.get("param")
    except (ValueError, TypeError, KeyError):
        message, param = body[:500].decode(errors="replace"), None
    if status in (429, 503):
        return EngineUnavailableError(message)
    if status in (400, 404, 413, 422):
        return (NotFoundError if status == 404 else InvalidRequestError)(message, param)
    return RequestFailedError(message)
