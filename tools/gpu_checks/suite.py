"""The order of the checks and measurements, and the table that reports them."""

import gc
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.engine import Engine

from . import engines, kernels, links, speed
from .models import SHAPES, RandomCheckpoint, Shape, llama, random_engine

_DECODE_AIM, _PREFILL_AIM, _HANDOFF_AIM, _REPRODUCIBILITY_AIM = 0.85, 0.70, 0.80, 0.10


class Report:
    """A check that raises has failed, and the next one still runs. A missed aim is shown, but is no failure."""

    def __init__(self) -> None:
        self.rows: list[tuple[str, str, str]] = []

    @property
    def has_failed(self) -> bool:
        return any(status == "FAILED" for _, status, _ in self.rows)

    def check(self, name: str, work: Callable[..., object], *arguments: Any) -> None:
        start = time.perf_counter()
        try:
            self.rows.append((name, "ok", str(work(*arguments) or "")))
        except Exception as error:
            traceback.print_exc()
            self.rows.append((name, "FAILED", " ".join(repr(error).split())[:150]))
        print(f"{name}: {self.rows[-1][1]} ({time.perf_counter() - start:.1f} s)", file=sys.stderr, flush=True)

    def measure(self, name: str, detail: str, is_met: bool | None = None) -> None:
        self.rows.append((name, {None: "", True: "aim met", False: "aim missed"}[is_met], detail))

    def table(self) -> str:
        return "\n".join(f"| {' | '.join(row)} |" for row in [("Check", "Result", "Detail"), ("---",) * 3, *self.rows])


@dataclass(frozen=True)
class Plan:
    """The tests shrink all of this, to run it in the interpreter."""

    open_gpu: Callable[[int], Gpu] = Gpu
    shape: Shape = field(default_factory=lambda: SHAPES["8B"])
    small_shape: Shape = field(default_factory=lambda: llama(1024, 2816, 2, 8, 2, vocab=32000))
    options: dict[str, int] = field(default_factory=lambda: {"kv_tokens": 65536, "max_model_len": 8192})
    prompt_len: int = 1500
    output_len: int = 24
    num_others: int = 32
    pool_shape: tuple[int, int, int] = (256, 512, 8192)  # 8,192 tokens of the 8B model: 1 GiB.
    sizes: speed.Sizes = field(default_factory=speed.Sizes)


def check_kernels(report: Report, gpu: Gpu) -> None:
    for name, dtype in kernels.DTYPES.items():
        report.check(f"matmul, {name}", kernels.check_matmul, gpu, dtype, True, 4096)
        report.check(f"cuBLAS and gate, {name}", kernels.check_matmul, gpu, dtype, False)
        report.check(f"norm, {name}", kernels.check_norm, gpu, dtype)
        for case, (heads, window) in kernels.ATTENTION_CASES.items():
            report.check(f"attention, {case}, {name}", kernels.check_attention, gpu, dtype, heads, window, 1100)
    report.check("sampling and logprobs", kernels.check_sampling, gpu, 128256)


class Suite:
    def __init__(self, report: Report, plan: Plan) -> None:
        self.gpu = plan.open_gpu(0)
        self._report = report
        self._plan = plan
        self._requests = engines.subjects(plan.shape["vocab_size"], plan.prompt_len, plan.output_len)
        self._alone: engines.Answers = {}
        self._times: dict[str, tuple[dict[int, float], float]] = {}  # Decode steps by streams, and the prefill.
        self._ceilings: speed.Ceilings | None = None

    def run(self) -> None:
        check, plan = self._report.check, self._plan
        check("ceilings", self._measure_ceilings)
        for name, dtype in kernels.DTYPES.items():
            check(
                f"model against the reference, {name}",
                engines.check_accuracy,
                self.gpu,
                plan.small_shape,
                dtype,
                plan.prompt_len,
            )
        steps: dict[str, Callable[[], object]] = {
            "engine": self._run_default_engine,
            "graphs and running ahead against eager": self._compare_eager,
            "engine with cuBLAS": lambda: self._time("cuBLAS", self._engine(CudaOps(self.gpu, reproducible=False))),
            "transformers": self._time_transformers,
            **{
                f"{link} between two processes": partial(self._check_link, link) for link in ("cuda-ipc", "tcp", "nccl")
            },
        }
        for name, work in steps.items():
            check(name, work)
            gc.collect()  # An engine has cycles, and the next one needs its memory.
        if self._ceilings is not None and "ours" in self._times:
            self._report_speed(self._ceilings)

    def _engine(self, ops: CudaOps) -> Engine:
        return random_engine(
            self._plan.shape, ops, RandomCheckpoint(self.gpu.device, torch.bfloat16), **self._plan.options
        )

    def _measure_ceilings(self) -> str:
        found = self._ceilings = speed.measure_ceilings(self.gpu, self._plan.sizes)
        rates = found.read_bytes_per_s / 1e9, found.copy_bytes_per_s / 1e9, found.flops / 1e12
        return "{}: {:.0f} GB/s read, {:.0f} GB/s copy, {:.0f} TFLOP/s".format(self.gpu.name, *rates)

    def _run_default_engine(self) -> str:
        engine = self._engine(CudaOps(self.gpu))
        self._alone = engines.run_alone(engine, self._requests)
        self._report.check(
            "the same answer", engines.check_same_answer, engine, self._requests, self._alone, self._plan.num_others
        )
        self._time("ours", engine)
        return f"{engine.info.backend}, torch {torch.__version__}"

    def _compare_eager(self) -> None:
        assert engines.run_alone(self._engine(engines.EagerOps(self.gpu)), self._requests) == self._alone, "they differ"

    def _time(self, name: str, engine: Engine) -> None:
        sizes = self._plan.sizes
        steps = {count: speed.decode_step_s(engine, count, sizes) for count in sizes.streams}
        self._times[name] = steps, speed.prefill_s(self.gpu, engine, sizes)

    def _time_transformers(self) -> None:
        self._times["transformers"] = speed.transformers_s(self.gpu, self._plan.shape, self._plan.sizes)

    def _check_link(self, name: str) -> None:
        plan = self._plan
        with links.linked(partial(links.gpu_end, plan.open_gpu, name, plan.pool_shape, 30), 8) as receiver:
            links.check_pull(receiver, [7, 0, 3], [1, 5, 2], 8)
            rate = speed.pull_bytes_per_s(self.gpu, receiver, plan.sizes)
        share = rate / self._ceilings.copy_bytes_per_s if self._ceilings else float("nan")
        is_met = share >= _HANDOFF_AIM if name == "cuda-ipc" else None
        self._report.measure(f"handoff, {name}", f"{rate / 1e9:.1f} GB/s, {share:.0%} of a device copy", is_met)

    def _report_speed(self, ceilings: speed.Ceilings) -> None:
        shape, sizes = self._plan.shape, self._plan.sizes
        for count in sizes.streams:
            floor_s = speed.decode_step_bytes(shape, count, sizes) / ceilings.read_bytes_per_s
            times = {name: steps[count] for name, (steps, _) in self._times.items()}
            self._report_rate(f"decode, {count} streams", count, times, floor_s, _DECODE_AIM)
        floor_s = speed.prefill_flops(shape, sizes.prefill) / ceilings.flops
        times = {name: prefill for name, (_, prefill) in self._times.items()}
        self._report_rate(f"prefill, {sizes.prefill} tokens", sizes.prefill, times, floor_s, _PREFILL_AIM)

    def _report_rate(self, name: str, num_tokens: int, times: dict[str, float], floor_s: float, aim: float) -> None:
        rates = ", ".join(f"{who} {num_tokens / elapsed_s:.0f}" for who, elapsed_s in times.items())
        share = floor_s / times["ours"]
        self._report.measure(name, f"{share:.0%} of the ceiling; tokens/s: {rates}", share >= aim)
        if "cuBLAS" in times:
            cost = times["ours"] / times["cuBLAS"] - 1
            self._report.measure(f"{name}: cost of reproducibility", f"{cost:.0%}", cost < _REPRODUCIBILITY_AIM)
