"""The Prometheus series about the version of the weights, pauses and adapters."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.updates.live import LiveModel


def collect_updates(model_name: str, fleet: Fleet, live: LiveModel | None) -> Iterator[Metric]:
    """The series of the model's own fleet. An embedding model beside it never changes."""
    versions = GaugeMetricFamily(
        "ekiden:weight_version", "The number of the update whose weights it has.", labels=("model_name", "engine")
    )
    for member in fleet.members:
        if version := fleet.rollout.version_with(member.weights):
            versions.add_metric((model_name, str(member.id)), version.number)
    yield versions
    adapters = live.adapters.by_name if live else {}
    for kind, name, description, value in (
        (CounterMetricFamily, "ekiden:weight_updates", "Updates that the engines accepted.", fleet.version.number),
        (GaugeMetricFamily, "ekiden:paused", "1 between /pause and /resume.", fleet.pause.mode is not None),
        (GaugeMetricFamily, "ekiden:lora_adapters", "Adapters that have a name.", len(adapters)),
    ):
        family = kind(name, description, labels=("model_name",))
        family.add_metric((model_name,), value)
        yield family
    if fleet.info.max_loras:
        yield _adapters_in_use(fleet, {name: adapter.digest for name, adapter in adapters.items()})


def _adapters_in_use(fleet: Fleet, digests: dict[str, str]) -> Metric:
    """vLLM's series for gateways: names in labels, and the time as its value."""
    running = {stream.request.adapter for stream in fleet.open_streams() if stream.member is not None}
    waiting = {stream.request.adapter for stream in fleet.open_streams() if stream.member is None}
    names = [",".join(name for name, digest in digests.items() if digest in group) for group in (running, waiting)]
    family = GaugeMetricFamily(
        "vllm:lora_requests_info",
        "The adapters of the requests that have had an output, and of those that wait for one.",
        labels=("max_lora", "running_lora_adapters", "waiting_lora_adapters"),
    )
    family.add_metric((str(fleet.info.max_loras), *names), time.time())
    return family
