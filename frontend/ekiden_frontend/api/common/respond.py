"""Runs a prepared request, and sends its reply, whole or streamed, in the format of its route."""

from collections.abc import AsyncIterator
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.kv_transfer import describe_exports, with_kv_transfer
from ekiden_frontend.api.common.large_json import json_reply
from ekiden_frontend.api.common.received import ReceivedRequest
from ekiden_frontend.api.common.resuming.event_id import EventId
from ekiden_frontend.api.common.resuming.events import ResumableEvents
from ekiden_frontend.fleet.routed_stream import RoutedStream
from ekiden_frontend.generation.collected import CollectedChoice, check_reply_fits
from ekiden_frontend.generation.job import Job, start_streams
from ekiden_frontend.generation.lockstep import LockstepJob
from ekiden_frontend.generation.request import PreparedRequest
from ekiden_frontend.http.replies import EventStream, Framing, Json, unless_disconnected


class ReplyFormat(Protocol):
    """How one route writes its replies."""

    framing: Framing[Any]

    def whole(self, job: Job, choices: list[CollectedChoice]) -> Json:
        """The body of a reply that is not streamed. Its long lists are iterators, as `json_reply` takes them."""

    def chunks(self, job: Job) -> AsyncIterator[Any]:
        """The events of a streamed reply, as `framing` takes them."""


async def run_and_respond(
    request: Request, received: ReceivedRequest, prepared: PreparedRequest, format: ReplyFormat
) -> Response:
    """Start the request on the fleet, and reply with its outputs."""
    service, body = received.service, received.body
    if not body.stream:
        check_reply_fits(prepared, service.info.max_sequence_len)
    submits = with_kv_transfer(service, body.kv_transfer_params, received.with_adapter(prepared.submits), body.stream)
    routing = None if received.engine_id is None else service.fleet.routing_to(received.engine_id)
    first_id = None
    if received.resumption:
        if prepared.sampling.seed in (None, -1):
            submits = received.resumption.with_seeds(submits)
        first_id = received.resumption.first_id(service, submits, received.model_name, received.base_id)
    streams = start_streams(service.fleet, received, submits, routing)
    if first_id is None:
        return await respond(request, received, prepared, format, streams)
    request.state.logs_own_end = True
    return _resumable_stream(received, prepared, format, streams, first_id)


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
        keep_alive_s = received.service.config.sse_keep_alive_interval
        return EventStream(format.chunks(job), format.framing, headers, job.close, keep_alive_s)
    try:
        choices = await unless_disconnected(request, job.collect())
    finally:
        job.close()
    exports = describe_exports(streams, request, received.reply_id)
    return await json_reply(format.whole(job, choices) | exports, headers)


def _resumable_stream(
    received: ReceivedRequest,
    prepared: PreparedRequest,
    format: ReplyFormat,
    streams: list[RoutedStream],
    first_id: EventId,
) -> Response:
    assert received.resumption is not None
    service = received.service
    num_cached_tokens = None if first_id.num_cached_tokens < 0 else first_id.num_cached_tokens
    job = LockstepJob(received, prepared, streams, service.builder.tokenizer, service.monitor, num_cached_tokens)
    events = ResumableEvents(job, format.framing, first_id, received.resumption.after)
    headers, keep_alive_s = {"x-request-id": received.base_id}, service.config.sse_keep_alive_interval
    return EventStream(events.blocks(format.chunks(job)), events.framing, headers, job.close, keep_alive_s)
