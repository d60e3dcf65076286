"""What the replies of completions, chat and the tokens API share: a list of choices, and a chunk for usage."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

import orjson
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.body import StreamOptions
from ekiden_frontend.api.common.large_json import json_blocks
from ekiden_frontend.api.common.mlc_metrics import engine_totals, request_timings
from ekiden_frontend.api.common.origin import origin_of_choice, origin_of_chunk, origin_of_reply
from ekiden_frontend.api.common.received import ReceivedRequest
from ekiden_frontend.api.common.respond import run_and_respond
from ekiden_frontend.generation.collected import CollectedChoice
from ekiden_frontend.generation.job import Job
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.pacing import Pacer
from ekiden_frontend.generation.request import PreparedRequest
from ekiden_frontend.http.replies import DATA_EVENTS, EventStream, Json, JsonResponse
from ekiden_frontend.monitoring.usage import Usage


class ChoicesFormat(ABC):
    """A `ReplyFormat` in OpenAI's shape. A subclass writes the choices, and this the envelope and the usage."""

    framing = DATA_EVENTS
    reply_object: str
    chunk_object: str

    def __init__(self, received: ReceivedRequest, prepared: PreparedRequest) -> None:
        self.received = received
        self.prepared = prepared
        # Without one, logprobs name a token by its id.
        self.tokenizer = None if received.body.return_tokens_as_token_ids else received.service.builder.tokenizer

    @abstractmethod
    def reply_fields(self, choices: list[CollectedChoice]) -> Json:
        """A whole reply's `choices`, and any other field of the route's own."""

    @abstractmethod
    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        """The `choices` and own fields of each chunk that an output becomes. `is_first` is for its choice."""

    def envelope(self, is_chunk: bool, origin: Json) -> Json:
        """The fields that every reply and every chunk has. `origin` has those that say what made it."""
        return {
            "id": self.received.reply_id,
            "object": self.chunk_object if is_chunk else self.reply_object,
            "created": self.received.created_s,
            **origin,
        }

    async def respond(self, request: Request) -> Response:
        """Run the request, and reply in this format."""
        if self.received.body.debug.special_request:
            return await self._report_engine_totals()
        return await run_and_respond(request, self.received, self.prepared, self)

    def whole(self, job: Job, choices: list[CollectedChoice]) -> Json:
        envelope = self.envelope(is_chunk=False, origin=origin_of_reply(self.received, job))
        fields = self.reply_fields(choices)
        fields["choices"] = (each | origin_of_choice(self.received, job, each["index"]) for each in fields["choices"])
        return envelope | fields | {"usage": self._usage(job.usage)}

    async def chunks(self, job: Job) -> AsyncIterator[Json | orjson.Fragment]:
        envelope: Json = {}
        version = None
        options = self.received.body.stream_options or StreamOptions()
        pacer = Pacer()
        async for output, is_first in job.outputs():
            if job.version_of(output.index) is not version:
                version = job.version_of(output.index)
                envelope = self.envelope(is_chunk=True, origin=origin_of_chunk(self.received, job, version))
            if options.include_usage:
                envelope["usage"] = self._usage(job.usage) if options.continuous_usage_stats else None
            chunks = self.chunk_fields(output, is_first)
            if output.finish_reason is not None:
                chunks[-1]["choices"][0] |= origin_of_choice(self.received, job, output.index)
            for fields in chunks:
                if output.logprobs is None:
                    yield envelope | fields
                else:  # They can be many: a first chunk may have those of the whole prompt.
                    yield orjson.Fragment(b"".join([block async for block in json_blocks(envelope | fields)]))
            if is_first and output.index > 0:  # Many choices start together, and each may repeat the prompt.
                await pacer.pause()
        if options.include_usage:
            yield envelope | {"choices": [], "usage": self._usage(job.usage)}

    def _usage(self, usage: Usage) -> Json:
        counts: Json = {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_output_tokens,
            "total_tokens": usage.num_total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        }
        if self.received.service.monitor.is_debugging and not self.received.resumption:  # No two runs time alike.
            counts["extra"] = request_timings(usage)
        return counts

    async def _report_engine_totals(self) -> Response:
        """Answer MLC's `query_engine_metrics`, which generates nothing."""
        is_streamed = self.received.body.stream
        counts = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        usage = counts | {"extra": await engine_totals(self.received.service)}
        origin = {"model": self.received.model_name, "system_fingerprint": self.received.service.system_fingerprint}
        reply = self.envelope(is_streamed, origin) | {"choices": [], "usage": usage}
        if not is_streamed:
            return JsonResponse(reply)

        async def only_chunk() -> AsyncIterator[Json]:
            yield reply

        return EventStream(only_chunk(), DATA_EVENTS, {}, lambda: None)
