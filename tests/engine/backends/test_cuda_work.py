"""How the kernels share out their work: which programs are launched, and what each reads."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from triton.runtime import interpreter

from ekiden_engine.backends.cuda import launcher
from ekiden_engine.backends.cuda.attention.sizes import SEGMENT
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test.batches import batch_of
from ekiden_engine.backends.kv_cache import LayerKv
from ekiden_engine.backends.parts import Experts, Heads, Routing
from ekiden_engine.weight import Weight
from gpu_checks.no_gpu import TARGETS, MetaGpu
from tests.support.gpu import only_without_gpu, open_gpu

HEADS = Heads(2, 1, 16)
SLOT_VALUES = 2 * HEADS.dim


def attention_inputs(ops, spans):
    """Every sequence has the same blocks, since nothing is written."""
    generator = torch.Generator().manual_seed(0)
    num_blocks = max(end for _, _, end in spans) // 16 + 1
    cache = ops.matrix(torch.randn(1, num_blocks, 16, SLOT_VALUES, generator=generator))
    batch = batch_of(spans, torch.arange(num_blocks).int().expand(max(spans)[0] + 1, -1))
    tensors = {name: ops.upload(value) for name, value in vars(batch).items() if torch.is_tensor(value)}
    queries = ops.matrix(torch.randn(len(batch.positions), HEADS.num_query * HEADS.dim, generator=generator))
    return queries, LayerKv(cache), replace(batch, **tensors), HEADS


def positions_read(spans, num_sms, monkeypatch):
    """How many of the cache's positions each program reads."""
    ops, counts = CudaOps(open_gpu()), Counter()
    ops.gpu.limits = ops.gpu.limits._replace(num_sms=num_sms)
    inputs = attention_inputs(ops, spans)
    cache, load = inputs[1].tensor, interpreter.InterpreterBuilder.create_masked_load

    def count_load(builder, pointers, mask, *arguments, **options):
        if cache.data_ptr() <= pointers.data.min() < cache.data_ptr() + cache.nbytes:
            counts[builder.grid_idx] += mask.data.astype(bool).sum() / SLOT_VALUES
        return load(builder, pointers, mask, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(interpreter.InterpreterBuilder, "create_masked_load", count_load)
        ops.attention(*inputs, None)
    return list(counts.values())


@only_without_gpu
def test_drafts_share_one_read_of_their_sequence(monkeypatch):
    with_drafts = [(0, at, at + 1) for at in range(507, 512)]
    assert sum(positions_read(with_drafts, 2, monkeypatch)) == 512


@only_without_gpu
def test_one_long_sequence_is_shared_out_as_evenly_as_many_short_ones(monkeypatch):
    spans = [(0, 8191, 8192), *((sequence, 255, 256) for sequence in range(1, 17))]
    counts = positions_read(spans, 8, monkeypatch)
    assert sum(counts) == 8192 + 16 * 256
    assert max(counts) <= sum(counts) / len(counts) + SEGMENT


@only_without_gpu
def test_a_prefill_reads_its_context_once_for_each_128_queries(monkeypatch):
    assert positions_read([(0, 384, 512)], 2, monkeypatch) == [512, 448]


@settings(max_examples=8)
@given(
    runs=st.lists(st.tuples(st.integers(-1, 600), st.integers(1, 4)), min_size=1, max_size=4),
    window=st.none() | st.integers(1, 300),
    num_sms=st.integers(1, 5),
)
@example(runs=[(-1, 1)] * 257 + [(300, 2), (3, 1)], window=None, num_sms=2)
@example(runs=[(240, 40)], window=30, num_sms=3)
def test_any_decodes_drafts_and_padding_get_the_bits_of_the_unsplit_kernel(runs, window, num_sms):
    ops = CudaOps(open_gpu())
    ops.gpu.limits, ops.shows_low_bits = ops.gpu.limits._replace(num_sms=num_sms), True
    spans = [
        (sequence, at, at + 1)
        for sequence, (first, count) in enumerate(runs)
        for at in range(first, first + count if first >= 0 else 0)
    ]
    queries, kv, batch, heads = attention_inputs(ops, spans)
    split = ops.attention(queries, kv, batch, heads, window).view(torch.int16)
    real = [row for row, (_, at, _) in enumerate(spans) if at >= 0]
    if real:
        _, _, unsplit, _ = attention_inputs(ops, [spans[row] for row in real])
        expected = ops.attention(queries[real], kv, replace(unsplit, num_decodes=0), heads, window)
        assert torch.equal(split[real], expected.view(torch.int16))
    assert not split[batch.positions < 0].any()


def grids(monkeypatch, work):
    """The number of programs in each launch of each kernel."""
    launches = []
    monkeypatch.setattr(launcher, "launch", lambda kernel, grid, *_, **__: launches.append((kernel.__name__, grid)))
    work()
    return [(name, torch.Size(grid).numel()) for name, grid in launches]


def meta_weight(*shape):
    return Weight(torch.empty(shape, dtype=torch.bfloat16, device="meta"))


@pytest.mark.parametrize(("num_tokens", "num_row_tiles"), [(1, 8), (16, 128), (4096, 638)])
def test_experts_launch_no_more_programs_than_can_have_work_and_copy_no_tokens(num_tokens, num_row_tiles, monkeypatch):
    """Qwen3-30B-A3B's. A prefill's 32,768 rows fill 512 tiles, and each expert may leave one more part empty."""
    ops = CudaOps(MetaGpu(90))
    up = ops.prepare_gated_linear(meta_weight(128, 768, 2048), meta_weight(128, 768, 2048))
    router, down = ops.prepare_linear(meta_weight(128, 2048)), ops.prepare_linear(meta_weight(128, 2048, 768))
    x, experts = ops.gpu.empty(num_tokens, 2048, dtype=torch.bfloat16), Experts(router, up, down, Routing(8, True))
    launches = grids(monkeypatch, lambda: ops.mix_experts(x, experts))
    assert [name for name, _ in launches] == ["matmul", "route", "group", "matmul", "matmul", "combine"]
    assert [count for _, count in launches[3:5]] == [12 * num_row_tiles, 16 * num_row_tiles]


@pytest.mark.parametrize("sm", TARGETS)
@pytest.mark.parametrize("num_rows", [1, 256])
def test_a_decodes_attention_is_one_wave_whatever_the_batch(sm, num_rows, monkeypatch):
    ops, heads = CudaOps(MetaGpu(sm)), Heads(32, 8, 128)
    batch = batch_of([(row, 0, 1) for row in range(num_rows)], torch.zeros(num_rows, 8192, dtype=torch.int32))
    queries, cache = (ops.gpu.empty(*shape, dtype=torch.bfloat16) for shape in ((num_rows, 4096), (8, 1, 16, 256)))
    (_, count), _ = grids(monkeypatch, lambda: ops.attention(queries, LayerKv(cache), batch, heads, None))
    assert 0.95 < count / (2 * TARGETS[sm][0]) <= 1
