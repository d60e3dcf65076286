"""POST /v1/embeddings: texts or token ids to vectors."""

import base64
import contextlib
import logging
import time
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend import budget
from ekiden_frontend.api.common.large_json import json_reply
from ekiden_frontend.api.common.unsupported import ADAPTERS
from ekiden_frontend.api.openai.completions import split_prompts
from ekiden_frontend.generation.bounds import MAX_CHOICES, Name, Prompts
from ekiden_frontend.generation.embedding import embedding_requests
from ekiden_frontend.generation.pacing import paced
from ekiden_frontend.http.parsing import read_body, refusals, synonyms
from ekiden_frontend.http.replies import unless_disconnected
from ekiden_frontend.http.request_ids import choose_id
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.protocol.fingerprint import system_fingerprint
from ekiden_transport.protocol.messages import Submit, TokenOutput
from ekiden_transport.protocol.validation import MAX_PROMPT_TOKENS

logger = logging.getLogger(__name__)

_UNSUPPORTED = (
    ADAPTERS
    | refusals(
        "vectors are as the model's own files define them",
        normalize=(True,),
        use_activation=(True,),
        embd_normalize=(2,),
    )
    | refusals("use input", messages=([],))
    | synonyms("input", content=("", []))
    | refusals(
        embed_dtype=("float32",),
        endianness=("native", "little"),
        add_special_tokens=(True,),
        truncation_side=("right",),
    )
)


class EmbeddingBody(Struct):
    """One input or several to embed."""

    input: Prompts
    model: Name | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None


async def create_embeddings(service: Service, request: Request) -> Response:
    """A vector for each input."""
    body = await read_body(request, EmbeddingBody, _UNSUPPORTED)
    start_s, embedder = time.monotonic(), service.embedder
    if embedder is None:
        raise InvalidRequestError("this server has no embedding model; start it with --embedding-model", "model")
    names = service.model_names if embedder.fleet is service.fleet else [embedder.name]
    if body.model and body.model not in names:
        kind = InvalidRequestError if body.model in service.model_names else NotFoundError
        raise kind(f"model {body.model[:200]!r} gives no embeddings here; {embedder.name!r} does", "model")
    if body.input == []:
        raise InvalidRequestError("input is empty", "input")
    inputs = await paced(split_prompts, body.input, "input")
    if len(inputs) > MAX_CHOICES:
        raise InvalidRequestError(f"input has more than {MAX_CHOICES} entries", "input")
    fleet, id = embedder.fleet, choose_id(request)
    fleet.check_available(1)
    requests = await embedding_requests(
        f"embd-{id}", inputs, body.truncate_prompt_tokens, embedder.tokenizer, fleet.info, MAX_PROMPT_TOKENS
    )
    budget.charge(len(requests) * fleet.info.embedding_size * 4, "its vectors")

    async def run(each: Submit) -> TokenOutput:
        with contextlib.closing(fleet.start(each, [id, each.request_id])) as stream:
            output = await anext(stream)
        service.monitor.metrics.of(stream.member).count_prompt(each)
        return output

    vectors = await unless_disconnected(request, embedder.window.embed_all(requests, run, body.dimensions))
    is_base64 = body.encoding_format == "base64"
    written = (base64.b64encode(vector).decode() if is_base64 else vector.tolist() for vector in vectors)
    data = ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written))
    count = sum(len(each.prompt_token_ids) for each in requests)
    logger.info("Request %s finished: %d inputs, %d tokens, %.2f s", id, len(inputs), count, time.monotonic() - start_s)
    usage = {"prompt_tokens": count, "total_tokens": count}
    reply = {"object": "list", "model": embedder.name, "data": data, "usage": usage}
    fingerprint = {"system_fingerprint": system_fingerprint(fleet.info.fingerprint)}
    return await json_reply(reply | fingerprint, {"x-request-id": id})
