"""The Prometheus series, under vLLM's names so that its dashboards and gateways work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ekiden_transport.messages import EngineInfo, EngineMetrics, FinishReason, Submit

_LABELS = ("model_name", "engine")
_SECONDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560, 7680),
)
_COUNTS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))


class Metrics:
    """Series about requests are counted here. Those about the scheduler come from the engine at each scrape."""

    def __init__(self, model_name: str, info: EngineInfo, engine: EngineMetrics) -> None:
        self.engine = engine
        self._info = info
        self._labels = (model_name, "0")
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens processed, cached ones included.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated for clients.")
        self.time_to_first_token = self._seconds("time_to_first_token", "From arrival to a choice's first token.")
        self.inter_token_latency = self._seconds("inter_token_latency", "Between a choice's tokens.")
        self._latency = self._seconds("e2e_request_latency", "From arrival to a choice's end.")
        self._time_per_token = self._seconds("request_time_per_output_token", "A choice's mean gap between tokens.")
        self._prompt_len = self._histogram("request_prompt_tokens", "Prompt length.", _COUNTS)
        self._output_len = self._histogram("request_generation_tokens", "Output length.", _COUNTS)
        self._n = self._histogram("request_params_n", "Choices asked for.", _COUNTS)
        self._max_tokens = self._histogram("request_params_max_tokens", "Output length asked for.", _COUNTS)
        ended = Counter(
            "vllm:request_success", "Choices ended.", (*_LABELS, "finished_reason"), registry=self._registry
        )
        self._ended = {reason: ended.labels(*self._labels, reason) for reason in ("stop", "length", "abort", "error")}

    def count_request(self, request: Submit) -> None:
        self._n.observe(request.sampling.n)
        self._prompt_len.observe(len(request.prompt_token_ids))
        if request.sampling.max_tokens is not None:
            self._max_tokens.observe(request.sampling.max_tokens)

    def count_finish(self, reason: FinishReason, num_tokens: int, total_s: float, decode_s: float) -> None:
        self._ended[reason].inc()
        self._output_len.observe(num_tokens)
        self._latency.observe(total_s)
        if num_tokens > 1:
            self._time_per_token.observe(decode_s / (num_tokens - 1))

    def count_unfinished(self, num_choices: int, failed: bool) -> None:
        self._ended["error" if failed else "abort"].inc(num_choices)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine, usage = self.engine, self.engine.held_blocks / self.engine.total_blocks
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, description, value in (
            (gauge, "vllm:num_requests_running", "Sequences that hold KV blocks.", engine.running),
            (gauge, "vllm:num_requests_waiting", "Sequences that wait for room.", engine.waiting),
            (gauge, "vllm:kv_cache_usage_perc", "The share of KV blocks that are held, from 0 to 1.", usage),
            (gauge, "vllm:gpu_cache_usage_perc", "The old name of kv_cache_usage_perc.", usage),
            (counter, "vllm:num_preemptions", "Sequences that gave up their blocks.", engine.preemptions),
            (counter, "vllm:prefix_cache_queries", "Prompt tokens looked up.", engine.prefix_cache_queries),
            (counter, "vllm:prefix_cache_hits", "Prompt tokens found in the cache.", engine.prefix_cache_hits),
            (counter, "ekiden:steps", "Forward passes.", engine.steps),
            (counter, "ekiden:prefill_tokens", "Prompt tokens really computed.", engine.prefill_tokens),
            (counter, "ekiden:malformed_messages", "ZeroMQ messages dropped.", engine.malformed_messages),
        ):
            family = kind(name, description, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        config = gauge("vllm:cache_config_info", "The KV pool.", labels=(*_LABELS, "block_size", "num_gpu_blocks"))
        config.add_metric((*self._labels, str(self._info.block_size), str(engine.total_blocks)), 1)
        yield config

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(f"vllm:{name}", description, _LABELS, registry=self._registry).labels(*self._labels)

    def _seconds(self, name: str, description: str) -> Histogram:
        return self._histogram(f"{name}_seconds", description, _SECONDS)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        histogram = Histogram(f"vllm:{name}", description, _LABELS, registry=self._registry, buckets=buckets)
        return histogram.labels(*self._labels)
