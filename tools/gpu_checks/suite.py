"""The order of the checks and measurements."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch

from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.engine import Engine

from . import engines, kernels, links, speed
from .models import SHAPES, RandomCheckpoint, Shape, llama, random_engine
from .report import Report

LINKS = ("cuda-ipc", "tcp", "nccl")
_DECODE_AIM, _PREFILL_AIM, _HANDOFF_AIM, _REPRODUCIBILITY_AIM = 0.85, 0.70, 0.80, 0.10


@dataclass(frozen=True)
class Plan:
    """The tests shrink all of this, to run it in the interpreter."""

    open_gpu: Callable[[int], Gpu] = Gpu
    shape: Shape = field(default_factory=lambda: SHAPES["8B"])
    small_shape: Shape = field(default_factory=lambda: llama(1024, 2816, 2, 8, 2, vocab=32000))
    options: dict[str, int] = field(default_factory=lambda: {"kv_tokens": 65536})
    prompt_len: int = 1500
    output_len: int = 24
    num_others: int = 32
    pool_shape: tuple[int, int, int] = (256, 512, 8192)  # 8,192 tokens of the 8B model: 1 GiB.
    sizes: speed.Sizes = field(default_factory=speed.Sizes)


def run_all(report: Report, plan: Plan) -> None:
    """The checks of kernels are mostly compiling, so they run side by side. Whatever is timed then runs alone."""
    groups = [(group, name) for group in (check_matmuls, check_attention, check_model) for name in kernels.DTYPES]
    with ThreadPoolExecutor(len(groups) + 1) as pool:
        pool.submit(report.isolate, "sampling", 150, check_sampling, plan)
        for group, name in groups:
            pool.submit(report.isolate, f"{group.__name__}, {name}", 150, group, plan, name)
    report.isolate("engines", 240, check_engines, plan)
    for link in LINKS:
        report.isolate(link, 60, check_link, plan, link)


def check_matmuls(report: Report, plan: Plan, name: str) -> None:
    gpu, dtype = plan.open_gpu(0), kernels.DTYPES[name]
    report.check(f"matmul, {name}", kernels.check_matmul, gpu, dtype, True, 4096)
    report.check(f"cuBLAS and gate, {name}", kernels.check_matmul, gpu, dtype, False)
    report.check(f"int8, activations and encoders, {name}", kernels.check_variants, gpu, dtype)
    report.check(f"experts, {name}", kernels.check_experts, gpu, dtype)
    report.check(f"norm, {name}", kernels.check_norm, gpu, dtype)


def check_attention(report: Report, plan: Plan, name: str) -> None:
    gpu, dtype = plan.open_gpu(0), kernels.DTYPES[name]
    for case, (heads, window) in kernels.ATTENTION_CASES.items():
        report.check(f"attention, {case}, {name}", kernels.check_attention, gpu, dtype, heads, window, 1100)


def check_sampling(report: Report, plan: Plan) -> None:
    report.check("sampling and logprobs", kernels.check_sampling, plan.open_gpu(0), plan.shape["vocab_size"])


def check_model(report: Report, plan: Plan, name: str) -> None:
    arguments = plan.open_gpu(0), plan.small_shape, kernels.DTYPES[name], plan.prompt_len
    report.check(f"a small model against the reference, {name}", engines.check_accuracy, *arguments)


def check_link(report: Report, plan: Plan, name: str) -> None:
    def check() -> None:
        with links.linked(partial(links.gpu_end, plan.open_gpu, name, plan.pool_shape, 10), 8) as receiver:
            links.check_pull(receiver, [7, 0, 3], [1, 5, 2], 8)
            rate = speed.pull_bytes_per_s(gpu := plan.open_gpu(0), receiver, plan.sizes)
        share = rate / speed.measure_ceilings(gpu, plan.sizes).copy_bytes_per_s
        is_met = share >= _HANDOFF_AIM if name == "cuda-ipc" else None
        report.measure(f"handoff, {name}", f"{rate / 1e9:.1f} GB/s, {share:.0%} of a device copy", is_met)

    report.check(f"{name} between two processes", check)


def check_engines(report: Report, plan: Plan) -> None:
    _EngineChecks(report, plan).run()


class _EngineChecks:
    def __init__(self, report: Report, plan: Plan) -> None:
        self.gpu = plan.open_gpu(0)
        self._report = report
        self._plan = plan
        self._requests = engines.subjects(plan.shape["vocab_size"], plan.prompt_len, plan.output_len)
        self._alone: engines.Answers = {}
        self._times: dict[str, tuple[dict[int, float], float]] = {}  # Decode steps by streams, and the prefill.
        self._ceilings: speed.Ceilings | None = None

    def run(self) -> None:
        steps: dict[str, Callable[[], object]] = {
            "ceilings": self._measure_ceilings,
            "engine": self._run_default_engine,
            "graphs and running ahead against eager": self._compare_eager,
            "engine with cuBLAS": lambda: self._time("cuBLAS", self._engine(CudaOps(self.gpu, reproducible=False))),
            "transformers": self._time_transformers,
        }
        for name, work in steps.items():
            self._report.check(name, work)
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
        self._report.measure("decode steps", self._time("ours", engine))
        count = self._plan.sizes.streams[0]
        step_s = speed.decode_step_s(engine, count, self._plan.sizes, temperature=0.7, top_k=50, top_p=0.9)
        self._report.measure(f"decode, {count} streams, with top-k and top-p", f"{count / step_s:.0f} tokens/s")
        return f"{engine.info.backend}, torch {torch.__version__}"

    def _compare_eager(self) -> None:
        assert engines.run_alone(self._engine(engines.EagerOps(self.gpu)), self._requests) == self._alone, "they differ"

    def _time(self, name: str, engine: Engine) -> str:
        sizes = self._plan.sizes
        steps = {count: speed.decode_step_s(engine, count, sizes) for count in sizes.streams}
        self._times[name] = steps, speed.prefill_s(self.gpu, engine, sizes)
        return ", ".join(f"{count} streams {1e3 * step_s:.2f} ms" for count, step_s in steps.items())

    def _time_transformers(self) -> None:
        self._times["transformers"] = speed.transformers_s(self.gpu, self._plan.shape, self._plan.sizes)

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
