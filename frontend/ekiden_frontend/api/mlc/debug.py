"""The routes under /debug/, which exist only with `--enable-debug`. Their forms are MLC's."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.large_json import json_reply
from ekiden_frontend.api.common.mlc_metrics import engine_totals
from ekiden_frontend.generation.bounds import Name
from ekiden_frontend.http.parsing import read_body
from ekiden_frontend.http.replies import Json, JsonResponse
from ekiden_frontend.service import Service
from ekiden_transport.protocol.messages import Span


class DebugBody(Struct):
    """What a debug route is asked about."""

    model: Name | None = None
    request_id: Name | None = None  # Limits a trace to the reply with this id.


async def reset_engine(service: Service, request: Request) -> Response:
    """Abort every request, and clear the engines' caches and counters."""
    service.check_model((await read_body(request, DebugBody)).model)
    for fleet in service.fleets:
        await fleet.reset()
    service.monitor.reset()
    return JsonResponse(None)


async def dump_engine_metrics(service: Service, request: Request) -> Response:
    """The engines' token counts and times, summed."""
    service.check_model((await read_body(request, DebugBody)).model)
    return JsonResponse({"metrics": await engine_totals(service)})


async def dump_event_trace(service: Service, request: Request) -> Response:
    """Recent events of the frontend and of every engine, in Chrome's trace format."""
    body = await read_body(request, DebugBody)
    service.check_model(body.model)
    sources = [("frontend", os.getpid(), list(service.monitor.spans))]
    for member, spans in await service.fleet.ask_all(lambda client: client.debug("read_trace")):
        sources.append((f"engine {member.id}", member.client.info.pid, spans))
    return await json_reply(iter(await asyncio.to_thread(_chrome_events, sources, body.request_id)))


async def start_profiler(service: Service, request: Request) -> Response:
    """Start profiling every engine."""
    await service.fleet.ask_all(lambda client: client.debug("start_profile"))
    return JsonResponse(None)


async def stop_profiler(service: Service, request: Request) -> Response:
    """Stop profiling. Each engine logs where it wrote its profile."""
    await service.fleet.ask_all(lambda client: client.debug("stop_profile"))
    return JsonResponse(None)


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
                events.append(event | {"ph": "B", "ts": int(span.start_s * 1e6)})
                events.append(event | {"ph": "E", "ts": int(span.end_s * 1e6)})
    return sorted(events, key=lambda event: event["ts"])
