"""Drives the servers of a plan, one at a time, in alternating rounds."""

import asyncio
import contextlib
import itertools
import os
import random
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

import aiohttp
import msgspec

from ekiden._bench.plan import Case, Plan, Server
from ekiden._bench.timing import BrokenStreamError, Timing, time_stream
from ekiden._bench.workloads import WARM_UP, Workload
from ekiden_transport.errors import StartupError

_CONNECT_TIMEOUT_S = 30


@dataclass(frozen=True)
class Outcome:
    """What became of one request: its timing, or else why it failed."""

    start_s: float  # Since its round began.
    lag_s: float  # How long after its arrival time this process got round to it.
    timing: Timing | None
    error: str | None = None


@dataclass(frozen=True)
class Round:
    """One run of one case against one server."""

    server: Server
    case: Case
    duration_s: float
    outcomes: list[Outcome]


Watcher = Callable[[Server, Case, Outcome], None]
Connect = Callable[[], aiohttp.BaseConnector]


def fresh_connections() -> aiohttp.BaseConnector:
    """A connector that opens a new connection for each request.

    A reused one can be closed by the server just as a request is sent, which would count as a failure.
    """
    return aiohttp.TCPConnector(force_close=True, limit=0)


async def run_plan(plan: Plan, watch: Watcher, connect: Connect = fresh_connections) -> AsyncIterator[Round]:
    """Warm each server up, and then yield each round as it ends. `watch` is told of every request's outcome.

    In a round, each server gets the same prompts at the same times. No two rounds share a prompt.
    """
    async with contextlib.AsyncExitStack() as stack:
        ready = []
        for server in plan.servers:
            headers = {"authorization": f"Bearer {server.api_key}"} if server.api_key else None
            timeout = aiohttp.ClientTimeout(total=plan.timeout_s, sock_connect=_CONNECT_TIMEOUT_S)
            http = aiohttp.ClientSession(connector=connect(), headers=headers, timeout=timeout)
            await stack.enter_async_context(http)
            ready.append((http, await _warm_up(http, server, plan.seed)))
        for case, index in itertools.product(plan.cases, range(plan.rounds)):
            in_order = ready[::-1] if index % 2 else ready  # So that a drift in the machine favours nobody.
            for http, server in in_order:
                yield await run_round(http, server, case, random.Random(f"{plan.seed} {case.work} {index}"), watch)


async def run_round(
    http: aiohttp.ClientSession, server: Server, case: Case, rng: random.Random, watch: Watcher = lambda *_: None
) -> Round:
    work = case.work
    prompts = work.prompts(rng)
    arrivals_s = work.arrivals_s(rng)
    slots = asyncio.Semaphore(work.concurrency)
    clock = asyncio.get_running_loop().time
    began_s = clock()

    async def complete(prompt: list[int], due_s: float | None) -> Outcome:
        lag_s = 0.0 if due_s is None else max(0.0, clock() - due_s)
        async with slots:
            # A request is timed from its arrival even if it is sent later, or a slow server would hide its backlog.
            start_s = clock() if due_s is None else due_s
            timing, error = await _attempt(http, server, prompt, work, start_s)
        outcome = Outcome(start_s - began_s, lag_s, timing, error)
        watch(server, case, outcome)
        return outcome

    tasks = []
    async with asyncio.TaskGroup() as group:
        for index, prompt in enumerate(prompts):
            due_s = None if arrivals_s is None else began_s + arrivals_s[index]
            if due_s is not None and due_s > clock():
                await asyncio.sleep(due_s - clock())
            tasks.append(group.create_task(complete(prompt, due_s)))
    return Round(server, case, clock() - began_s, [task.result() for task in tasks])


async def _attempt(
    http: aiohttp.ClientSession, server: Server, prompt: list[int], work: Workload, start_s: float | None = None
) -> tuple[Timing | None, str | None]:
    try:
        return await time_stream(http, server.url, server.dialect, prompt, work.output, start_s), None
    except (BrokenStreamError, aiohttp.ClientError, OSError) as error:
        return None, _explain(error)


def _explain(error: Exception) -> str:
    """Describe a failure. Like failures get the same words, so that they can be counted."""
    match error:
        case aiohttp.ClientResponseError():
            return f"HTTP {error.status}: {' '.join(error.message.split())}".removesuffix(": ")
        case TimeoutError():
            return "timed out"
        case aiohttp.ClientSSLError() | aiohttp.ClientConnectorDNSError():
            return str(error)
        case aiohttp.ClientConnectorError():
            return f"cannot connect: {os.strerror(error.errno) if error.errno else error.os_error}"
        case aiohttp.ClientPayloadError() | aiohttp.ClientConnectionError():
            return "the connection was cut"
    return str(error)


async def _warm_up(http: aiohttp.ClientSession, server: Server, seed: int) -> Server:
    """Send one request that is not counted, and return the server with its model's name filled in.

    This also shows a wrong URL, key or model before any time is spent.
    """
    if server.dialect.model is None:
        server = replace(server, dialect=replace(server.dialect, model=await _first_model(http, server.url)))
    _, error = await _attempt(http, server, WARM_UP.prompts(random.Random(seed))[0], WARM_UP)
    if error is None:
        return server
    if error.startswith(("HTTP 401", "HTTP 403")):
        error += " (see --api-key)"
    elif error.startswith(("HTTP 400", "HTTP 404", "HTTP 422")):
        error += " (see --model, --prompts, --vocab-size and --no-ignore-eos)"
    raise StartupError(f"{server.url} failed its warm-up request: {error}")


async def _first_model(http: aiohttp.ClientSession, url: str) -> str | None:
    with contextlib.suppress(aiohttp.ClientError, OSError, msgspec.DecodeError, UnicodeError):
        async with http.get(f"{url}/v1/models", allow_redirects=False) as response:
            match msgspec.json.decode(await response.read()):
                case {"data": [{"id": str(model)}, *_]}:
                    return model
    return None
