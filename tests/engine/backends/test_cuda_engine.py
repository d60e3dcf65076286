"""The real engine on the Triton kernels, with graphs, padding and the host one step ahead."""

from unittest import mock

import pytest
import torch
import triton
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.pool import CudaPool
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.config import EngineConfig
from ekiden_engine.loading import open_backend
from ekiden_engine.runner import warm_up
from ekiden_engine.runner.runner import Runner
from ekiden_engine.weight import Weight
from ekiden_transport.errors import StartupError
from ekiden_transport.protocol.messages import PrepRecv, RemoteSend
from gpu_checks.quantized import random_weight
from tests.support.engines import Collector, answer, make_engine, random_tokens, request, run
from tests.support.gpu import only_without_gpu, open_gpu
from tests.support.models import save_random_model
from tests.support.network import Network

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 256, "kv_tokens": 256}


@pytest.fixture(autouse=True)
def _skip_the_graph_check(monkeypatch):
    """It is slow in the interpreter, and has tests of its own."""
    monkeypatch.setattr(warm_up, "find_wrong_graph", lambda *_: None)


def gpu_engine(folder, peers=None, gpu=None, **options):
    return make_engine(folder, CudaOps(gpu or open_gpu()), peers, **SMALL | options)


def test_a_checkpoint_matches_the_reference_backend(tmp_path):
    options = {"family": "Qwen3", "head_dim": 32, "attention_bias": True}
    folder, prompt = save_random_model(tmp_path, dtype=torch.float16, **options), random_tokens(0, 40)
    ours, plain = (
        answer(engine, prompt, max_tokens=3, temperature=0, logprobs=0, prompt_logprobs=0)
        for engine in (
            gpu_engine(folder, gpu=open_gpu(rehearses=True), max_num_seqs=1),
            make_engine(folder, ReferenceOps()),
        )
    )
    assert ours.token_ids == plain.token_ids
    expected = [each.logprob for each in plain.prompt_logprobs + plain.logprobs]
    assert [each.logprob for each in ours.prompt_logprobs + ours.logprobs] == pytest.approx(expected, abs=0.02)


@only_without_gpu
def test_padded_graphs_a_late_stream_stops_aborts_and_preemption_change_nothing(tiny_folder):
    from tests.support.fake_cuda import CUDAGraph

    engine = gpu_engine(tiny_folder, gpu=(gpu := open_gpu()), kv_tokens=64, enable_prefix_caching=False)
    requests = [
        request(str(i), random_tokens(i, 13), max_tokens=6, seed=i, logprobs=1, ignore_eos=True) for i in range(3)
    ]
    alone = {key: value for each in requests for key, value in run(engine, each).items()}
    stop = alone["1", 0].token_ids[4]
    requests[1] = replace(requests[1], sampling=replace(requests[1].sampling, stop_token_ids=(stop,)))

    engine.on_outputs, num_replays = (collector := Collector()), CUDAGraph.num_replays
    for each in (*requests, request("aborted", [5])):
        engine.add(each)
    with gpu.running_late():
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
def test_blocks_are_offered_only_once_a_late_stream_has_written_them(tiny_folder):
    network, subject = Network(), request("r", random_tokens(0, 35), max_tokens=1, seed=1, logprobs=1)
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "kv_link": "tcp"}
    prefill = gpu_engine(tiny_folder, network.peers("p"), gpu := open_gpu(), **options)
    decode = gpu_engine(tiny_folder, network.peers("d"), **options)
    network.engines, expected = {"p": prefill, "d": decode}, run(decode, subject)
    decode.reset()
    decode.on_outputs = seen = Collector()
    decode.add(PrepRecv(subject, -1))
    prefill.add(RemoteSend(subject, 0, -1, seen.reservations["r"].ticket))
    while not prefill.is_empty():
        with gpu.running_late():
            prefill.step()
        for name in "dp" * 10:
            network.deliver(name)
    decode.handoffs.start_generate("r", -1)
    while decode.step():
        pass
    assert (seen.answers, decode.metrics().handoff_tokens) == (expected, 34)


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


def test_a_decode_with_more_blocks_than_the_split_can_hold_gives_the_same_bits(tiny_folder):
    ops = CudaOps(open_gpu())
    engine, options = (
        make_engine(tiny_folder, ops, **SMALL | {"max_num_seqs": 1}),
        {"max_tokens": 2, "seed": 0, "logprobs": 0},
    )
    split = answer(engine, [5, 6], **options)
    ops.max_decode_blocks = 0
    assert answer(engine, [5, 6], **options) == split


@only_without_gpu
def test_drafts_beside_a_prompt_with_many_choices_have_room_for_their_tokens(tiny_folder):
    engine = gpu_engine(tiny_folder, speculative="ngram", num_speculative_tokens=4)
    engine.on_outputs = collector = Collector()
    engine.add(request("drafting", [7] * 12, max_tokens=30, allowed_token_ids=(7,)))
    while not engine.metrics().drafts:
        engine.step()
    engine.add(request("many", [5, 6], max_tokens=1, n=3))
    with mock.patch.object(Runner, "_run_alone") as retry:
        engine.step()
        engine.step()
    assert not retry.called
    assert len(collector.answers) == 4


@only_without_gpu
def test_no_two_lanes_share_a_stream_however_many_come_and_go():
    pool = CudaPool(open_gpu(), 1, 1, 64)
    lasting = pool.open_lane()
    assert lasting.stream not in {pool.open_lane().stream for _ in range(100)}
    lanes = [pool.open_lane() for _ in range(30)]
    assert len({lane.stream for lane in (lasting, *lanes)}) == 31
    with pytest.raises(RuntimeError, match="streams are in use"):
        pool.open_lane()


@pytest.mark.parametrize(
    ("flag", "table", "expected"),
    [
        ("auto", Weight(torch.ones(1, 32, dtype=torch.float16)), torch.float16),
        ("auto", Weight(torch.ones(1, 32)), torch.bfloat16),
        ("auto", random_weight("Q4_0", 1, 32), torch.bfloat16),
        ("bfloat16", Weight(torch.ones(1, 32, dtype=torch.float16)), torch.bfloat16),
        ("float16", random_weight("Q4_0", 1, 32), torch.float16),
    ],
)
def test_the_flag_or_else_the_embedding_table_sets_the_type(flag, table, expected, monkeypatch):
    monkeypatch.setattr("ekiden_engine.backends.cuda.gpu.Gpu", mock.Mock(return_value=open_gpu()))
    monkeypatch.setattr("ekiden_engine.backends.cuda.kernel_cache.prepare_cache", lambda: None)
    ops = open_backend(EngineConfig(model="m", device="cuda", dtype=flag))
    ops.prepare_linear(table)
    assert ops.prepare_linear(Weight(torch.ones(1, 32, dtype=torch.float16))).weight.dtype == expected


def test_a_forced_type_is_in_the_fingerprint(tiny_folder):
    engine = make_engine(tiny_folder, CudaOps(open_gpu(), dtype=torch.float16), **SMALL | {"max_num_seqs": 1})
    assert engine.info.fingerprint["kv_dtype"] == "torch.float16"


def test_the_fingerprint_has_the_assemblers_version(tmp_path, monkeypatch):
    (ptxas := tmp_path / "ptxas").write_text("#!/bin/sh\necho Cuda compilation tools, release 99.1\n")
    ptxas.chmod(0o700)
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(name, str(ptxas))
    assert CudaOps(open_gpu()).name.endswith(f"-triton{triton.__version__}-ptxas99.1")


def test_int8_scales_are_divided_by_a_tensor_since_cuda_would_take_a_numbers_reciprocal():
    divisors = []

    class NoteDivisors(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "div" in op.name():
                divisors.append(args[1])
            return op(*args, **(kwargs or {}))

    with NoteDivisors():
        Weight(torch.empty(4, 4, device="meta")).round_to_int8()
    assert len(divisors) == 2
    assert all(torch.is_tensor(each) and each.is_meta for each in divisors)
