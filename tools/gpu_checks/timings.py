"""The group `timings`: decode, prefill and handoff rates, beside the GPU's measured ceilings."""

import gc
from dataclasses import replace
from functools import partial
from typing import Any

from ekiden_engine.backends.cuda.self_test.ops import SelfTestingOps
from ekiden_engine.engine import Engine

from . import links, speed
from .forms import time_form
from .models import timed_engine
from .plan import Plan, Sizes
from .quantized import FORMS
from .report import Report
from .shapes import Q4_K_M, Shape

_DECODE_AIM, _PREFILL_AIM, _HANDOFF_AIM, _REPRODUCIBILITY_AIM = 0.85, 0.70, 0.80, 0.10
_MOST_STREAMS_WITH_AN_AIM = 64
_NUM_DRAFTS = 4


def run(report: Report, plan: Plan) -> None:
    """One at a time, and the engine's own figures first."""
    report.isolate("engines", 240, time_engines, plan)
    for link in links.GPU_LINKS:
        report.isolate(link, 45, time_link, plan, link)
    report.isolate("Q4_K_M", 120, time_quantized, plan)
    report.isolate("experts", 90, time_experts, plan)
    report.isolate("hybrid", 90, time_hybrid, plan)
    report.isolate("speculation", 90, time_speculation, plan)
    report.isolate("forms", 120, time_forms, plan)
    report.isolate("transformers", 120, time_transformers, plan)


def time_engines(report: Report, plan: Plan) -> None:
    gpu, shape, sizes = plan.open_gpu(0), plan.shape, plan.sizes
    ceilings = speed.measure_ceilings(gpu, sizes)
    rates = ceilings.read_bytes_per_s / 1e9, ceilings.copy_bytes_per_s / 1e9, ceilings.flops / 1e12
    report.measure("ceilings", "{}: {:.0f} GB/s read, {:.0f} GB/s copy, {:.0f} TFLOP/s".format(gpu.name, *rates))
    gpu.cuda.empty_cache()

    def report_rate(name: str, num_tokens: int, seconds: float, floor_s: float, aim: float | None = None) -> None:
        detail = f"{_rate(num_tokens, seconds)}, {floor_s / seconds:.0%} of the ceiling"
        report.measure(name, detail, None if aim is None else floor_s / seconds >= aim)

    def time_decode(count: int, sizes: Sizes, aim: float | None) -> float:
        step_s = speed.decode_step_s(engine, count, sizes)
        floor_s = speed.decode_step_bytes(shape, count, sizes) / ceilings.read_bytes_per_s
        report_rate(_decode_name(count, sizes), count, step_s, floor_s, aim)
        return step_s

    def time_prefill(length: int, aim: float | None) -> float:
        seconds = speed.prefill_s(gpu, engine, length, sizes.repeats)
        report_rate(_prefill_name(length), length, seconds, speed.prefill_flops(shape, length) / ceilings.flops, aim)
        return seconds

    engine = _start(report, plan, shape)
    aims = {count: _DECODE_AIM if count <= _MOST_STREAMS_WITH_AN_AIM else None for count in sizes.streams}
    decodes_s = {count: time_decode(count, sizes, aim) for count, aim in aims.items()}
    prefill_s = time_prefill(sizes.prefill, _PREFILL_AIM)
    time_prefill(sizes.long_context, None)
    time_decode(1, replace(sizes, context=sizes.long_context), None)
    for count in (sizes.streams[0], sizes.streams[-1]):
        step_s = speed.decode_step_s(engine, count, sizes, temperature=0.7, top_k=50, top_p=0.9)
        report.measure(f"{_decode_name(count, sizes)}, with top-k and top-p", _rate(count, step_s))
    count = sizes.streams[len(sizes.streams) // 2]
    step_s = speed.decode_step_s(engine, count, sizes, arriving=sizes.short_prefill)
    report.measure(
        f"{_decode_name(count, sizes)}, with a prompt of {sizes.short_prefill} in each step", _rate(count, step_s)
    )

    def report_cost(name: str, ours_s: float, cublas_s: float) -> None:
        cost = ours_s / cublas_s - 1
        report.measure(f"{name}: cost of reproducibility", f"{cost:.0%}", cost < _REPRODUCIBILITY_AIM)

    del engine
    gc.collect()  # An engine has cycles, and the next one needs its memory.
    engine = _start(report, plan, shape, reproducible=False)
    for count, step_s in decodes_s.items():
        report_cost(_decode_name(count, sizes), step_s, speed.decode_step_s(engine, count, sizes))
    report_cost(_prefill_name(sizes.prefill), prefill_s, speed.prefill_s(gpu, engine, sizes.prefill, sizes.repeats))


def time_link(report: Report, plan: Plan, name: str) -> None:
    with links.linked(partial(links.gpu_end, plan.open_gpu, name, plan.pool_shape, 10), 0) as receiver:
        rate = speed.pull_bytes_per_s(gpu := plan.open_gpu(0), receiver, plan.sizes)
    share = rate / speed.measure_ceilings(gpu, plan.sizes).copy_bytes_per_s
    is_met = share >= _HANDOFF_AIM if name == "cuda-ipc" else None
    report.measure(f"handoff, {name}", f"{rate / 1e9:.1f} GB/s, {share:.0%} of a device copy", is_met)


def time_quantized(report: Report, plan: Plan) -> None:
    _time_model(report, plan, "Q4_K_M", _start(report, plan, plan.shape, forms=Q4_K_M))


def time_experts(report: Report, plan: Plan) -> None:
    _time_model(report, plan, "experts", _start(report, plan, plan.expert_shape))


def time_hybrid(report: Report, plan: Plan) -> None:
    _time_model(report, plan, "hybrid", _start(report, plan, plan.hybrid_shape))


def time_forms(report: Report, plan: Plan) -> None:
    gpu, sizes = plan.open_gpu(0), (plan.shape["intermediate_size"], plan.shape["hidden_size"])
    for form in (None, *(plan.forms or FORMS)):
        report.measure(f"one matmul, {form or 'bfloat16'}", time_form(gpu, form, *sizes, plan.sizes))


def time_speculation(report: Report, plan: Plan) -> None:
    """Only one token is allowed, so every draft is right, and each step verifies them all."""
    engine = _start(report, plan, plan.shape, speculative="ngram", num_speculative_tokens=_NUM_DRAFTS)
    step_s = speed.decode_step_s(engine, 1, plan.sizes, allowed_token_ids=(0,))
    report.measure(f"a step that verifies {_NUM_DRAFTS} drafts", f"{1e3 * step_s:.2f} ms")


def time_transformers(report: Report, plan: Plan) -> None:
    sizes = replace(plan.sizes, streams=tuple(each for each in plan.sizes.streams if each <= _MOST_STREAMS_WITH_AN_AIM))
    steps_s, prefill_s = speed.transformers_s(plan.open_gpu(0), plan.shape, sizes)
    for count, step_s in steps_s.items():
        report.measure(f"transformers, {_decode_name(count, sizes)}", _rate(count, step_s))
    report.measure(f"transformers, {_prefill_name(sizes.prefill)}", _rate(sizes.prefill, prefill_s))


def _start(report: Report, plan: Plan, shape: Shape, reproducible: bool = True, **options: Any) -> Engine:
    engine = timed_engine(shape, SelfTestingOps(plan.open_gpu(0), reproducible), **plan.options | options)
    model = f"{shape['architectures'][0]}, {shape['hidden_size']} wide, {shape['num_hidden_layers']} layers"
    report.measure("engine", f"{model}; {engine.info.backend}; fallbacks: {engine.info.fingerprint['gpu_fallbacks']}")
    return engine


def _time_model(report: Report, plan: Plan, name: str, engine: Engine) -> None:
    sizes = plan.sizes
    for count in sizes.streams:
        report.measure(f"{name}, {_decode_name(count, sizes)}", _rate(count, speed.decode_step_s(engine, count, sizes)))
    prefill_s = speed.prefill_s(plan.open_gpu(0), engine, sizes.prefill, sizes.repeats)
    report.measure(f"{name}, {_prefill_name(sizes.prefill)}", _rate(sizes.prefill, prefill_s))


def _decode_name(num_streams: int, sizes: Sizes) -> str:
    return f"decode, {num_streams} streams of {sizes.context}"


def _prefill_name(length: int) -> str:
    return f"prefill, {length} tokens"


def _rate(num_tokens: int, seconds: float) -> str:
    return f"{1e3 * seconds:.2f} ms, {num_tokens / seconds:.0f} tokens/s"
