"""Output tokens per second for Ekiden and the peers that peers.sh sets up, in alternating runs."""

import asyncio
import json
import statistics
import subprocess

import typer

from .servers import MODEL, PEERS, running, serve_command, tokens_per_s
from .workloads import WARM_UP, WORKLOADS


def _over_http(command: list[str], names: list[str]) -> dict[str, float]:
    with running(command) as server:
        asyncio.run(tokens_per_s(server.url, WARM_UP))
        return {name: asyncio.run(tokens_per_s(server.url, WORKLOADS[name])) for name in names}


def _openvino(gguf: str, names: list[str]) -> dict[str, float]:
    output = subprocess.check_output([PEERS / "venv/bin/python", "-m", "tools.experiments.openvino_load", gguf, *names])
    return dict(json.loads(output.splitlines()[-1]))


def main(rounds: int = 3, model: str = MODEL, peer_weights: str = "135M", int8: bool = False, only: str = "") -> None:
    """`peer_weights` starts the name of the same model's GGUF files. `only` lists workloads, separated by commas."""
    default_names = ["single"] if int8 else list(WORKLOADS)
    names = only.split(",") if only else default_names
    gguf = str(PEERS / f"{peer_weights}-{'q8' if int8 else 'f16'}.gguf")
    ekiden = serve_command(model, "--device=cpu", *["--quantization=int8"] * int8)
    llama = [str(PEERS / "build/bin/llama-server"), "-m", gguf, "-np", "16", "-c", "40960"]
    runs = [[_over_http(ekiden, names), _over_http(llama, names), _openvino(gguf, names)] for _ in range(rounds)]
    print("| Workload | Ekiden | llama.cpp | OpenVINO | Ratio to the faster peer |")
    for name in names:
        ours, *peers = (statistics.median(run[name] for run in own) for own in zip(*runs, strict=True))
        print(f"| `{name}` |", " | ".join(f"{rate:.1f}" for rate in (ours, *peers)), f"| {ours / max(peers):.2f} |")


if __name__ == "__main__":
    typer.run(main)
