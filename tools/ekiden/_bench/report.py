"""Figures as tables for a terminal, and as JSON."""

import itertools
from typing import Any

import msgspec

from ekiden._bench.figures import Figures, Spread
from ekiden._bench.load import Round
from ekiden._bench.plan import Plan

_NOTABLE_LAG_MS = 50
_MAX_ERRORS_SHOWN = 3


def as_tables(plan: Plan, figures: list[Figures]) -> str:
    """A table for each case, with the servers side by side."""
    lines: list[str] = []
    for case, group in itertools.groupby(figures, lambda each: each.case):
        results = list(group)
        columns = [_column(each, results[0] if len(results) > 1 else None) for each in results]
        rows = [[f"{case.name}, {case.load}", *(each.server for each in results)]]
        rows += ([f"  {label}", *(column[label] for column in columns)] for label in columns[0])
        first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
        lines += ("   ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows)
        lines += (f"  ! {each.server}: {note}" for each in results for note in _notes(each))
        lines.append("")
    targets = plan.targets
    total = f", {targets.total_ms:g} ms in total" if targets.total_ms else ""
    lines.append(f"Targets: {targets.first_token_ms:g} ms to first token, {targets.per_token_ms:g} ms a token{total}.")
    return "\n".join([*lines, f"Seed: {plan.seed}"])


def as_json(plan: Plan, figures: list[Figures], rounds: list[Round]) -> str:
    """The figures, with every request's times. A server's fields are listed one by one, to leave out its key."""
    document = {
        "seed": plan.seed,
        "targets": plan.targets,
        "servers": [
            {"name": each.name, "url": each.url, "prompts": each.dialect.prompts, "ignore_eos": each.dialect.ignore_eos}
            for each in plan.servers
        ],
        "results": figures,
        "rounds": [_round(each) for each in rounds],
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=1).decode() + "\n"


def _round(round: Round) -> dict[str, Any]:
    return {"server": round.server.name, "case": round.case, "duration_s": round.duration_s, "requests": round.outcomes}


def _column(figures: Figures, first: Figures | None) -> dict[str, str]:
    """One server's cells in a case's table, by the row's label. `first` is the server to compare it with."""
    rates = figures.tokens_per_s_by_round
    cells = {"Output tokens/s": _number(figures.tokens_per_s)}
    cells["  slowest / fastest round"] = f"{_number(min(rates))} / {_number(max(rates))}"
    if first is not None:
        ratio = f"{figures.tokens_per_s / first.tokens_per_s:.2f}x" if first.tokens_per_s else "-"
        cells["  against the first"] = ratio
    cached, prompt = figures.cached_tokens, figures.prompt_tokens
    good_share = figures.good_requests / figures.requests
    return cells | {
        "Requests/s": _number(figures.requests_per_s),
        "Goodput, requests/s": f"{_number(figures.good_requests_per_s)} ({good_share:.0%})",
        "First token, ms p50/90/99": _percentiles(figures.first_token_ms),
        "Gap, ms p50/90/99": _percentiles(figures.gap_ms),
        "Per token, ms p50/90/99": _percentiles(figures.per_token_ms),
        "Total, ms p50/90/99": _percentiles(figures.total_ms),
        "Tokens per chunk": _number(figures.tokens_per_chunk),
        "Prompt tokens cached": f"{cached / prompt:.0%}" if cached is not None and prompt else "-",
        "Failed": f"{figures.failed} of {figures.requests}",
    }


def _notes(figures: Figures) -> list[str]:
    notes = [f"{count} failed: {error}" for error, count in figures.errors.items()][:_MAX_ERRORS_SHOWN]
    if others := sum(list(figures.errors.values())[_MAX_ERRORS_SHOWN:]):
        notes.append(f"{others} failed for other reasons")
    if figures.max_lag_ms > _NOTABLE_LAG_MS:
        notes.append(f"the benchmark itself ran up to {figures.max_lag_ms:.0f} ms late, which the latencies include")
    return notes


def _percentiles(spread: Spread | None) -> str:
    return " / ".join(map(_number, (spread.p50, spread.p90, spread.p99))) if spread else "-"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    if value >= 100:
        return f"{value:.0f}"
    if value >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}"
