"""The real engine on the Triton kernels, with graphs, padding and the host one step ahead."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from ekiden_engine import devices
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.config import EngineConfig
from ekiden_transport.errors import StartupError
from gpu_checks import speed, suite
from gpu_checks.models import llama
from gpu_checks.report import Report
from tests.support.engines import Collector, answer, make_engine, random_tokens, request, run
from tests.support.gpu import only_without_gpu, open_gpu
from tests.support.models import save_random_model
from tests.support.network import Network

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 256, "kv_tokens": 256}
TOOLS = Path(__file__).parents[2] / "tools"


def gpu_engine(folder, peers=None, **options):
    return make_engine(folder, CudaOps(open_gpu()), peers, **SMALL | options)


def test_a_checkpoint_matches_the_reference_backend(tmp_path):
    options = {"family": "Qwen3", "head_dim": 32, "attention_bias": True}
    folder, prompt = save_random_model(tmp_path, dtype=torch.float16, **options), random_tokens(0, 40)
    ours, plain = (
        answer(engine, prompt, max_tokens=3, temperature=0, logprobs=0, prompt_logprobs=0)
        for engine in (gpu_engine(folder, max_num_seqs=1), make_engine(folder, ReferenceOps()))
    )
    assert ours.token_ids == plain.token_ids
    expected = [each.logprob for each in plain.prompt_logprobs + plain.logprobs]
    assert [each.logprob for each in ours.prompt_logprobs + ours.logprobs] == pytest.approx(expected, abs=0.02)


@only_without_gpu
def test_padded_graphs_stops_aborts_and_preemption_change_nothing(tiny_folder):
    from tests.support.fake_cuda import CUDAGraph

    engine = gpu_engine(tiny_folder, kv_tokens=64, enable_prefix_caching=False)
    requests = [
        request(str(i), random_tokens(i, 13), max_tokens=6, seed=i, logprobs=1, ignore_eos=True) for i in range(3)
    ]
    alone = {key: value for each in requests for key, value in run(engine, each).items()}
    stop = alone["1", 0].token_ids[4]
    requests[1] = replace(requests[1], sampling=replace(requests[1].sampling, stop_token_ids=(stop,)))

    engine.on_outputs, num_replays = (collector := Collector()), CUDAGraph.num_replays
    for each in (*requests, request("aborted", [5])):
        engine.add(each)
    engine.step()
    engine.step()
    engine.abort("aborted")
    while engine.step():
        pass
    assert [collector.answers[id, 0] for id in "02"] == [alone[id, 0] for id in "02"]
    assert collector.answers["1", 0].logprobs == alone["1", 0].logprobs[:5]
    assert engine.metrics().preemptions > 0 == engine.metrics().held_blocks
    assert CUDAGraph.num_replays > num_replays


@only_without_gpu
def test_a_handoff_falls_back_to_host_staging_and_gives_the_same_bits(tiny_folder, caplog):
    """Within one process, IPC cannot open the handle and NCCL cannot share the GPU."""
    network, subject = Network(), request("r", random_tokens(0, 35), max_tokens=2, seed=1, logprobs=1)
    prefill, decode = (gpu_engine(tiny_folder, network.peers(name), max_num_seqs=1) for name in "pd")
    network.engines, prefill.on_outputs = {"p": prefill, "d": decode}, (sent := Collector())
    decode.on_outputs = seen = Collector()
    prefill.add(replace(subject, export_kv=True))
    while prefill.step():
        pass
    decode.add(replace(subject, kv_ticket=sent.tickets["r"]))
    while not (decode.is_empty() and prefill.is_empty()):
        network.deliver("p")
        network.deliver("d")
        decode.step()
    assert seen.answers == sent.answers
    assert (decode.metrics().prefill_tokens, list(decode.metrics().handoff_bytes)) == (1, ["tcp"])
    assert "CUDA IPC does not reach" in caplog.text


@only_without_gpu
@pytest.mark.parametrize(("free_mib", "share", "kv_mib"), [(1540, 0.9, 4), (9000, 0.5, 2)])
def test_the_pool_takes_the_measured_free_memory_within_its_share(tiny_folder, free_mib, share, kv_mib):
    # The stand-in has 1 GiB in use, and the engine keeps 1.5 GiB spare.
    ops = CudaOps(open_gpu(free_bytes=free_mib << 20, total_bytes=5124 << 20), memory_share=share)
    engine = make_engine(tiny_folder, ops, **SMALL | {"kv_tokens": None, "max_model_len": 4096, "max_num_seqs": 2})
    assert engine.info.kv_tokens == (kv_mib << 20) // (2 * 2 * 2 * 12 * 2 * 16) * 16


@only_without_gpu
def test_a_gpu_with_no_room_for_kv_is_an_error(tiny_folder):
    with pytest.raises(StartupError, match="no memory for KV"):
        make_engine(tiny_folder, CudaOps(open_gpu(free_bytes=1 << 30)), **SMALL | {"kv_tokens": None})


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_gpu_check_passes_at_a_tiny_size():
    """Accuracy, the same answer, graphs against eager, cuBLAS, the three links and every measurement."""
    shape = llama(64, 96, 1, 2, 1, vocab=256)
    sizes = speed.Sizes(
        ceiling_bytes=4096, ceiling_width=32, streams=(2,), context=3, decode_steps=1, prefill=4, repeats=1
    )
    plan = suite.Plan(
        open_gpu, shape, shape, SMALL, prompt_len=35, output_len=3, num_others=2, pool_shape=(2, 8, 64), sizes=sizes
    )
    report = Report()
    suite.check_model(report, plan, "bfloat16")
    suite.check_engines(report, plan)
    for link in suite.LINKS:
        report.isolate(link, 120, suite.check_link, plan, link)
    assert not report.has_failed, report.table()
    assert all(
        part in report.table() for part in ("decode, 2 streams", "transformers", "cost of repro", "handoff, nccl")
    )


def test_gpu_check_goes_on_past_faults_crashes_and_hangs():
    report = Report()
    report.check("fault", lambda: 1 / 0)
    report.isolate("crash", 60, getattr, "no such attribute")
    report.isolate("hang", 0, print)
    report.check("next", lambda: None)
    assert [status for _, status, _ in report.rows] == ["FAILED"] * 3 + ["ok"]
    assert report.has_failed


def test_a_decode_with_more_blocks_than_the_split_can_hold_gives_the_same_bits(tiny_folder):
    ops = CudaOps(open_gpu())
    engine, options = (
        make_engine(tiny_folder, ops, **SMALL | {"max_num_seqs": 1}),
        {"max_tokens": 2, "seed": 0, "logprobs": 0},
    )
    split = answer(engine, [5, 6], **options)
    ops.max_decode_blocks = 0
    assert answer(engine, [5, 6], **options) == split


def compiling(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=TOOLS, env=env)


@pytest.mark.parametrize("sm", [90, *(pytest.param(sm, marks=pytest.mark.slow) for sm in (80, 100))])
def test_every_variant_compiles_fits_and_is_warm_before_serving(sm):
    """This also runs the decode step under the guard against host tensors."""
    code = f"from gpu_checks.compiling import *; print(check_compiles({sm}, SHAPES['8B']))"
    assert "variants" in compiling("-c", code)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_gpu_check_compiles_each_shape():
    table = compiling("gpu_check.py", "--compile-only", "--sm", "90")
    assert all(f"| sm_90, {size} | ok |" in table for size in ("1B", "8B", "70B"))


def test_the_guard_refuses_host_tensors_and_syncs():
    from gpu_checks.compiling import MetaGpu

    x = torch.empty(2, 2, device="meta")
    for fault in (lambda: x @ torch.empty(2, 2), lambda: x.sum().item(), lambda: x[torch.tensor([0])]):
        with pytest.raises((AssertionError, RuntimeError)):
            MetaGpu(90).capture(fault)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(devices, "count_gpus", lambda: 2)
    monkeypatch.setattr(devices, "_missing_software", lambda: "")


@pytest.mark.parametrize(
    ("ids", "expected"), [(None, [("0", 0.9), ("1", 0.9)]), ("1, 0,1", [("1", 0.45), ("0", 0.9), ("1", 0.45)])]
)
def test_each_engine_gets_a_gpu_or_a_share_of_one(two_gpus, ids, expected):
    configs = devices.assign_devices(EngineConfig(model="m", device_ids=ids), len(expected))
    assert [(each.device_ids, each.gpu_memory_utilization) for each in configs] == expected
    assert {each.device for each in configs} == {"cuda"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "3 engines need as many GPUs, and there are 2; --device-ids 0,1,0"),
        ({"device_ids": "0,1"}, "each of the 3 engines"),
        ({"device_ids": "0,1,2"}, "from 0 to 1"),
        ({"kv_link": "shm"}, "for CPU engines"),
        ({"device": "cpu", "kv_link": "nccl"}, "needs GPUs"),
    ],
)
def test_a_gpu_topology_that_cannot_work_is_named(two_gpus, options, reason):
    with pytest.raises(StartupError, match=reason):
        devices.assign_devices(EngineConfig(model="m", **options), 3)


@only_without_gpu
def test_without_a_gpu_auto_is_the_cpu_and_cuda_is_an_error():
    assert devices.assign_devices(EngineConfig(model="m"), 1)[0].device == "cpu"
    with pytest.raises(StartupError, match="no NVIDIA GPU"):
        devices.assign_devices(EngineConfig(model="m", device="cuda"), 1)
