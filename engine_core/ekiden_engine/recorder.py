"""Times an engine's steps and requests, for its metrics and, in debug mode, for a trace."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ekiden_engine.scheduling.plan import StepPlan
from ekiden_transport.protocol.histograms import Histograms
from ekiden_transport.protocol.messages import Span

_TRACE_SPANS = 100_000


@dataclass(slots=True)
class _Timeline:
    arrived_s: float
    scheduled_s: float | None = None
    first_token_s: float | None = None


class Recorder:
    def __init__(self, traces: bool) -> None:
        self.spans: deque[Span] = deque(maxlen=_TRACE_SPANS if traces else 0)
        self._timelines: dict[str, _Timeline] = {}
        self._last_end_s = 0.0
        self.reset()

    def reset(self) -> None:
        self.spans.clear()
        self._histograms = Histograms()
        self._prefill_s = 0.0
        self._decode_tokens = 0
        self._decode_steps: dict[int, tuple[int, float]] = {}

    def metrics(self) -> dict[str, Any]:
        return {
            "histograms": self._histograms.read(),
            "prefill_seconds": self._prefill_s,
            "decode_tokens": self._decode_tokens,
            "decode_steps": self._decode_steps.copy(),
        }

    def trace(self, request_id: str, name: str, duration_s: float) -> None:
        """Record something that has just ended."""
        self.spans.append(Span(request_id, name, (now_s := time.time()) - duration_s, now_s))

    def request_arrived(self, request_id: str) -> None:
        self._timelines[request_id] = _Timeline(time.time())

    def request_ended(self, request_id: str) -> None:
        timeline, now_s = self._timelines.pop(request_id), time.time()
        if timeline.scheduled_s is not None and timeline.first_token_s is not None:
            self._histograms.observe("request_queue_time_seconds", timeline.scheduled_s - timeline.arrived_s)
            self._histograms.observe("request_prefill_time_seconds", timeline.first_token_s - timeline.scheduled_s)
            self._histograms.observe("request_decode_time_seconds", now_s - timeline.first_token_s)
            self._histograms.observe("request_inference_time_seconds", now_s - timeline.scheduled_s)

    def step_ended(self, plan: StepPlan, start_s: float, sampling_s: float) -> float:
        """Return how long it took. Call it before the step is committed, which may end its requests."""
        now_s, start_s = time.time(), max(start_s, self._last_end_s)  # On a GPU, a step waits for the one before.
        self._last_end_s = now_s
        prefills = [row for row in plan.rows if not row.is_decode]
        num_decodes = len(plan.rows) - len(prefills)
        self._decode_tokens += num_decodes
        self._histograms.observe("iteration_tokens_total", num_decodes + sum(row.end - row.start for row in prefills))
        if prefills:
            self._prefill_s += now_s - start_s
        else:
            count, total_s = self._decode_steps.get(num_decodes, (0, 0.0))
            self._decode_steps[num_decodes] = count + 1, total_s + now_s - start_s
        for row in prefills:
            request_id = row.sequence.request.request_id
            if timeline := self._timelines.get(request_id):
                if timeline.scheduled_s is None:
                    timeline.scheduled_s = max(start_s, timeline.arrived_s)
                    self.spans.append(Span(request_id, "queue", timeline.arrived_s, timeline.scheduled_s))
                if row.end == len(row.sequence.token_ids):
                    timeline.first_token_s = timeline.first_token_s or now_s
        if self.spans.maxlen:
            self._trace_step(plan, start_s, max(start_s, sampling_s), now_s)
        return now_s - start_s

    def _trace_step(self, plan: StepPlan, start_s: float, sampling_s: float, end_s: float) -> None:
        for request_id, row in {row.sequence.request.request_id: row for row in plan.rows}.items():
            self.spans.append(Span(request_id, "decode" if row.is_decode else "prefill", start_s, sampling_s))
            if row.choices:
                self.spans.append(Span(request_id, "sampling", sampling_s, end_s))
