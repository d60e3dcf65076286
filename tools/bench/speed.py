"""Output tokens per second for Ekiden and the peers that peers.sh sets up, in alternating runs."""

import asyncio
import json
import os
import statistics
import subprocess
from collections.abc import Callable
from pathlib import Path

import typer

from .servers import EKIDEN, running, tokens_per_s
from .workloads import WARM_UP, WORKLOADS

_PEERS = Path(os.environ.get("PEERS", "~/.cache/ekiden-peers")).expanduser()
_GGUF = str(_PEERS / "135M-f16.gguf")
_LLAMA = [str(_PEERS / "build/bin/llama-server"), "-m", _GGUF, "-np", "16", "-c", "40960"]


def _over_http(command: list[str]) -> dict[str, float]:
    with running(command) as server:
        asyncio.run(tokens_per_s(server.url, WARM_UP))
        return {name: asyncio.run(tokens_per_s(server.url, work)) for name, work in WORKLOADS.items()}


def _openvino() -> dict[str, float]:
    output = subprocess.check_output([_PEERS / "venv/bin/python", "-m", "tools.bench.openvino_load", _GGUF])
    return dict(json.loads(output.splitlines()[-1]))


_CONTENDERS: dict[str, Callable[[], dict[str, float]]] = {
    "Ekiden": lambda: _over_http(EKIDEN),
    "llama.cpp F16": lambda: _over_http(_LLAMA),
    "OpenVINO F16": _openvino,
}


def main(rounds: int = 3) -> None:
    runs = [[measure() for measure in _CONTENDERS.values()] for _ in range(rounds)]
    print("| Workload |", " | ".join(_CONTENDERS), "| Ratio to the faster peer |")
    for name in WORKLOADS:
        ours, *peers = (statistics.median(run[name] for run in own) for own in zip(*runs, strict=True))
        print(f"| `{name}` |", " | ".join(f"{rate:.1f}" for rate in (ours, *peers)), f"| {ours / max(peers):.2f} |")


if __name__ == "__main__":
    typer.run(main)
