"""The records that one server keeps about its requests."""

import time
from collections import deque

from ekiden_frontend.monitoring.metrics import Metrics
from ekiden_frontend.monitoring.usage import Usage
from ekiden_transport.protocol.messages import Span

_TRACE_SPANS = 100_000


class Monitor:
    """Holds the Prometheus series and the load. With `--enable-debug`, also a trace and the last request's usage."""

    def __init__(self, metrics: Metrics, is_debugging: bool) -> None:
        self.metrics = metrics
        self.is_debugging = is_debugging
        self.num_open_requests = 0  # Of those that generate.
        self.spans: deque[Span] = deque(maxlen=_TRACE_SPANS)
        self.last_finished: Usage | None = None

    def record_span(self, reply_id: str, name: str, start_s: float) -> None:
        """Add something that has just ended to the trace."""
        if self.is_debugging:
            self.spans.append(Span(reply_id, name, start_s, time.time()))

    def reset(self) -> None:
        self.metrics.reset()
        self.spans.clear()
        self.last_finished = None
