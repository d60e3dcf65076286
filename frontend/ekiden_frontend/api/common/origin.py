"""The fields by which a reply says what made it: the model or adapter, and the version of the weights."""

from collections.abc import Iterable

from ekiden_frontend.api.common.received import ReceivedRequest
from ekiden_frontend.fleet.versions import Span, Version
from ekiden_frontend.generation.job import Job
from ekiden_frontend.http.replies import Json
from ekiden_transport.protocol.fingerprint import system_fingerprint


def origin_of_reply(received: ReceivedRequest, job: Job) -> Json:
    """The fields for all that a request has generated so far. No one fingerprint stands for several versions."""
    versions = job.versions()
    fields = origin_of_chunk(received, job, versions[-1])
    if len({version.weights for version in versions}) > 1:
        fields["system_fingerprint"] = None
    return fields


def origin_of_chunk(received: ReceivedRequest, job: Job, version: Version) -> Json:
    """The fields for tokens that this version has made. An adapter counts by its content, and not by its name."""
    adapter = job.streams[0].request.adapter
    fingerprint = version.fingerprint if adapter is None else version.fingerprint | {"adapter": adapter}
    fields = {"model": received.model_name, "system_fingerprint": system_fingerprint(fingerprint)}
    return fields | {"weight_version": version.label} if received.service.takes_updates else fields


def origin_of_choice(received: ReceivedRequest, job: Job, index: int) -> Json:
    """Which version made each range of a choice's tokens, if the request asks, or if there are several."""
    spans = job.spans(index)
    return {"weight_versions": _written(spans)} if received.body.return_weight_versions or len(spans) > 1 else {}


def _written(spans: Iterable[Span]) -> list[Json]:
    return [{"version": each.version.label, "start": each.start, "end": each.end} for each in spans]
