"""The engine requests behind one HTTP request: their merged outputs, their usage, and the reply that carries them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.kv_transfer import describe_exports
from ekiden_frontend.api.options import StreamOptions
from ekiden_frontend.generation import Output, TextOptions, TextStream, join_outputs
from ekiden_frontend.responses import EventStream, JsonResponse, unless_disconnected
from ekiden_frontend.router.stream import RoutedStream
from ekiden_frontend.service import Service
from ekiden_transport.messages import Submit

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_INLINE_LOGPROBS = 256  # A reply with more is written in a thread, so that streams keep flowing.


class ReplyFormat(Protocol):
    """How one route writes its choices."""

    reply_object: str
    chunk_object: str

    def reply_fields(self, outputs: list[Output]) -> Json:
        """`choices`, and any other field of the route's own."""

    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        """The same for each chunk that a piece becomes. `is_first` is per choice."""


@dataclass
class _Progress:
    first_s: float
    last_s: float
    num_tokens: int = 0


class Job:
    """A choice's index is `prompt index * n + its index within the prompt`."""

    def __init__(
        self, service: Service, base_id: str, reply_id: str, streams: list[RoutedStream], options: TextOptions
    ) -> None:
        self._service = service
        self._base_id = base_id
        self._reply_id = reply_id
        self._routed = streams
        self._streams = [TextStream(stream, service.tokenizer, options) for stream in streams]
        self._n = streams[0].request.sampling.n
        self._start_s = time.monotonic()
        self._progress: dict[int, _Progress] = {}
        self._cached_tokens: dict[int, int] = {}  # By prompt, from its first output on.
        self._num_prompt_tokens = sum(len(stream.request.prompt_token_ids) for stream in streams)
        self._num_tokens = 0
        self._unfinished = set(range(len(streams) * self._n))
        self._failed = False
        self._pumps: list[asyncio.Task[None]] = []

    @classmethod
    def start(cls, service: Service, base_id: str, reply_id: str, requests: list[Submit], options: TextOptions) -> Self:
        """Route all of the requests or none."""
        service.fleet.check_available(len(requests))
        streams = [service.fleet.start(request, (base_id, reply_id)) for request in requests]
        return cls(service, base_id, reply_id, streams, options)

    async def respond(self, request: Request, format: ReplyFormat, stream: StreamOptions | None) -> Response:
        """Answer with events if `stream` is given, else with one object."""
        headers = {"x-request-id": self._base_id}
        envelope = {
            "id": self._reply_id,
            "object": format.chunk_object if stream else format.reply_object,
            "created": int(time.time()),
            "model": self._service.model_name,
        }
        if stream:
            return EventStream(self._chunks(envelope, format, stream), headers, self._close)
        try:
            outputs = await unless_disconnected(request, self._collect())
        finally:
            self._close()
        exports = describe_exports(self._routed, request, self._reply_id)
        is_large = (
            sum(len(each.logprobs or ()) + len(each.prompt_logprobs or ()) for each in outputs) > _INLINE_LOGPROBS
        )
        fields = await asyncio.to_thread(format.reply_fields, outputs) if is_large else format.reply_fields(outputs)
        return JsonResponse(envelope | fields | {"usage": self._usage()} | exports, headers=headers)

    async def _collect(self) -> list[Output]:
        return join_outputs([output async for output, _ in self._outputs()])

    async def _chunks(self, envelope: Json, format: ReplyFormat, options: StreamOptions) -> AsyncIterator[Json]:
        async for output, is_first in self._outputs():
            if options.include_usage:
                envelope["usage"] = self._usage() if options.continuous_usage_stats else None
            for fields in format.chunk_fields(output, is_first):
                yield envelope | fields
        if options.include_usage:
            yield envelope | {"choices": [], "usage": self._usage()}

    async def _outputs(self) -> AsyncIterator[tuple[Output, bool]]:
        """Each piece, with whether it is the first of its choice."""
        try:
            async for output in self._streams[0] if len(self._streams) == 1 else self._merged():
                is_first = output.index not in self._progress
                self._account(output)
                yield output, is_first
        except Exception:
            self._failed = True
            raise

    async def _merged(self) -> AsyncIterator[Output]:
        merged: asyncio.Queue[Output | Exception] = asyncio.Queue()

        async def pump(stream: TextStream, first_index: int) -> None:
            try:
                async for output in stream:
                    merged.put_nowait(replace(output, index=first_index + output.index))
            except Exception as error:
                merged.put_nowait(error)

        self._pumps = [asyncio.create_task(pump(each, index * self._n)) for index, each in enumerate(self._streams)]
        while self._unfinished:
            if isinstance(item := await merged.get(), Exception):
                raise item
            yield item

    def _account(self, output: Output) -> None:
        now_s, prompt = time.monotonic(), output.index // self._n
        series = self._service.metrics.of(self._routed[prompt].member)
        if prompt not in self._cached_tokens:
            self._cached_tokens[prompt] = output.num_cached_tokens
            series.count_prompt(self._routed[prompt].request)
        if is_first := output.index not in self._progress:
            self._progress[output.index] = _Progress(now_s, self._start_s)
        progress = self._progress[output.index]
        series.count_output(len(output.token_ids), now_s - progress.last_s, is_first)
        progress.last_s = now_s
        progress.num_tokens += len(output.token_ids)
        self._num_tokens += len(output.token_ids)
        if output.finish_reason is not None:
            self._unfinished.remove(output.index)
            total_s, decode_s = now_s - self._start_s, now_s - progress.first_s
            series.count_finish(output.finish_reason, progress.num_tokens, total_s, decode_s)

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }

    def _close(self) -> None:
        for stream in self._routed:
            if self._unfinished:
                stream.abort()  # No client will learn of any KV that it exported.
            stream.close()
        for pump in self._pumps:
            pump.cancel()
        for index in self._unfinished:
            self._service.metrics.of(self._routed[index // self._n].member).count_unfinished(self._failed)
        ending = "failed" if self._failed else "abandoned" if self._unfinished else "finished"
        logger.info(
            "Request %s %s: %d prompt tokens, %d generated, %.2f s",
            *(self._base_id, ending, self._num_prompt_tokens, self._num_tokens, time.monotonic() - self._start_s),
        )
