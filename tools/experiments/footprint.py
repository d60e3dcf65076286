"""The time to start and resident memory: of a small model, and of a large GGUF file against that."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import typer
from huggingface_hub import constants

from ekiden_engine.checkpoint.files import find_model

from .servers import EKIDEN, MODEL, PEERS, running, serve_command, tokens_per_s
from .workloads import WORKLOADS

app = typer.Typer()

_ROUNDS = 5


def _import_s() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - start


def _start_s(command: list[str] = EKIDEN) -> float:
    start = time.perf_counter()
    with running(command):
        return time.perf_counter() - start


def _engine_mb(command: list[str]) -> tuple[float, float]:
    """The engine's resident memory once it is ready, and the most that it had on the way."""
    with running(command) as server:
        (engine,) = psutil.Process(server.pid).children()
        status = dict(line.split(":", 1) for line in Path(f"/proc/{engine.pid}/status").read_text().splitlines())
    resident, peak = (int(status[name].split()[0]) * 1024 / 1e6 for name in ("VmRSS", "VmHWM"))
    return resident, peak


def _weights_mb(model: str) -> float:
    return find_model(model).weight_bytes / 1e6


@app.command()
def large(weights: str = "1B-Q4_K_M") -> None:
    gguf = str(PEERS / f"{weights}.gguf")
    commands = EKIDEN, serve_command(gguf, "--device=cpu")
    _, *runs = [[_start_s(command) for command in commands] for _ in range(_ROUNDS + 1)]
    small_s, large_s = map(statistics.median, zip(*runs, strict=True))
    print(f"start: {large_s:.2f} s, which is {large_s - small_s:.2f} s more than the small model's")
    base_mb, file_mb = _engine_mb(commands[0])[0] - _weights_mb(MODEL), _weights_mb(gguf)
    for name, size in zip(("ready", "peak"), _engine_mb(commands[1]), strict=True):
        print(f"{name}: {size:.0f} MB, which is {base_mb:.0f} and {(size - base_mb) / file_mb:.2f} times {file_mb:.0f}")


@app.command()
def small() -> None:
    weights_mb = _weights_mb(MODEL)
    with tempfile.TemporaryDirectory() as kernel_cache:
        os.environ |= {"XDG_CACHE_HOME": kernel_cache, "HF_HOME": constants.HF_HOME}
        print(f"first start: {_start_s():.1f} s")
        import_s, start_s = map(
            statistics.median, zip(*((_import_s(), _start_s()) for _ in range(_ROUNDS)), strict=True)
        )
        print(f"start: {start_s:.2f} s, import torch: {import_s:.2f} s, ratio: {start_s / import_s:.2f}")
        with running(EKIDEN) as server:
            frontend = psutil.Process(server.pid)
            (engine,) = frontend.children()
            print(f"engine at start: {engine.memory_info().rss / 1e6:.0f} MB, with {weights_mb:.0f} MB of weights")
            for work in WORKLOADS.values():
                asyncio.run(tokens_per_s(server.url, work))
            for name, process in (("engine", engine), ("frontend", frontend)):
                print(f"{name} after the workloads: {process.memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    app()
