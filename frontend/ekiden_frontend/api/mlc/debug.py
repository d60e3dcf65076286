"""The routes under /debug/, which exist only with `--enable-debug`. Their forms are MLC's."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.http.parsing import read_body
from ekiden_frontend.http.replies import Json, JsonResponse
from ekiden_frontend.service import Service
from ekiden_transport.protocol.messages import Span


class DebugBody(Struct):
    model: str | None = None
    request_id: str | None = None  # Limits a trace to the reply with this id.


async def reset_engine(service: Service, request: Request) -> Response:
    """Abort every request, and clear the engines' caches and counters."""
    service.check_model((await read_body(request, DebugBody)).model)
    for fleet in service.fleets:
        await fleet.reset()
    service.spans.clear()
    service.metrics.reset()
    service.last_finished_request = {}
    return JsonResponse(None)


async def dump_engine_metrics(service: Service, request: Request) -> Response:
    """The engines' token counts and times, summed."""
    service.check_model((await read_body(request, DebugBody)).model)
    return JsonResponse({"metrics": await engine_metrics(service)})


async def dump_event_trace(service: Service, request: Request) -> Response:
    """Recent events of the frontend and of every engine, in Chrome's trace format."""
    body = await read_body(request, DebugBody)
    service.check_model(body.model)
    sources = [("frontend", os.getpid(), list(service.spans))]
    for member, spans in await service.fleet.ask_all(lambda client: client.debug("read_trace")):
        sources.append((f"engine {member.id}", member.client.info.pid, spans))
    return JsonResponse(await asyncio.to_thread(_chrome_events, sources, body.request_id))


async def start_profiler(service: Service, request: Request) -> Response:
    """Start profiling every engine."""
    await service.fleet.ask_all(lambda client: client.debug("start_profile"))
    return JsonResponse(None)


async def stop_profiler(service: Service, request: Request) -> Response:
    """Stop profiling. Each engine logs where it wrote its profile."""
    await service.fleet.ask_all(lambda client: client.debug("stop_profile"))
    return JsonResponse(None)


async def engine_metrics(service: Service) -> Json:
    await service.fleet.refresh_metrics()
    engines = [member.metrics for member in service.fleet.members]
    by_batch_size: dict[int, tuple[int, float]] = {}
    for size, (count, total_s) in (item for each in engines for item in each.decode_steps.items()):
        by_batch_size[size] = count + by_batch_size.get(size, (0, 0))[0], total_s + by_batch_size.get(size, (0, 0))[1]
    prefill_s, decode_s = sum(each.prefill_seconds for each in engines), sum(s for _, s in by_batch_size.values())
    num_prefilled = sum(each.prefill_tokens for each in engines)
    num_decoded_alone = sum(size * count for size, (count, _) in by_batch_size.items())
    return {
        "engine_prefill_time_sum": prefill_s,
        "engine_decode_time_sum": decode_s,
        "engine_jump_forward_time_sum": 0.0,
        "prompt_tokens_sum": service.metrics.total("prompt_tokens"),
        "completion_tokens_sum": service.metrics.total("generation_tokens"),
        "prefill_tokens_sum": num_prefilled,
        "decode_tokens_sum": sum(each.decode_tokens for each in engines),
        "jump_forward_tokens_sum": 0,
        "prefill_tokens_per_s": prefill_s and num_prefilled / prefill_s,
        "decode_tokens_per_s": decode_s and num_decoded_alone / decode_s,
        "last_finished_request": service.last_finished_request,
        "spec_decode": {
            name: sum(getattr(each, name) for each in engines) for name in ("drafts", "draft_tokens", "accepted_tokens")
        },
        "decode_time_by_batch_size": {str(size): s / count for size, (count, s) in sorted(by_batch_size.items())},
        "draft_time_by_batch_size": {},
        "verify_time_by_batch_size": {},
    }


def _chrome_events(sources: Iterable[tuple[str, int, list[Span]]], wanted_id: str | None) -> list[Json]:
    events: list[Json] = []
    for process, pid, spans in sources:
        repeats: Counter[tuple[str, str]] = Counter()
        for span in spans:
            # The fleet and the connection each add a serial number to an id.
            id = span.request_id if process == "frontend" else span.request_id.rsplit("#", 2)[0]
            if wanted_id in (None, id):
                event = {"name": f"{span.name} ({repeats[id, span.name]})", "cat": process, "pid": pid, "tid": id}
                repeats[id, span.name] += 1
                events += [event | {"ph": ph, "ts": int(s * 1e6)} for ph, s in (("B", span.start_s), ("E", span.end_s))]
    return sorted(events, key=lambda event: event["ts"])
