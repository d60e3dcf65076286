"""GET /health and /metrics"""

import asyncio
import contextlib

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.service import Service
from ekiden_transport.errors import EngineUnavailableError

# The engine answers between steps. If one takes longer, a scrape gets the engine's last figures.
_ENGINE_TIMEOUT_S = 5


async def health(service: Service, request: Request) -> Response:
    service.engine.check_available(0)
    return Response()


async def metrics(service: Service, request: Request) -> Response:
    with contextlib.suppress(TimeoutError, EngineUnavailableError):
        service.metrics.engine = await asyncio.wait_for(service.engine.metrics(), _ENGINE_TIMEOUT_S)
    return Response(service.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")
