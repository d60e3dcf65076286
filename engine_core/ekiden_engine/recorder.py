"""Times an engine's steps and requests, for its metrics and, in debug mode, for a trace.

Every time here is `time.monotonic()`, so that no duration can be negative. Only `read_trace` knows the date.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ekiden_engine.scheduling.plan import Row, StepPlan
from ekiden_transport.protocol.histograms import Histograms
from ekiden_transport.protocol.messages import Span

_TRACE_SPANS = 100_000
_FADE = 0.9
_GUESS_S = 0.01


@dataclass(slots=True)
class _Timeline:
    """When one request reached each stage."""

    queued_s: float
    scheduled_s: float | None = None
    first_token_s: float | None = None


class Recorder:
    """Is told when requests and steps begin and end, and keeps histograms, totals and the latest spans."""

    def __init__(self, traces: bool) -> None:
        self._spans: deque[Span] = deque(maxlen=_TRACE_SPANS if traces else 0)
        self._timelines: dict[str, _Timeline] = {}
        self._last_end_s = 0.0
        self._recent_prefill_s = self._recent_prefill_tokens = 0.0  # Sums in which each step fades.
        self.reset()

    def reset(self) -> None:
        self._spans.clear()
        self._epoch_offset_s = time.time() - time.monotonic()  # Taken once, so that every reading of a span agrees.
        self._histograms = Histograms()
        self._prefill_s = 0.0
        self._decode_tokens = 0
        self._decode_steps: dict[int, tuple[int, float]] = {}

    def metrics(self) -> dict[str, Any]:
        """Its fields of `EngineMetrics`."""
        return {
            "histograms": self._histograms.read(),
            "prefill_seconds": self._prefill_s,
            "decode_tokens": self._decode_tokens,
            "decode_steps": self._decode_steps.copy(),
        }

    def seconds_per_token(self) -> float:
        """How long a prompt's token has taken of late. Until one has been computed, it is a slow guess."""
        return self._recent_prefill_s / self._recent_prefill_tokens if self._recent_prefill_tokens else _GUESS_S

    def read_trace(self) -> list[Span]:
        """The latest spans, in seconds since the epoch."""
        offset_s = self._epoch_offset_s
        return [
            Span(each.request_id, each.name, each.start_s + offset_s, each.end_s + offset_s) for each in self._spans
        ]

    def trace(self, request_id: str, name: str, duration_s: float) -> None:
        """Record something that has just ended."""
        now_s = time.monotonic()
        self._spans.append(Span(request_id, name, now_s - duration_s, now_s))

    def request_queued(self, request_id: str) -> None:
        """Start timing a request that the scheduler has just been given."""
        self._timelines[request_id] = _Timeline(time.monotonic())

    def request_ended(self, request_id: str) -> None:
        """Add the request's stages to the histograms, if it got as far as a token."""
        timeline = self._timelines.pop(request_id)
        now_s = time.monotonic()
        if timeline.scheduled_s is not None and timeline.first_token_s is not None:
            self._histograms.observe("request_queue_time_seconds", timeline.scheduled_s - timeline.queued_s)
            self._histograms.observe("request_prefill_time_seconds", timeline.first_token_s - timeline.scheduled_s)
            self._histograms.observe("request_decode_time_seconds", now_s - timeline.first_token_s)
            self._histograms.observe("request_inference_time_seconds", now_s - timeline.scheduled_s)

    def step_ended(self, plan: StepPlan, start_s: float, sampling_s: float) -> float:
        """Record a step, and return how long it took. Call it before the commit, which may end the step's requests."""
        start_s = max(start_s, self._last_end_s)  # On a GPU, a step waits for the one before.
        self._last_end_s = end_s = time.monotonic()
        seconds = end_s - start_s

        prefills = [row for row in plan.rows if not row.is_decode]
        num_prefilled = sum(row.end - row.start for row in prefills)
        num_decoded = len(plan.rows) - len(prefills) + plan.num_draft_tokens
        self._decode_tokens += num_decoded
        self._histograms.observe("iteration_tokens_total", num_decoded + num_prefilled)
        if prefills:
            self._prefill_s += seconds
            self._recent_prefill_s = _FADE * self._recent_prefill_s + seconds
            self._recent_prefill_tokens = _FADE * self._recent_prefill_tokens + num_decoded + num_prefilled
        else:
            count, total_s = self._decode_steps.get(num_decoded, (0, 0.0))
            self._decode_steps[num_decoded] = count + 1, total_s + seconds

        for row in prefills:
            self._time_chunk(row, start_s, end_s)
        if self._spans.maxlen:
            self._trace_step(plan, start_s, max(start_s, sampling_s), end_s)
        return seconds

    def _time_chunk(self, row: Row, start_s: float, end_s: float) -> None:
        request_id = row.sequence.request.request_id
        timeline = self._timelines.get(request_id)
        if timeline is None:  # It was aborted during the step.
            return
        if timeline.scheduled_s is None:
            timeline.scheduled_s = max(start_s, timeline.queued_s)
            self._spans.append(Span(request_id, "queue", timeline.queued_s, timeline.scheduled_s))
        if timeline.first_token_s is None and row.end == row.sequence.num_tokens:
            timeline.first_token_s = end_s

    def _trace_step(self, plan: StepPlan, start_s: float, sampling_s: float, end_s: float) -> None:
        one_row_each = {row.sequence.request.request_id: row for row in plan.rows}
        for request_id, row in one_row_each.items():
            self._spans.append(Span(request_id, "decode" if row.is_decode else "prefill", start_s, sampling_s))
            if row.choices:
                self._spans.append(Span(request_id, "sampling", sampling_s, end_s))
