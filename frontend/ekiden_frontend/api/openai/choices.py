"""What the replies of completions, chat and the tokens API share: a list of choices, and a chunk for usage."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.mlc.debug import engine_metrics
from ekiden_frontend.generation.job import Job
from ekiden_frontend.generation.options import StreamOptions
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.request import Order
from ekiden_frontend.http.replies import DATA_EVENTS, EventStream, Json, JsonResponse


class ChoicesFormat(ABC):
    framing = DATA_EVENTS
    reply_object: str
    chunk_object: str

    def __init__(self, order: Order) -> None:
        self.order = order
        # Without one, logprobs name a token by its id.
        self.tokenizer = None if order.body.return_tokens_as_token_ids else order.service.tokenizer

    @abstractmethod
    def reply_fields(self, outputs: list[Output]) -> Json:
        """`choices`, and any other field of the route's own."""

    @abstractmethod
    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        """The same for each chunk that a piece becomes. `is_first` is per choice."""

    def envelope(self, is_chunk: bool) -> Json:
        return {
            "id": self.order.reply_id,
            "object": self.chunk_object if is_chunk else self.reply_object,
            "created": int(self.order.arrived_s),
            "model": self.order.service.model_name,
        }

    async def respond(self, request: Request) -> Response:
        if self.order.body.debug.special_request:
            return await self._report_engine_metrics()
        return await Job.start(self.order).respond(request, self, self.order.body.stream)

    def whole(self, job: Job, outputs: list[Output]) -> Json:
        return self.envelope(is_chunk=False) | self.reply_fields(outputs) | {"usage": _usage(job)}

    async def chunks(self, job: Job) -> AsyncIterator[Json]:
        envelope, options = self.envelope(is_chunk=True), self.order.body.stream_options or StreamOptions()
        async for output, is_first in job.outputs():
            if options.include_usage:
                envelope["usage"] = _usage(job) if options.continuous_usage_stats else None
            for fields in self.chunk_fields(output, is_first):
                yield envelope | fields
        if options.include_usage:
            yield envelope | {"choices": [], "usage": _usage(job)}

    async def _report_engine_metrics(self) -> Response:
        """MLC's `query_engine_metrics`, which generates nothing."""
        counts = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        usage = counts | {"extra": await engine_metrics(self.order.service)}
        reply = self.envelope(self.order.body.stream) | {"choices": [], "usage": usage}

        async def only_chunk() -> AsyncIterator[Json]:
            yield reply

        return (
            EventStream(only_chunk(), DATA_EVENTS, {}, lambda: None) if self.order.body.stream else JsonResponse(reply)
        )


def _usage(job: Job) -> Json:
    usage = {
        "prompt_tokens": job.num_prompt_tokens,
        "completion_tokens": job.num_tokens,
        "total_tokens": job.num_prompt_tokens + job.num_tokens,
        "prompt_tokens_details": {"cached_tokens": job.num_cached_tokens},
    }
    return usage | {"extra": job.timings()} if job.order.service.is_debugging else usage
