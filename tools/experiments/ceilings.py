"""The most output tokens per second that this machine's memory and multipliers allow on each workload."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import typer

from ekiden_engine.checkpoint.config import ModelConfig, read_model_config
from ekiden_engine.checkpoint.files import locate_model

from .servers import MODEL
from .workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Ceiling:
    """For a dense decoder. A step takes the longer of reading its bytes and doing its float32 operations."""

    model: ModelConfig
    weight_bytes: int
    bytes_per_s: float
    flop_per_s: float

    def tokens_per_s(self, load: Workload) -> float:
        streams, shared, length = load.concurrency, load.shared_prefix, load.shared_prefix + load.prompt
        wave_s = self._step_s(streams, shared, length, shared)
        wave_s += sum(self._step_s(streams, at, at + 1, shared) for at in range(length, length + load.output - 1))
        prefix_s = self._step_s(1, 0, shared, 0) if shared else 0
        return load.requests * load.output / (prefix_s + wave_s * load.requests / streams)

    def _step_s(self, streams: int, start: int, end: int, shared: int) -> float:
        model, layers = self.model, len(self.model.windows)
        query, key = model.num_query_heads * model.head_dim, model.num_kv_heads * model.head_dim
        body = layers * model.hidden_size * (2 * query + 2 * key + 3 * model.intermediate_size)
        head = model.vocab_size * model.hidden_size
        flop = 2 * streams * (head + (end - start) * (body + layers * query * (start + end + 1)))
        num_bytes = self.weight_bytes * (body + head) + 4 * layers * key * (shared + streams * (end - shared))
        return max(num_bytes / self.bytes_per_s, flop / self.flop_per_s)


def main(model: str = MODEL) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", f"{folder}/rates"], check=True)
        bytes_per_s, flop_per_s = map(float, subprocess.check_output(f"{folder}/rates").split())
    print(f"Read {bytes_per_s / 1e9:.1f} GB/s, float32 {flop_per_s / 1e9:.0f} GFLOP/s")
    config = read_model_config(locate_model(model))
    for name, load in WORKLOADS.items():
        wide, narrow = (Ceiling(config, size, bytes_per_s, flop_per_s).tokens_per_s(load) for size in (2, 1))
        print(f"{name}: {wide:.1f} tokens/s, or {narrow:.1f} in int8")


if __name__ == "__main__":
    typer.run(main)
