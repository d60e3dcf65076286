"""The engine requests behind one HTTP request: their merged outputs, their usage, and the reply that carries them."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol, Self

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.vllm.kv_transfer import describe_exports, with_kv_transfer
from ekiden_frontend.fleet.failover import RoutedStream
from ekiden_frontend.generation.outputs import Output, TextStream, join_outputs
from ekiden_frontend.generation.request import Order
from ekiden_frontend.http.replies import EventStream, Framing, Json, JsonResponse, unless_disconnected
from ekiden_transport.errors import InvalidRequestError, with_field_renamed

logger = logging.getLogger(__name__)

_INLINE_LOGPROBS = 256  # A reply with more is written in a thread, so that streams keep flowing.


class ReplyFormat(Protocol):
    """How one route writes its replies."""

    framing: Framing

    def whole(self, job: "Job", outputs: list[Output]) -> Json: ...

    def chunks(self, job: "Job") -> AsyncIterator[Json]: ...


@dataclass(slots=True)
class _Progress:
    first_s: float
    last_s: float
    num_tokens: int = 0


class Job:
    """A choice's index is `prompt index * n + its index within the prompt`."""

    def __init__(self, order: Order, streams: list[RoutedStream]) -> None:
        self.order = order
        self.num_prompt_tokens = sum(len(stream.request.prompt_token_ids) for stream in streams)
        self.num_tokens = 0
        service = self._service = order.service
        self._routed = streams
        on_decoded = (
            (lambda at_s: service.trace(order.reply_id, "detokenization", at_s)) if service.is_debugging else None
        )
        self._streams = [TextStream(stream, service.tokenizer, order.text, on_decoded) for stream in streams]
        self._n = order.sampling.n
        self._progress: dict[int, _Progress] = {}
        self._cached_tokens: dict[int, int] = {}  # By prompt, from its first output on.
        self._unfinished = set(range(len(streams) * self._n))
        self._failed = False
        self._pumps: list[asyncio.Task[None]] = []
        service.num_open_jobs += 1

    @classmethod
    def start(cls, order: Order) -> Self:
        """Route all of the requests or none."""
        fleet, body = order.service.fleet, order.body
        requests = with_kv_transfer(order.service, body.kv_transfer_params, order.requests, body.stream)
        fleet.check_available(len(requests))
        route = None if order.engine_id is None else functools.partial(fleet.route_to, order.engine_id)
        names = order.base_id, order.reply_id
        streams = [fleet.start(each, (*names, f"{order.reply_id}-{at}"), route) for at, each in enumerate(requests)]
        for stream in streams if order.is_aborted else ():
            stream.abort()
        return cls(order, streams)

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._cached_tokens.values())

    async def respond(self, request: Request, format: ReplyFormat, is_streamed: bool) -> Response:
        request.state.job_id = self.order.base_id
        headers = {"x-request-id": self.order.base_id}
        if is_streamed:
            return EventStream(format.chunks(self), format.framing, headers, self._close)
        try:
            outputs = await unless_disconnected(request, self._collect())
        finally:
            self._close()
        exports = describe_exports(self._routed, request, self.order.reply_id)
        is_large = (
            sum(len(each.logprobs or ()) + len(each.prompt_logprobs or ()) for each in outputs) > _INLINE_LOGPROBS
        )
        reply = await asyncio.to_thread(format.whole, self, outputs) if is_large else format.whole(self, outputs)
        return JsonResponse(reply | exports, headers=headers)

    async def outputs(self) -> AsyncIterator[tuple[Output, bool]]:
        """Each piece, with whether it is the first of its choice."""
        try:
            async for output in self._streams[0] if len(self._streams) == 1 else self._merged():
                is_first = output.index not in self._progress
                self._account(output)
                yield output, is_first
        except Exception as error:
            self._failed = True
            if isinstance(error, InvalidRequestError):
                raise with_field_renamed(error, {"grammar": self.order.constraint_field}) from None
            raise

    def timings(self) -> dict[str, float]:
        """Under MLC's names."""
        start_s = self.order.arrived_s
        first_s = min((each.first_s for each in self._progress.values()), default=start_s)
        last_s = max((each.last_s for each in self._progress.values()), default=start_s)
        num_prefilled = self.num_prompt_tokens - self.num_cached_tokens
        num_decoded = max(0, self.num_tokens - len(self._progress))
        return {
            "prompt_tokens": self.num_prompt_tokens,
            "completion_tokens": self.num_tokens,
            "prefill_tokens": num_prefilled,
            "decode_tokens": num_decoded,
            "jump_forward_tokens": 0,
            "prefill_tokens_per_s": num_prefilled / max(first_s - start_s, 1e-6),
            "decode_tokens_per_s": num_decoded / max(last_s - first_s, 1e-6),
            "end_to_end_latency_s": last_s - start_s,
            "ttft_s": first_s - start_s,
            "inter_token_latency_s": (last_s - first_s) * len(self._progress) / max(1, num_decoded),
        }

    async def _collect(self) -> list[Output]:
        return join_outputs([output async for output, _ in self.outputs()])

    async def _merged(self) -> AsyncIterator[Output]:
        merged: asyncio.Queue[Output | Exception] = asyncio.Queue(1)

        async def pump(stream: TextStream, first_index: int) -> None:
            try:
                async for output in stream:
                    await merged.put(replace(output, index=first_index + output.index))
            except Exception as error:
                await merged.put(error)

        self._pumps = [asyncio.create_task(pump(each, index * self._n)) for index, each in enumerate(self._streams)]
        while self._unfinished:
            if isinstance(item := await merged.get(), Exception):
                raise item
            yield item

    def _account(self, output: Output) -> None:
        now_s, start_s, prompt = time.time(), self.order.arrived_s, output.index // self._n
        series = self._service.metrics.of(self._routed[prompt].member)
        if prompt not in self._cached_tokens:
            self._cached_tokens[prompt] = output.num_cached_tokens
            series.count_prompt(self._routed[prompt].request)
        if is_first := output.index not in self._progress:
            self._progress[output.index] = _Progress(now_s, start_s)
        progress = self._progress[output.index]
        series.count_output(len(output.token_ids), now_s - progress.last_s, is_first)
        progress.last_s = now_s
        progress.num_tokens += len(output.token_ids)
        self.num_tokens += len(output.token_ids)
        if output.finish_reason is not None:
            self._unfinished.remove(output.index)
            series.count_finish(output.finish_reason, progress.num_tokens, now_s - start_s, now_s - progress.first_s)
            if self._unfinished.isdisjoint(choices := range(prompt * self._n, (prompt + 1) * self._n)):
                series.count_longest_choice(max(self._progress[index].num_tokens for index in choices))

    def _close(self) -> None:
        self._service.num_open_jobs -= 1
        for stream in self._routed:
            if self._unfinished:
                stream.abort()  # No client will learn of any KV that it exported.
            stream.close()
        for pump in self._pumps:
            pump.cancel()
        for index in self._unfinished:
            self._service.metrics.of(self._routed[index // self._n].member).count_unfinished(self._failed)
        if self._service.is_debugging and not self._unfinished:
            self._service.last_finished_request = self.timings()
        ending = "failed" if self._failed else "abandoned" if self._unfinished else "finished"
        logger.info(
            "Request %s %s: %d prompt tokens, %d generated, %.2f s",
            *(self.order.base_id, ending, self.num_prompt_tokens, self.num_tokens, time.time() - self.order.arrived_s),
        )
