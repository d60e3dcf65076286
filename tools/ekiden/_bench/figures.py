"""Reduces timed requests to throughput, percentiles and goodput."""

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ekiden._bench.load import Round
from ekiden._bench.plan import Case, Plan, Targets
from ekiden._bench.timing import Timing


@dataclass(frozen=True)
class Spread:
    """The mean, percentiles and maximum of some latencies."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Figures:
    """The results of one server in one case, over all its rounds.

    A failed request adds time, and neither tokens nor latencies.
    """

    server: str
    model: str | None
    case: Case
    requests: int
    failed: int
    errors: dict[str, int]
    duration_s: float
    tokens_per_s: float
    tokens_per_s_by_round: list[float]
    requests_per_s: float
    good_requests: int
    good_requests_per_s: float
    good_tokens_per_s: float
    first_token_ms: Spread | None
    gap_ms: Spread | None
    per_token_ms: Spread | None
    total_ms: Spread | None
    tokens_per_chunk: float | None
    output_tokens: int
    prompt_tokens: int | None
    cached_tokens: int | None
    max_lag_ms: float


def summarize(plan: Plan, rounds: list[Round]) -> list[Figures]:
    """The figures for each case and server that has a finished round, in the plan's order."""
    groups = (
        [each for each in rounds if each.case == case and each.server.name == server.name]
        for case, server in itertools.product(plan.cases, plan.servers)
    )
    return [_figures(group, plan.targets) for group in groups if group]


def tokens_per_s(round: Round) -> float:
    return sum(each.timing.output_tokens for each in round.outcomes if each.timing) / round.duration_s


def spread_ms(samples_s: Iterable[float]) -> Spread | None:
    """Summarize times in seconds as milliseconds, or return None if there are none.

    Percentiles are interpolated linearly, as numpy's are by default.
    """
    samples = [1e3 * each for each in samples_s]
    if not samples:
        return None
    cuts = statistics.quantiles(samples, n=100, method="inclusive") if len(samples) > 1 else samples * 99
    return Spread(statistics.fmean(samples), cuts[49], cuts[89], cuts[98], max(samples))


def per_token_s(timing: Timing) -> float | None:
    """A request's mean time per output token, or None if it had only one chunk.

    This is the mean gap between chunks, shared among the tokens of a mean chunk, because the API does not say what each
    chunk holds.
    """
    chunks_s = timing.chunks_s
    if len(chunks_s) < 2:
        return None
    mean_gap_s = (chunks_s[-1] - chunks_s[0]) / (len(chunks_s) - 1)
    return mean_gap_s * len(chunks_s) / timing.output_tokens


def _is_good(timing: Timing, targets: Targets) -> bool:
    return (
        1e3 * timing.chunks_s[0] <= targets.first_token_ms
        and 1e3 * (per_token_s(timing) or 0) <= targets.per_token_ms
        and (targets.total_ms is None or 1e3 * timing.chunks_s[-1] <= targets.total_ms)
    )


def _figures(rounds: list[Round], targets: Targets) -> Figures:
    outcomes = [outcome for each in rounds for outcome in each.outcomes]
    timings = [each.timing for each in outcomes if each.timing]
    good = [each for each in timings if _is_good(each, targets)]
    duration_s = sum(each.duration_s for each in rounds)
    tokens = sum(each.output_tokens for each in timings)
    return Figures(
        server=rounds[0].server.name,
        model=rounds[0].server.dialect.model,
        case=rounds[0].case,
        requests=len(outcomes),
        failed=len(outcomes) - len(timings),
        errors=dict(Counter(each.error for each in outcomes if each.error).most_common()),
        duration_s=duration_s,
        tokens_per_s=tokens / duration_s,
        tokens_per_s_by_round=[tokens_per_s(each) for each in rounds],
        requests_per_s=len(timings) / duration_s,
        good_requests=len(good),
        good_requests_per_s=len(good) / duration_s,
        good_tokens_per_s=sum(each.output_tokens for each in good) / duration_s,
        first_token_ms=spread_ms(each.chunks_s[0] for each in timings),
        gap_ms=spread_ms(later - earlier for each in timings for earlier, later in itertools.pairwise(each.chunks_s)),
        per_token_ms=spread_ms(each for each in map(per_token_s, timings) if each is not None),
        total_ms=spread_ms(each.chunks_s[-1] for each in timings),
        tokens_per_chunk=tokens / sum(len(each.chunks_s) for each in timings) if timings else None,
        output_tokens=tokens,
        prompt_tokens=_total([each.prompt_tokens for each in timings]),
        cached_tokens=_total([each.cached_tokens for each in timings]),
        max_lag_ms=1e3 * max(each.lag_s for each in outcomes),
    )


def _total(counts: list[int | None]) -> int | None:
    known = [each for each in counts if each is not None]
    return sum(known) if known else None
