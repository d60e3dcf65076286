"""The Prometheus series, under vLLM's names so that its dashboards and gateways work."""

import functools
import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ekiden_frontend.router.member import Member
from ekiden_transport.buckets import bounds_of
from ekiden_transport.messages import FinishReason, Submit

_LABELS = ("model_name", "engine")
_LINKS = ("shm", "tcp", "cuda-ipc", "nccl")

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
}


class RequestSeries:
    """The series about the requests that one engine generated."""

    def __init__(
        self, labels: tuple[str, str], counters: dict[str, Counter], histograms: dict[str, Histogram], ended: Counter
    ) -> None:
        self._counters = {name: counter.labels(*labels) for name, counter in counters.items()}
        self._histograms = {name: histogram.labels(*labels) for name, histogram in histograms.items()}
        self._ended = {reason: ended.labels(*labels, reason) for reason in ("stop", "length", "abort", "error")}

    def count_prompt(self, request: Submit) -> None:
        self._counters["prompt_tokens"].inc(len(request.prompt_token_ids))
        self._histograms["request_params_n"].observe(request.sampling.n)
        self._histograms["request_prompt_tokens"].observe(len(request.prompt_token_ids))
        if request.sampling.max_tokens is not None:
            self._histograms["request_params_max_tokens"].observe(request.sampling.max_tokens)

    def count_output(self, num_tokens: int, wait_s: float, is_first: bool) -> None:
        self._counters["generation_tokens"].inc(num_tokens)
        self._histograms["time_to_first_token_seconds" if is_first else "inter_token_latency_seconds"].observe(wait_s)

    def count_finish(self, reason: FinishReason, num_tokens: int, total_s: float, decode_s: float) -> None:
        self._ended[reason].inc()
        self._histograms["request_generation_tokens"].observe(num_tokens)
        self._histograms["e2e_request_latency_seconds"].observe(total_s)
        if num_tokens > 1:
            self._histograms["request_time_per_output_token_seconds"].observe(decode_s / (num_tokens - 1))

    def count_longest_choice(self, num_tokens: int) -> None:
        self._histograms["request_max_num_generation_tokens"].observe(num_tokens)

    def count_unfinished(self, failed: bool) -> None:
        self._ended["error" if failed else "abort"].inc()


class Metrics:
    """Series about requests are counted here. Those about the schedulers are the members' latest figures."""

    def __init__(self, model_name: str, members: list[Member]) -> None:
        self._fleets = {model_name: members}
        self.reset()

    def add_model(self, model_name: str, members: list[Member]) -> None:
        self._fleets[model_name] = members

    @property
    def _members(self) -> dict[Member, tuple[str, str]]:
        return {member: (name, str(member.id)) for name, members in self._fleets.items() for member in members}

    def _labels_of(self, member: Member) -> tuple[str, str]:
        """A request may be counted after its engine has left."""
        return self._members.get(member) or (next(iter(self._fleets)), str(member.id))

    def reset(self) -> None:
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        counters = {
            name: Counter(f"vllm:{name}", text, _LABELS, registry=registry) for name, text in _REQUEST_COUNTERS.items()
        }
        histograms = {
            name: Histogram(f"vllm:{name}", text, _LABELS, registry=registry, buckets=bounds_of(name))
            for name, text in _REQUEST_HISTOGRAMS.items()
        }
        ended = Counter("vllm:request_success", "Choices ended.", (*_LABELS, "finished_reason"), registry=registry)
        self._series = functools.cache(
            lambda member: RequestSeries(self._labels_of(member), counters, histograms, ended)
        )

    def of(self, member: Member | None) -> RequestSeries:
        """A request that ends before any output counts under the first engine."""
        return self._series(member or next(iter(self._members)))

    def total(self, counter: str) -> int:
        series = (dict(zip(_LABELS, labels, strict=True)) for labels in self._members.values())
        return int(sum(self._registry.get_sample_value(f"vllm:{counter}_total", labels) or 0 for labels in series))

    def render(self) -> bytes:
        for member in self._members:  # So that each has its series from the start.
            self._series(member)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for kind, series in ((GaugeMetricFamily, _ENGINE_GAUGES), (CounterMetricFamily, _ENGINE_COUNTERS)):
            for name, (field, description) in series.items():
                family = kind(name, description, labels=_LABELS)
                for member, labels in self._members.items():
                    family.add_metric(labels, getattr(member.metrics, field))
                yield family
        by_position = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "By place in the draft.", labels=(*_LABELS, "position")
        )
        for member, labels in self._members.items():
            for place in range(member.port.info.max_draft_len):
                by_position.add_metric((*labels, str(place)), member.metrics.accepted_by_position.get(place, 0))
        yield by_position
        for field, description in _INCIDENTS.items():
            counted = CounterMetricFamily(f"ekiden:engine_{field}", description, labels=_LABELS)
            for member, labels in self._members.items():
                counted.add_metric(labels, getattr(member.incidents, field))
            yield counted
        yield from itertools.starmap(self._engine_histogram, _ENGINE_HISTOGRAMS.items())
        moved = CounterMetricFamily("ekiden:handoff_bytes", "KV bytes received.", labels=(*_LABELS, "link"))
        config = GaugeMetricFamily(
            "vllm:cache_config_info", "The KV pool.", labels=(*_LABELS, "block_size", "num_gpu_blocks")
        )
        for member, labels in self._members.items():
            for link, num_bytes in (dict.fromkeys(_LINKS, 0) | member.metrics.handoff_bytes).items():
                moved.add_metric((*labels, link), num_bytes)
            config.add_metric((*labels, str(member.port.info.block_size), str(member.metrics.total_blocks)), 1)
        yield from (moved, config)

    def _engine_histogram(self, name: str, description: str) -> Metric:
        family = HistogramMetricFamily(f"vllm:{name}", description, labels=_LABELS)
        bounds = [*(str(float(bound)) for bound in bounds_of(name)), "+Inf"]
        for member, labels in self._members.items():
            seen = member.metrics.histograms.get(name)
            counts = itertools.accumulate(seen.counts if seen else [0] * len(bounds))
            family.add_metric(labels, list(zip(bounds, counts, strict=False)), seen.total if seen else 0)
        return family
