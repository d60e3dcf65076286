"""Draws latency against throughput as a self-contained SVG: a row for each workload, a colour for each server."""

import itertools
import math
from collections.abc import Iterator
from html import escape

from ekiden._bench.figures import Figures, Spread

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's.
_PANELS = {"first_token_ms": "first token, ms", "per_token_ms": "per token, ms"}
_DASHES = {"p50": "none", "p99": "5 4"}
_PANEL_WIDTH, _PANEL_HEIGHT = 460, 310
_LEFT, _TOP, _WIDTH, _HEIGHT = 70, 40, 360, 220  # The axes within a panel.
_LEGEND_LINE = 20


def as_svg(figures: list[Figures]) -> str:
    colours = dict(zip(dict.fromkeys(each.server for each in figures), itertools.cycle(_COLOURS)))
    names = list(dict.fromkeys(each.case.name for each in figures))
    top = _LEGEND_LINE * (len(colours) + 2)
    width, height = _PANEL_WIDTH * len(_PANELS), top + _PANEL_HEIGHT * len(names)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12">',
        "<title>Latency against throughput</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_LEFT, _LEGEND_LINE, "Solid: p50. Dashed: p99. Lower and further right is better.", "start"),
    ]
    for line, (server, colour) in enumerate(colours.items(), 2):
        parts.append(f'<circle cx="{_LEFT + 5}" cy="{line * _LEGEND_LINE - 4}" r="5" fill="{colour}"/>')
        parts.append(_text(_LEFT + 16, line * _LEGEND_LINE, server, "start"))
    for (row, name), (column, metric) in itertools.product(enumerate(names), enumerate(_PANELS)):
        in_row = [each for each in figures if each.case.name == name]
        points = [(each, getattr(each, metric)) for each in in_row if getattr(each, metric)]
        parts.append(f'<g transform="translate({column * _PANEL_WIDTH + _LEFT} {top + row * _PANEL_HEIGHT + _TOP})">')
        parts += [*_panel(f"{name}: {_PANELS[metric]}", points, colours), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(title: str, points: list[tuple[Figures, Spread]], colours: dict[str, str]) -> Iterator[str]:
    """The SVG elements of one chart: its title, its grid, and a curve for each server and percentile."""
    x_ticks = _ticks(max((each.tokens_per_s for each, _ in points), default=0))
    y_ticks = _ticks(max((spread.p99 for _, spread in points), default=0))

    def place(rate: float, latency_ms: float) -> tuple[float, float]:
        return round(_WIDTH * rate / x_ticks[-1], 1), round(_HEIGHT * (1 - latency_ms / y_ticks[-1]), 1)

    yield _text(_WIDTH / 2, -16, title)
    yield _text(_WIDTH / 2, _HEIGHT + 36, "output tokens/s")
    for tick in x_ticks:
        x, _ = place(tick, 0)
        yield f'<path d="M{x} 0V{_HEIGHT}" stroke="#ddd"/>' + _text(x, _HEIGHT + 17, f"{tick:,.8g}")
    for tick in y_ticks:
        _, y = place(0, tick)
        yield f'<path d="M0 {y}H{_WIDTH}" stroke="#ddd"/>' + _text(-8, y + 4, f"{tick:,.8g}", "end")
    for (server, colour), (percentile, dashes) in itertools.product(colours.items(), _DASHES.items()):
        curve = [(each, getattr(spread, percentile)) for each, spread in points if each.server == server]
        places = [place(each.tokens_per_s, latency_ms) for each, latency_ms in curve]
        path = " ".join(f"{x},{y}" for x, y in places)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>'
        for (each, latency_ms), (x, y) in zip(curve, places, strict=True):
            fill = colour if dashes == "none" else "white"
            tip = escape(f"{server}, {each.case.load}: {each.tokens_per_s:.1f} tokens/s, {latency_ms:.1f} ms")
            yield f'<circle cx="{x}" cy="{y}" r="3.5" fill="{fill}" stroke="{colour}"><title>{tip}</title></circle>'
            if each.failed and dashes == "none":  # The latency of the survivors alone would flatter a server.
                yield _text(x, y - 8, f"{each.failed} failed")


def _ticks(highest: float) -> list[float]:
    """Round numbers, from 0 to `highest` or just beyond."""
    highest = highest or 1
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * each for each in (1, 2, 5, 10, 20) if 5 * unit * each >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'
