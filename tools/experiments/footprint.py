"""The time to start, against `import torch` in alternating runs, and resident memory after the workloads."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
from huggingface_hub import constants

from ekiden_engine.checkpoint.files import locate_model, weight_files

from .servers import EKIDEN, MODEL, running, tokens_per_s
from .workloads import WORKLOADS

_ROUNDS = 5


def _import_s() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - start


def _start_s() -> float:
    start = time.perf_counter()
    with running(EKIDEN):
        return time.perf_counter() - start


def main() -> None:
    weights_mb = sum(path.stat().st_size for path in weight_files(locate_model(MODEL))) / 1e6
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
    main()
