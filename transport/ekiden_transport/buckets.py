"""The upper bounds of histograms, which engines and the frontend must agree on."""

_SECONDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.3, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560, 7680),
)
_COUNTS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


def bounds_of(series: str) -> tuple[float, ...]:
    return _SECONDS if series.endswith("seconds") else _COUNTS
