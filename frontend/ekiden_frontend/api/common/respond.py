"""Runs a prepared request, and sends its reply, whole or streamed, in the format of its route."""

import asyncio
from collections.abc import AsyncIterator
from typing import Protocol

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.kv_transfer import describe_exports, with_kv_transfer
from ekiden_frontend.api.common.received import ReceivedRequest
from ekiden_frontend.fleet.failover import RoutedStream
from ekiden_frontend.generation.job import Job, start_streams
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.request import PreparedRequest
from ekiden_frontend.http.replies import EventStream, Framing, Json, JsonResponse, unless_disconnected

_INLINE_LOGPROBS = 256  # A reply with more is written in a thread, so that streams keep flowing.


class ReplyFormat(Protocol):
    """How one route writes its replies."""

    framing: Framing[Json]

    def whole(self, job: Job, outputs: list[Output]) -> Json:
        """The body of a reply that is not streamed, from one output for each choice."""

    def chunks(self, job: Job) -> AsyncIterator[Json]:
        """The events of a streamed reply."""


async def run_and_respond(
    request: Request, received: ReceivedRequest, prepared: PreparedRequest, format: ReplyFormat
) -> Response:
    """Start the request on the fleet, and reply with its outputs."""
    service, body = received.service, received.body
    submits = with_kv_transfer(service, body.kv_transfer_params, prepared.submits, body.stream)
    routing = None if received.engine_id is None else service.fleet.routing_to(received.engine_id)
    return await respond(request, received, prepared, format, start_streams(service.fleet, received, submits, routing))


async def respond(
    request: Request,
    received: ReceivedRequest,
    prepared: PreparedRequest,
    format: ReplyFormat,
    streams: list[RoutedStream],
) -> Response:
    """Reply with the outputs of streams that have been started, and close them however the reply ends."""
    job = Job(received, prepared, streams, received.service.builder.tokenizer, received.service.monitor)
    request.state.logs_own_end = True
    headers = {"x-request-id": received.base_id}
    if received.body.stream:
        return EventStream(format.chunks(job), format.framing, headers, job.close)
    try:
        outputs = await unless_disconnected(request, job.collect())
    finally:
        job.close()
    exports = describe_exports(streams, request, received.reply_id)
    num_logprobs = sum(len(each.logprobs or ()) + len(each.prompt_logprobs or ()) for each in outputs)
    if num_logprobs > _INLINE_LOGPROBS:
        reply = await asyncio.to_thread(format.whole, job, outputs)
    else:
        reply = format.whole(job, outputs)
    return JsonResponse(reply | exports, headers=headers)
