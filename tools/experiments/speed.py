"""Output tokens per second for Ekiden and the peers that peers.sh sets up, on one GGUF file, in alternating runs."""

import asyncio
import json
import statistics
import subprocess
from functools import partial
from typing import Annotated

import typer

from .ceilings import Ceiling, measure_rates
from .servers import PEERS, running, serve_command, tokens_per_s
from .workloads import WARM_UP, WORKLOADS


def _over_http(command: list[str], names: list[str]) -> dict[str, float]:
    with running(command) as server:
        asyncio.run(tokens_per_s(server.url, WARM_UP))
        return {name: asyncio.run(tokens_per_s(server.url, WORKLOADS[name])) for name in names}


def _openvino(gguf: str, dtype: str, names: list[str]) -> dict[str, float]:
    command = [str(PEERS / "venv/bin/python"), "-m", "tools.experiments.openvino_load", gguf, dtype, *names]
    return dict(json.loads(subprocess.check_output(command).splitlines()[-1]))


def main(
    weights: Annotated[str, typer.Argument(help="A file that peers.sh made, without its .gguf.")] = "135M-f16",
    rounds: int = 3,
    float32: Annotated[bool, typer.Option(help="Hold Ekiden and OpenVINO to float32 arithmetic.")] = False,
    openvino: Annotated[bool, typer.Option(help="Turn it off for a file that OpenVINO cannot read.")] = True,
    only: Annotated[str, typer.Option(help="Workloads, separated by commas.")] = ",".join(WORKLOADS),
) -> None:
    names, dtype, gguf = only.split(","), "float32" if float32 else "auto", str(PEERS / f"{weights}.gguf")
    ekiden = serve_command(gguf, "--device=cpu", f"--dtype={dtype}")
    llama = [str(PEERS / "build/bin/llama-server"), "-m", gguf, "-np", "16", "-c", "40960"]
    rates = measure_rates()
    print(rates)
    servers = {"Ekiden": partial(_over_http, ekiden, names), "llama.cpp": partial(_over_http, llama, names)}
    if openvino:
        servers["OpenVINO"] = partial(_openvino, gguf, dtype, names)
    runs = [[measure() for measure in servers.values()] for _ in range(rounds)]
    ceiling = Ceiling.of(gguf, dtype, rates)
    print(f"| Workload | {' | '.join(servers)} | Ratio to the faster peer | Share of the ceiling |")
    for name in names:
        ours, *peers = (statistics.median(run[name] for run in own) for own in zip(*runs, strict=True))
        speeds = " | ".join(f"{rate:.{1 if rate >= 10 else 2}f}" for rate in (ours, *peers))
        print(f"| `{name}` | {speeds} | {ours / max(peers):.2f} | {ours / ceiling.tokens_per_s(WORKLOADS[name]):.0%} |")


if __name__ == "__main__":
    typer.run(main)
