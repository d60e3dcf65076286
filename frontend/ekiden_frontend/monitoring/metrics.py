"""The Prometheus series, under vLLM's names so that its dashboards and gateways work."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.members import Members
from ekiden_frontend.monitoring.refusals import Refusals
from ekiden_transport.protocol.histograms import Histograms, bounds_of
from ekiden_transport.protocol.messages import FinishReason, Histogram, Submit

_LABELS = ("model_name", "engine")
_LINKS = ("shm", "tcp", "cuda-ipc", "nccl")
_TIERS = ("memory", "disk")

_REQUEST_COUNTERS = {
    "prompt_tokens": "Prompt tokens processed, cached ones included.",
    "generation_tokens": "Tokens generated for clients.",
}
_REQUEST_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to a choice's first token.",
    "inter_token_latency_seconds": "Between a choice's tokens.",
    "e2e_request_latency_seconds": "From arrival to a choice's end.",
    "request_time_per_output_token_seconds": "A choice's mean gap between tokens.",
    "request_prompt_tokens": "Prompt length.",
    "request_generation_tokens": "Output length.",
    "request_max_num_generation_tokens": "The output length of a request's longest choice.",
    "request_params_n": "Choices asked for.",
    "request_params_max_tokens": "Output length asked for.",
}
_ENGINE_HISTOGRAMS = {
    "request_queue_time_seconds": "From reaching the engine to its first step there, any handoff included.",
    "request_prefill_time_seconds": "From that step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From its first step to its last token.",
    "iteration_tokens_total": "Tokens in a step.",
}
_INCIDENTS = {
    "restarts": "Replacements of this engine.",
    "failovers": "Requests that went on elsewhere after it was lost.",
    "migrations": "Requests that left it with their KV.",
}
# By series: the field of `EngineMetrics`, and a description.
_ENGINE_GAUGES = {
    "vllm:num_requests_running": ("running", "Sequences that hold KV blocks."),
    "vllm:num_requests_waiting": ("waiting", "Sequences that wait for room."),
    "vllm:kv_cache_usage_perc": ("kv_usage", "The share of KV blocks that are held, from 0 to 1."),
    "vllm:gpu_cache_usage_perc": ("kv_usage", "The old name of kv_cache_usage_perc."),
    "ekiden:pinned_blocks": ("pinned_blocks", "KV blocks of pinned prompts."),
    "ekiden:kv_leases": ("leases", "Open handoffs, as sender or as receiver."),
}
_ENGINE_COUNTERS = {
    "vllm:num_preemptions": ("preemptions", "Sequences that gave up their blocks."),
    "vllm:prefix_cache_queries": ("prefix_cache_queries", "Prompt tokens looked up."),
    "vllm:prefix_cache_hits": ("prefix_cache_hits", "Prompt tokens found in the cache."),
    "vllm:external_prefix_cache_queries": ("handoff_tokens_wanted", "Prompt tokens awaited from other engines."),
    "vllm:external_prefix_cache_hits": ("handoff_tokens", "Prompt tokens received from other engines."),
    "vllm:spec_decode_num_drafts": ("drafts", "Drafts verified."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens that the model chose too."),
    "ekiden:steps": ("steps", "Forward passes."),
    "ekiden:prefill_tokens": ("prefill_tokens", "Prompt tokens really computed."),
    "ekiden:malformed_messages": ("malformed_messages", "ZeroMQ messages dropped."),
    "ekiden:handoffs": ("handoffs", "Handoffs received in full."),
    "ekiden:handoff_fallbacks": ("handoff_fallbacks", "Handoffs that left their receiver to compute the prompt."),
    "ekiden:handoff_seconds": ("handoff_seconds", "Time spent moving KV bytes here."),
    "ekiden:kv_tier_queries": ("kv_tier_queries", "Tokens that the pool lacked, and that were looked for in tiers."),
}
_TIER_COUNTERS = {
    "kv_tier_hits": "Tokens read from this tier, and so not computed.",
    "kv_tier_written_bytes": "KV bytes written to this tier.",
    "kv_tier_errors": "Damaged blocks, and reads and writes that failed or took too long.",
}


@dataclass
class RequestSeries:
    """The series about the requests that one engine generated."""

    prompt_tokens: int = 0
    generation_tokens: int = 0
    ended: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("stop", "length", "abort", "error"), 0))
    histograms: Histograms = field(default_factory=Histograms)

    def count_prompt(self, request: Submit) -> None:
        self.prompt_tokens += len(request.prompt_token_ids)
        self.histograms.observe("request_params_n", request.sampling.n)
        self.histograms.observe("request_prompt_tokens", len(request.prompt_token_ids))
        if request.sampling.max_tokens is not None:
            self.histograms.observe("request_params_max_tokens", request.sampling.max_tokens)

    def count_output(self, num_tokens: int, wait_s: float, is_first: bool) -> None:
        self.generation_tokens += num_tokens
        self.histograms.observe("time_to_first_token_seconds" if is_first else "inter_token_latency_seconds", wait_s)

    def count_finish(self, reason: FinishReason, num_tokens: int, total_s: float, decode_s: float) -> None:
        self.ended[reason] += 1
        self.histograms.observe("request_generation_tokens", num_tokens)
        self.histograms.observe("e2e_request_latency_seconds", total_s)
        if num_tokens > 1:
            self.histograms.observe("request_time_per_output_token_seconds", decode_s / (num_tokens - 1))

    def count_longest_choice(self, num_tokens: int) -> None:
        self.histograms.observe("request_max_num_generation_tokens", num_tokens)

    def count_unfinished(self, failed: bool) -> None:
        self.ended["error" if failed else "abort"] += 1


class Metrics:
    """Renders /metrics. Series about requests are counted here, and those about engines are their latest figures."""

    def __init__(self, fleets: dict[str, Members], collect_more: Callable[[], Iterable[Metric]]) -> None:
        """`fleets` has each model's members, by its name."""
        self._collect_more = collect_more
        self.refusals = Refusals(next(iter(fleets)))
        self._fleets = fleets
        self._series: defaultdict[int, RequestSeries] = defaultdict(RequestSeries)  # By engine id.

    def reset(self) -> None:
        self._series.clear()

    def of(self, member: Member | None) -> RequestSeries:
        """The series of one engine. A request that ends before any output has none, and counts under the first."""
        return self._series[(member or next(iter(self._members))).id]

    def total(self, counter: str) -> int:
        return sum(getattr(series, counter) for series in self._series.values())

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._about_requests()
        yield from self._about_engines()
        yield from self._about_tiers()
        yield from self.refusals.collect()
        yield from self._collect_more()

    @property
    def _members(self) -> dict[Member, tuple[str, str]]:
        return {member: (name, str(member.id)) for name, members in self._fleets.items() for member in members}

    def _about_requests(self) -> Iterator[Metric]:
        """The series that are counted here. An engine that has left keeps its own."""
        departed = {id: (next(iter(self._fleets)), str(id)) for id in self._series}
        labelled = departed | {member.id: labels for member, labels in self._members.items()}
        series = {labels: self._series[id] for id, labels in labelled.items()}
        for name, description in _REQUEST_COUNTERS.items():
            counter = CounterMetricFamily(f"vllm:{name}", description, labels=_LABELS)
            for labels, each in series.items():
                counter.add_metric(labels, getattr(each, name))
            yield counter
        ended = CounterMetricFamily("vllm:request_success", "Choices ended.", labels=(*_LABELS, "finished_reason"))
        for labels, each in series.items():
            for reason, count in each.ended.items():
                ended.add_metric((*labels, reason), count)
        yield ended
        yield from _histograms(_REQUEST_HISTOGRAMS, {labels: each.histograms.read() for labels, each in series.items()})

    def _about_engines(self) -> Iterator[Metric]:
        for kind, series in ((GaugeMetricFamily, _ENGINE_GAUGES), (CounterMetricFamily, _ENGINE_COUNTERS)):
            for name, (attribute, description) in series.items():
                family = kind(name, description, labels=_LABELS)
                for member, labels in self._members.items():
                    family.add_metric(labels, getattr(member.metrics, attribute))
                yield family
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "By place in the draft.", labels=(*_LABELS, "position")
        )
        for member, labels in self._members.items():
            for place in range(member.client.info.max_draft_len):
                by_position.add_metric((*labels, str(place)), member.metrics.accepted_by_position.get(place, 0))
        yield by_position
        for name, description in _INCIDENTS.items():
            counted = CounterMetricFamily(f"ekiden:engine_{name}", description, labels=_LABELS)
            for member, labels in self._members.items():
                counted.add_metric(labels, getattr(member.incidents, name))
            yield counted
        seen = {labels: member.metrics.histograms for member, labels in self._members.items()}
        yield from _histograms(_ENGINE_HISTOGRAMS, seen)
        moved = CounterMetricFamily("ekiden:handoff_bytes", "KV bytes received.", labels=(*_LABELS, "link"))
        config = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV pool.", labels=(*_LABELS, "block_size", "num_gpu_blocks")
        )
        for member, labels in self._members.items():
            for link, num_bytes in (dict.fromkeys(_LINKS, 0) | member.metrics.handoff_bytes).items():
                moved.add_metric((*labels, link), num_bytes)
            config.add_metric((*labels, str(member.client.info.block_size), str(member.metrics.total_blocks)), 1)
        yield from (moved, config)

    def _about_tiers(self) -> Iterator[Metric]:
        for name, description in _TIER_COUNTERS.items():
            family = CounterMetricFamily(f"ekiden:{name}", description, labels=(*_LABELS, "tier"))
            for member, labels in self._members.items():
                for tier, count in (dict.fromkeys(_TIERS, 0) | getattr(member.metrics, name)).items():
                    family.add_metric((*labels, tier), count)
            yield family


def _histograms(descriptions: dict[str, str], seen: dict[tuple[str, str], dict[str, Histogram]]) -> Iterator[Metric]:
    for name, description in descriptions.items():
        family = HistogramMetricFamily(f"vllm:{name}", description, labels=_LABELS)
        bounds = [*(str(float(bound)) for bound in bounds_of(name)), "+Inf"]
        for labels, histograms in seen.items():
            own = histograms.get(name) or Histogram([0] * len(bounds), 0)
            family.add_metric(labels, list(zip(bounds, itertools.accumulate(own.counts), strict=False)), own.total)
        yield family
