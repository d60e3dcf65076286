"""POST /v1/embeddings: texts or token ids to vectors."""

import asyncio
import base64
import contextlib
import logging
import time
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.openai.completions import MAX_CHOICES, split_prompts
from ekiden_frontend.generation.embedding import embedding_requests
from ekiden_frontend.http.parsing import Unsupported, read_body
from ekiden_frontend.http.replies import JsonResponse, unless_disconnected
from ekiden_frontend.http.request_ids import choose_id
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.protocol.messages import Submit, TokenOutput

logger = logging.getLogger(__name__)

_UNSUPPORTED: Unsupported = {"embed_dtype": ("float32",), "add_special_tokens": (True,), "truncation_side": ("right",)}


class EmbeddingBody(Struct):
    """One input or several to embed."""

    input: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None


async def create_embeddings(service: Service, request: Request) -> Response:
    """A vector for each input."""
    body = await read_body(request, EmbeddingBody, _UNSUPPORTED)
    start_s, embedder = time.monotonic(), service.embedder
    if embedder is None:
        raise InvalidRequestError("this server has no embedding model; start it with --embedding-model", "model")
    if body.model and body.model != embedder.name:
        kind = InvalidRequestError if body.model == service.model_name else NotFoundError
        raise kind(f"model {body.model[:200]!r} gives no embeddings here; {embedder.name!r} does", "model")
    inputs = split_prompts(body.input, "input")
    if len(inputs) > MAX_CHOICES:
        raise InvalidRequestError(f"input has more than {MAX_CHOICES} entries", "input")
    fleet, id = embedder.fleet, choose_id(request)
    fleet.check_available(1)
    requests = await embedding_requests(
        f"embd-{id}", inputs, body.truncate_prompt_tokens, embedder.tokenizer, fleet.info
    )

    async def run(each: Submit) -> TokenOutput:
        with contextlib.closing(fleet.start(each, [id, each.request_id])) as stream:
            output = await anext(stream)
        service.monitor.metrics.of(stream.member).count_prompt(each)
        return output

    vectors = await unless_disconnected(request, embedder.window.embed_all(requests, run, body.dimensions))
    data = []
    for index, vector in enumerate(vectors):
        values = base64.b64encode(vector).decode() if body.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": values})
        if index % 64 == 63:
            await asyncio.sleep(0)  # A large batch must not hold up streams.
    count = sum(len(each.prompt_token_ids) for each in requests)
    logger.info("Request %s finished: %d inputs, %d tokens, %.2f s", id, len(data), count, time.monotonic() - start_s)
    usage = {"prompt_tokens": count, "total_tokens": count}
    return JsonResponse(
        {"object": "list", "model": embedder.name, "data": data, "usage": usage}, headers={"x-request-id": id}
    )
