"""What disaggregation costs and gains: the links' rates, first-token time, and token gaps under long prompts."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import typer

from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.pool import HostPool
from ekiden_transport.kv.shm import ShmLink
from ekiden_transport.kv.tickets import Peer

from .servers import EKIDEN, running, session, token_times
from .workloads import random_tokens

app = typer.Typer()

_PAIR = ["--prefill", "1", "--decode", "1"]
_PLANES, _PLANE_BLOCK_BYTES = 90, 4096  # The model's layers * KV heads, and 16 tokens of one head.
_NUM_BLOCKS = 1024  # 377 MB, far more than a CPU's caches.
_CHATS, _CHAT_PROMPT, _CHAT_OUTPUT = 4, 32, 256
_LONG_PROMPTS, _LONG_PROMPT, _LONG_OUTPUT, _LONG_INTERVAL_S = 3, 2048, 16, 1.0


@app.command()
def link(rounds: int = 7) -> None:
    """The shared-memory link against memcpy, which copies as many bytes in one piece between two such pools."""
    rng, size = np.random.default_rng(0), _PLANES * _NUM_BLOCKS * _PLANE_BLOCK_BYTES
    rates: dict[str, list[float]] = {}

    def measure(name: str, copy: Callable[[], object]) -> None:
        start = time.perf_counter()
        copy()
        rates.setdefault(name, []).append(size / (time.perf_counter() - start) / 1e9)

    for _ in range(rounds):
        sender, plain, cold, prepared = (HostPool(_PLANES, _NUM_BLOCKS, _PLANE_BLOCK_BYTES) for _ in range(4))
        sender.blocks[:], in_order = 1, list(range(_NUM_BLOCKS))
        memcpy, shm = partial(np.copyto, plain.blocks, sender.blocks), ShmLink(prepared)
        measure("memcpy, untouched target", memcpy)
        measure("link, untouched target", partial(_pull_all, ShmLink(cold), sender, in_order, in_order))
        prepared.make_resident(in_order)
        measure("memcpy", memcpy)
        measure("link, first read of the sender's pages", partial(_pull_all, shm, sender, in_order, in_order))
        measure("link", partial(_pull_all, shm, sender, in_order, in_order))
        shuffled = (rng.permutation(_NUM_BLOCKS).tolist() for _ in range(2))
        measure("link, shuffled blocks", partial(_pull_all, shm, sender, *shuffled))
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):.1f} GB/s")


def _pull_all(link: KvLink, sender: HostPool, sources: list[int], targets: list[int]) -> None:
    count = link.blocks_per_pull(sender)
    for start in range(0, len(sources), count):
        part = slice(start, start + count)
        link.start(Pull(Peer("host"), sender.handle or "", sources[part], targets[part], lambda _: None))


@app.command()
def first_token(rounds: int = 15) -> None:
    """A 2,048-token prompt on one engine and through a handoff, with one thread for each engine."""
    fleets = {"one engine": [], "handoff, shm": _PAIR, "handoff, tcp": [*_PAIR, "--kv-link", "tcp"]}

    async def first_token_s(url: str) -> float:
        async with session(url) as http:
            return (await token_times(http, random_tokens(_LONG_PROMPT), 1))[0]

    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(running([*EKIDEN, "--threads", "1", *flags])).url for flags in fleets.values()]
        runs = [[asyncio.run(first_token_s(url)) for url in urls] for _ in range(1 + rounds)][1:]
    for index, name in enumerate(fleets):
        ratio = statistics.median(run[index] / run[0] for run in runs)
        print(f"{name}: {statistics.median(run[index] for run in runs):.3f} s, ratio {ratio:.3f}")


@app.command()
def gaps(rounds: int = 3) -> None:
    """Short chats stream while long prompts arrive. Every row has the same cores."""
    fleets = {"one engine": ["--engines", "1"]} | {
        mode: [*_PAIR, "--router-mode", mode] for mode in ("round-robin", "cache-aware", "disagg", "auto")
    }
    results: dict[str, list[list[float]]] = {name: [] for name in fleets}
    for _ in range(rounds):
        for name, flags in fleets.items():
            with running([*EKIDEN, *flags]) as server:
                results[name].append(asyncio.run(_chats_beside_long_prompts(server.url)))
    print("| Mode | p50 gap (ms) | p99 gap (ms) | Chats done (s) | Long prompt's first token (s) | All done (s) |")
    for name, runs in results.items():
        print(f"| {name} |", " | ".join(f"{statistics.median(column):.1f}" for column in zip(*runs, strict=True)), "|")


async def _chats_beside_long_prompts(url: str) -> list[float]:
    async with session(url) as http:

        async def long_prompt(index: int) -> list[float]:
            await asyncio.sleep((0.5 + index) * _LONG_INTERVAL_S)
            return await token_times(http, random_tokens(_LONG_PROMPT), _LONG_OUTPUT)

        start = time.perf_counter()
        chats, longs = await asyncio.gather(
            asyncio.gather(*(token_times(http, random_tokens(_CHAT_PROMPT), _CHAT_OUTPUT) for _ in range(_CHATS))),
            asyncio.gather(*map(long_prompt, range(_LONG_PROMPTS))),
        )
    gaps_ms = [1e3 * (later - earlier) for times in chats for earlier, later in itertools.pairwise(times)]
    first_token_s = statistics.median(times[0] for times in longs)
    return [*np.percentile(gaps_ms, [50, 99]), max(map(max, chats)), first_token_s, time.perf_counter() - start]


if __name__ == "__main__":
    app()
