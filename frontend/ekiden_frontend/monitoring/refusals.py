"""What the HTTP server turns away, and how near it is to its bounds: in Prometheus series and in the log."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

logger = logging.getLogger(__name__)

DropReason = Literal["displaced", "not_reading", "still_sending"]

NO_ROUTE = "none"
_LOG_WINDOW_S = 10
_LINES_PER_WINDOW = 20


class Refusals:
    """Counts refused requests and dropped connections, and logs them at a rate that clients cannot raise."""

    def __init__(self, model_name: str) -> None:
        self.count_held_bytes: Callable[[], int] = lambda: 0
        self.count_connections: Callable[[], int] = lambda: 0
        self._model_name = model_name
        self._requests = Counter({(NO_ROUTE, 404): 0})  # So that the series exists before the first refusal.
        self._connections: Counter[str] = Counter(dict.fromkeys(get_args(DropReason), 0))
        self._lines: Counter[str] = Counter()  # By topic, in its current window.

    def count_request(self, route: str, status: int) -> None:
        """`route` is a route's template or `NO_ROUTE`. A client's own path would make series without bound."""
        self._requests[route, status] += 1

    def log_request(self, path: str | None, status: int, message: str) -> None:
        # Both texts may be a client's. Quoted, they cannot start a line of their own.
        target = "" if path is None else f" to {path[:100]!r}"
        self.log(f"status {status}", logging.INFO, f"Request{target} refused with {status}: {message[:200]!r}")

    def count_connection(self, reason: DropReason, why: str) -> None:
        self._connections[reason] += 1
        self.log(f"connections closed as {reason}", logging.WARNING, f"Closed a connection: {why}")

    def log(self, topic: str, level: int, line: str) -> None:
        """Log a line unless its topic has had too many lately. A flood of one topic hides no other."""
        self._lines[topic] += 1
        if self._lines[topic] == 1:
            asyncio.get_running_loop().call_later(_LOG_WINDOW_S, self._end_window, topic, level)
        if self._lines[topic] <= _LINES_PER_WINDOW:
            logger.log(level, "%s", line)

    def _end_window(self, topic: str, level: int) -> None:
        num_left_out = self._lines.pop(topic) - _LINES_PER_WINDOW
        if num_left_out > 0:
            logger.log(level, "Left out %d more lines about %s in the last %g s", num_left_out, topic, _LOG_WINDOW_S)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "ekiden:http_refusals", "Requests answered with an error status.", labels=("model_name", "route", "status")
        )
        for (route, status), count in self._requests.items():
            requests.add_metric((self._model_name, route, str(status)), count)
        yield requests
        dropped = CounterMetricFamily(
            "ekiden:http_connections_dropped", "Connections closed to keep a bound.", labels=("model_name", "reason")
        )
        for reason, count in self._connections.items():
            dropped.add_metric((self._model_name, reason), count)
        yield dropped
        yield self._gauge("ekiden:http_connections", "Open connections.", self.count_connections())
        yield self._gauge("ekiden:http_held_bytes", "Memory charged to requests in progress.", self.count_held_bytes())

    def _gauge(self, name: str, description: str, value: int) -> Metric:
        gauge = GaugeMetricFamily(name, description, labels=("model_name",))
        gauge.add_metric((self._model_name,), value)
        return gauge
