"""The self-test catches planted faults, and takes the fallback that suits each, or refuses and names the kernel."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import triton

from ekiden_engine.backends.cuda.fallbacks import RestartNeededError
from ekiden_engine.backends.cuda.launcher import KernelError
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test.batches import batch_of
from ekiden_engine.backends.cuda.self_test.ops import CHECKS, SelfTestingOps
from ekiden_engine.backends.cuda.self_test.trial import ints
from ekiden_engine.backends.kv_cache import LayerKv, LayerState
from ekiden_engine.backends.parts import Heads, Norm, Recurrence
from ekiden_engine.cache.specs import StateSpec
from ekiden_engine.runner.captured_steps import CapturedSteps
from ekiden_engine.weight import Weight
from ekiden_transport.errors import StartupError
from gpu_checks import engines
from gpu_checks.models import random_engine
from gpu_checks.shapes import llama
from tests.support import faults
from tests.support.gpu import only_without_gpu, open_gpu

pytestmark = only_without_gpu

SHAPE = llama(128, 96, 1, 2, 1, vocab=256)
SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 80, "max_model_len": 64, "kv_tokens": 256}


def new_ops(num_runs=1, **options):
    ops = SelfTestingOps(open_gpu(), **options)
    ops.num_runs = num_runs
    return ops


def try_matmul(ops):
    """With two SMs, these sizes choose the tiles 64x128, 128x128 and 128x256."""
    layer = ops.prepare_linear(Weight(torch.randn(256, 128, generator=torch.Generator().manual_seed(0))))
    ops.self_test(lambda: ops.linear(ops.matrix(torch.zeros(1, 128)), layer), 200)
    return ops.fallbacks


def try_attention(ops):
    queries, kv = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((1, 128), (1, 1, 16, 128)))
    batch = batch_of([(0, 0, 1)], ints([0])[None])
    ops.self_test(lambda: ops.attention(queries, LayerKv(kv), batch, Heads(2, 1, 64), None), 9)
    return ops.fallbacks


def try_norm(ops):
    ops.self_test(lambda: ops.add_norm(torch.zeros(1, 8), None, Norm(torch.ones(8), 1e-5)), 1)


def test_a_sound_gpu_needs_no_fallback():
    assert try_matmul(new_ops(num_runs=2)) == frozenset()


@pytest.mark.parametrize("fault", [faults.wrong_tile, faults.tile_with_other_sums])
def test_a_faulty_tile_is_dropped(fault, caplog):
    with fault(columns=256):
        assert try_matmul(new_ops()) == {"no-tile-128x256"}
    assert "the kernel matmul (128 by 256, tile 128x256)" in caplog.text


def test_a_tile_that_does_not_compile_is_dropped(caplog):
    def spoil(arguments, run):
        return run(activation=None, weights=None) if arguments["columns_per_tile"] == 256 else run()

    with faults.on_launch("matmul", spoil):
        assert try_matmul(new_ops()) == {"no-tile-128x256"}
    assert "could not run (matmul: " in caplog.text


def test_a_race_turns_off_the_pipeline():
    launches = itertools.count()

    def spoil(arguments, run):
        run()
        if arguments["num_stages"] > 1 and next(launches) % 2:
            arguments["y"][-1, -1] += 1

    with faults.on_launch("matmul", spoil):
        assert try_matmul(new_ops(num_runs=2)) == {"no-pipelining"}


def test_tiles_are_taken_back_if_the_pipeline_was_to_blame():
    with faults.on_launch("matmul", lambda arguments, run: arguments["num_stages"] == 1 and run()):
        assert try_matmul(new_ops()) == {"no-pipelining"}


def test_a_fused_multiply_add_in_the_prefill_gives_up_the_split(caplog):
    """Its rounded outputs are all the same, so only the float32 bits show it."""
    short = frozenset({"no-tall-attention"})
    with faults.fused_attention():
        with mock.patch("ekiden_engine.backends.cuda.self_test.trial.Trial.float32_bits", lambda self, y, _: y):
            assert try_attention(new_ops(fallbacks=short)) == short
        assert try_attention(new_ops(fallbacks=short)) == short | {"no-split-attention"}
    assert "other bits in a decode or a verification than in a prefill" in caplog.text


def test_bits_that_no_fallback_mends_are_refused_unless_the_promise_is_given_up():
    with faults.fused_attention(lambda arguments: len(arguments["positions"]) > 60):
        with pytest.raises(
            StartupError, match=r"kernel attention gives other bits in another chunk.*--no-reproducible"
        ):
            try_attention(new_ops(fallbacks=frozenset({"no-pipelining", "no-tall-attention"})))
        assert try_attention(new_ops(reproducible=False)) == frozenset()


def test_a_wrong_kernel_with_no_other_variant_is_refused_by_name():
    with faults.on_launch("add_norm", lambda arguments, run: run(eps=1.0)), pytest.raises(StartupError) as raised:
        try_norm(new_ops())
    assert "the kernel add_norm differs from torch" in str(raised.value)
    assert "--no-reproducible" not in str(raised.value)


def test_a_recurrence_that_keeps_a_rejected_draft_is_refused():
    def settle_at_the_end(arguments, run):
        run(settled=arguments["positions"][arguments["run_ends"] - 1])

    ops, spec = new_ops(fallbacks=frozenset({"no-pipelining"})), StateSpec(1, 4, 4)
    state = LayerState(torch.zeros(1, 1, ops.head_bytes(spec), dtype=torch.uint8), 0)
    layer = Recurrence(spec, 1, torch.ones(4, 12), torch.ones(12), torch.ones(1), torch.ones(1))
    x, batch = ops.matrix(torch.zeros(1, 14)), batch_of([(0, 0, 1)], ints([0])[None])
    with faults.on_launch("recur", settle_at_the_end), pytest.raises(StartupError, match=r"recur .* rejected drafts"):
        ops.self_test(lambda: ops.recur(x, state, batch, layer), 1)


def test_a_lack_of_memory_is_not_blamed_on_a_kernel():
    spoil, ops = mock.Mock(side_effect=RuntimeError("Triton Error [CUDA]: out of memory")), new_ops()
    with faults.on_launch("matmul", spoil), pytest.raises(torch.OutOfMemoryError):
        try_matmul(ops)
    assert not ops.fallbacks


def test_a_faulty_tall_prefill_gives_way_to_the_short_one():
    with faults.fused_attention(lambda arguments: arguments["sizes"].num_queries == 128):
        assert try_attention(new_ops()) == {"no-tall-attention"}


def test_an_illegal_access_asks_for_a_new_process():
    ops = new_ops(fallbacks=frozenset({"no-graphs"}))
    with faults.crashing_tile(ops.gpu, columns=256), pytest.raises(RestartNeededError) as raised:
        try_matmul(ops)
    assert str(raised.value).endswith("start it again with --gpu-fallbacks no-graphs,no-tile-128x256")


def test_a_kernel_runs_only_once_it_has_an_entry(monkeypatch):
    @triton.jit
    def newcomer(x):
        pass

    monkeypatch.setattr(CudaOps, "novelty", lambda self, x: self.launch(newcomer, (1,), x), raising=False)
    ops, x = new_ops(), torch.zeros(1, 2)
    ops.self_test(lambda: ops.novelty(x), 1)
    with pytest.raises(KernelError, match="newcomer: the self-test has no check"):
        ops.novelty(x)

    checked = []
    monkeypatch.setitem(CHECKS, "novelty", lambda trial, x: checked.append(trial.ops.novelty(x)))
    ops = new_ops()
    ops.self_test(lambda: [ops.novelty(torch.zeros(rows, 2)) for rows in (1, 5)], 1)
    ops.novelty(x)
    assert len(checked) == 1


def stale_graph_input(field):
    """The graph reads a copy of one of its inputs, as it was at the capture."""

    def capture(self, size):
        batch = self._inputs.buffer.batch(size)
        batch = dataclasses.replace(batch, **{field: getattr(batch, field).clone()})
        return self._ops.capture(lambda: self._model.forward(batch, self._kv))

    real = CapturedSteps._capture
    return mock.patch.object(
        CapturedSteps, "_capture", lambda self, size: (capture if self.sizes else real)(self, size)
    )


@pytest.mark.parametrize("field", ["token_ids", "drawn", "positions", "table_starts", "block_ids"])
def test_a_stale_graph_input_gives_up_graphs(field, caplog):
    with (
        stale_graph_input(field),
        mock.patch.object(CudaOps, "decode_sizes", lambda ops, most: [] if ops.fallbacks else [most]),
    ):
        engine = random_engine(SHAPE, CudaOps(open_gpu()), **SMALL)
    assert engine.info.fingerprint["gpu_fallbacks"] == "no-graphs"
    assert "differs from eager launches" in caplog.text


def test_a_capture_that_raises_asks_for_a_new_process_without_graphs():
    ops = CudaOps(open_gpu())
    ops.gpu.cuda.graph = mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing\nMore"))
    with pytest.raises(RestartNeededError, match=r"stream is capturing\); start it again with .* no-graphs$"):
        random_engine(SHAPE, ops, **SMALL)


@pytest.mark.slow
def test_an_engine_with_three_faults_serves_the_answers_of_a_sound_one():
    requests = engines.subjects(SHAPE["vocab_size"], 20, 3)
    sound = random_engine(SHAPE, CudaOps(open_gpu()), **SMALL)
    assert sound.info.fingerprint["gpu_fallbacks"] == "none"
    expected = engines.run_alone(sound, requests)
    with faults.wrong_tile(columns=128), faults.fused_attention(), stale_graph_input("token_ids"):
        engine = random_engine(SHAPE, new_ops(), **SMALL)
        taken = "no-graphs,no-split-attention,no-tall-attention,no-tile-128x128,no-tile-64x128"
        assert engine.info.fingerprint["gpu_fallbacks"] == taken
        assert engines.run_alone(engine, requests) == expected
