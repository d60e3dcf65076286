"""Starts servers, and times streamed completions against them."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp

from .workloads import Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EKIDEN = [sys.executable, "-m", "ekiden", "serve", MODEL, "--device", "cpu"]


class Server(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[Server]:
    """Run a server on a free port, from when it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not _is_healthy(url):
                if process.poll() is not None:
                    raise RuntimeError(f"{command} exited with status {process.returncode}")
                time.sleep(0.02)
            yield Server(url, process.pid)
        finally:
            process.terminate()


def _is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def session(url: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(force_close=True, limit=0)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=900))


async def token_times(http: aiohttp.ClientSession, prompt: list[int], output: int) -> list[float]:
    """The seconds from sending a request to each of its chunks."""
    body = {"prompt": prompt, "max_tokens": output, "temperature": 0, "ignore_eos": True}
    start, times, generated = time.perf_counter(), [], None
    async with http.post(
        "/v1/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}}
    ) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if chunk.get("choices"):
                    times.append(time.perf_counter() - start)
                if chunk.get("usage"):
                    generated = chunk["usage"]["completion_tokens"]
    if generated != output:
        raise RuntimeError(f"asked for {output} tokens, and the server reported {generated}")
    return times


async def tokens_per_s(url: str, work: Workload) -> float:
    prompts, slots = work.prompts(), asyncio.Semaphore(work.concurrency)
    async with session(url) as http:

        async def complete(prompt: list[int]) -> None:
            async with slots:
                await token_times(http, prompt, work.output)

        start = time.perf_counter()
        await asyncio.gather(*map(complete, prompts))
        return work.requests * work.output / (time.perf_counter() - start)
