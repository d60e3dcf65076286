"""Counts one request as it runs: into its usage, the server's metrics, and at its end one line of the log."""

import logging
import time
from typing import Protocol

from ekiden_frontend.fleet.routed_stream import RoutedStream
from ekiden_frontend.monitoring.monitor import Monitor
from ekiden_frontend.monitoring.usage import ChoiceUsage, Usage
from ekiden_transport.protocol.messages import FinishReason

logger = logging.getLogger(__name__)


class Piece(Protocol):
    """What is counted of an output, whether it has text or only tokens."""

    @property
    def token_ids(self) -> list[int]: ...

    @property
    def num_cached_tokens(self) -> int: ...

    @property
    def finish_reason(self) -> FinishReason | None: ...


class RequestMeter:
    """The counts of one request, which has a stream for each prompt. They go to the engine that the stream is on."""

    def __init__(self, monitor: Monitor, request_id: str, arrived_s: float, streams: list[RoutedStream]) -> None:
        self._n = streams[0].request.sampling.n
        num_prompt_tokens = sum(len(stream.request.prompt_token_ids) for stream in streams)
        self.usage = Usage(arrived_s, num_prompt_tokens, unfinished=set(range(len(streams) * self._n)))
        self.has_failed = False
        self._monitor = monitor
        self._request_id = request_id
        self._streams = streams
        self._counted_prompts: set[int] = set()
        monitor.num_open_requests += 1

    def count(self, index: int, piece: Piece) -> None:
        """Count a piece of the choice with this index among all of the request's."""
        usage, now_s = self.usage, time.time()
        prompt = index // self._n
        series = self._monitor.metrics.of(self._streams[prompt].member)
        if prompt not in self._counted_prompts:
            self._counted_prompts.add(prompt)
            usage.num_cached_tokens += piece.num_cached_tokens
            series.count_prompt(self._streams[prompt].request)

        is_first = index not in usage.choices
        if is_first:
            usage.choices[index] = ChoiceUsage(first_s=now_s, last_s=usage.arrived_s)
        choice, num_tokens = usage.choices[index], len(piece.token_ids)
        series.count_output(num_tokens, now_s - choice.last_s, is_first)
        choice.last_s = now_s
        choice.num_tokens += num_tokens
        usage.num_output_tokens += num_tokens

        if piece.finish_reason is not None:
            self.finish(index, piece.finish_reason)

    def finish(self, index: int, reason: FinishReason) -> None:
        """Count the end of a choice that has had a piece."""
        usage, choice = self.usage, self.usage.choices[index]
        prompt = index // self._n
        series = self._monitor.metrics.of(self._streams[prompt].member)
        usage.unfinished.remove(index)
        series.count_finish(reason, choice.num_tokens, choice.last_s - usage.arrived_s, choice.last_s - choice.first_s)
        siblings = range(prompt * self._n, (prompt + 1) * self._n)
        if usage.unfinished.isdisjoint(siblings):
            series.count_longest_choice(max(usage.choices[each].num_tokens for each in siblings))

    def close(self) -> None:
        """Count the request's end, and that of any choice that had not finished."""
        usage, monitor = self.usage, self._monitor
        monitor.num_open_requests -= 1
        for index in usage.unfinished:
            monitor.metrics.of(self._streams[index // self._n].member).count_unfinished(self.has_failed)
        if monitor.is_debugging and not usage.unfinished:
            monitor.last_finished = usage
        ending = "abandoned" if usage.unfinished else "finished"
        logger.info(
            "Request %s %s: %d prompt tokens, %d generated, %.2f s",
            self._request_id,
            "failed" if self.has_failed else ending,
            usage.num_prompt_tokens,
            usage.num_output_tokens,
            time.time() - usage.arrived_s,
        )
