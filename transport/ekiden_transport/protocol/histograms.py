"""Histograms, whose bounds engines and the frontend must agree on."""

import bisect

from ekiden_transport.protocol.messages import Histogram

_SECONDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.3, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560, 7680),
)
_COUNTS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


def bounds_of(series: str) -> tuple[float, ...]:
    """The upper bounds of a series' buckets. Its name says whether it holds seconds or counts."""
    return _SECONDS if series.endswith("seconds") else _COUNTS


class Histograms:
    """Accumulates a histogram for each named series.

    It is called for every token, so it has no locks, and only one thread may use it.
    """

    def __init__(self) -> None:
        self._series: dict[str, tuple[tuple[float, ...], list[int]]] = {}
        self._totals: dict[str, float] = {}

    def observe(self, series: str, value: float) -> None:
        if series not in self._series:
            bounds = bounds_of(series)
            self._series[series] = bounds, [0] * (len(bounds) + 1)
            self._totals[series] = 0.0
        bounds, counts = self._series[series]
        counts[bisect.bisect_left(bounds, value)] += 1
        if value > 0:  # A clock can be set back.
            self._totals[series] += value

    def read(self) -> dict[str, Histogram]:
        return {name: Histogram(counts.copy(), self._totals[name]) for name, (_, counts) in self._series.items()}
