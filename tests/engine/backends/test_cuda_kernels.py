"""The self-test's checks, at sizes that fill no tile exactly, and the packing of weights, which they take on trust."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from ekiden_engine.backends.cuda import tiles
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test import attention, rowwise, sampling, weights
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial
from ekiden_engine.backends.ops import Experts, Heads, Norm
from ekiden_engine.weight import Weight
from gpu_checks.no_gpu import TARGETS, MetaGpu
from tests.support.gpu import only_without_gpu, open_gpu

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(scope="module")
def gpu():
    return open_gpu()


def new_trial(gpu, dtype, reproducible=True):
    torch.manual_seed(0)
    ops = CudaOps(gpu, reproducible)
    ops.prepare_linear(Weight(torch.zeros(1, 1, dtype=dtype)))  # The first weight sets the type.
    return Trial(ops, max_tokens=150, num_runs=1, tries_every_tile=True)


def like(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def assert_close(actual, expected, steps=2):
    tolerance = steps * max(torch.finfo(actual.dtype).eps, 1e-4)
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=tolerance, atol=tolerance)


@each_dtype
@pytest.mark.parametrize("reproducible", [True, False])
def test_matmul_gate_and_embedding(gpu, dtype, reproducible):
    trial = new_trial(gpu, dtype, reproducible)
    x, biases = torch.randn(150, 200).to(dtype), torch.randn(2, 270).to(dtype).float()
    matrices, ops = (torch.randn(2, 270, 200) * 200**-0.5).to(dtype), trial.ops

    def layers(backend):
        gated = backend.prepare_gated_linear(*map(Weight, matrices), tuple(biases))
        return [
            backend.prepare_linear(Weight(matrices[0])),
            backend.prepare_linear(Weight(matrices[1]), biases[1]),
            gated,
        ]

    for layer, plain in zip(layers(ops), layers(REFERENCE), strict=True):
        assert_close(ops.linear(ops.upload(x), layer), REFERENCE.linear(x.float(), plain), 2 if reproducible else 6)
        weights.check_matmul(trial, x, layer, dtype)
    head = layers(ops)[0]
    if reproducible:
        assert_close(ops.logits(ops.upload(x), head), x.float() @ matrices[0].float().T)
    weights.check_embed(trial, head, None)


@each_dtype
@pytest.mark.parametrize(("width", "has_update"), [(72, False), (1100, True), (4096, True)])
def test_norm(gpu, dtype, width, has_update):
    trial, update = new_trial(gpu, dtype), like(1, width, dtype=dtype)
    norm = trial.to_gpu(Norm(torch.rand(width), 1e-5))
    rowwise.check_add_norm(trial, like(1, width), update if has_update else None, norm)
    rowwise.check_mix_rows(trial, update, update, None, replaces=True)


@pytest.mark.parametrize(
    ("heads", "window", "dtype", "capability"),
    [
        (Heads(6, 2, 64), None, torch.bfloat16, 90),
        (Heads(4, 1, 128), 70, torch.bfloat16, 89),
        (Heads(4, 1, 128), 70, torch.float16, 90),
        (Heads(2, 1, 256), 300, torch.bfloat16, 89),
        (Heads(7, 1, 96), 300, torch.bfloat16, 89),
    ],
    ids=str,
)
def test_rotary_and_attention_as_prefill_decode_and_verification(gpu, heads, window, dtype, capability, monkeypatch):
    trial, kv = new_trial(gpu, dtype), like(heads.num_kv, 1, 16, 2 * heads.dim, dtype=dtype)
    monkeypatch.setattr(gpu, "limits", gpu.limits._replace(capability=capability))
    norms = tuple(trial.to_gpu(Norm(torch.rand(heads.dim) + 0.5, 1e-6)) for _ in "qk") if window else None
    qkv = like(1, (heads.num_query + 2 * heads.num_kv) * heads.dim, dtype=dtype)
    attention.check_rotate_and_cache(trial, qkv, kv, None, heads, None, norms)
    attention.check_attention(trial, like(1, heads.num_query * heads.dim, dtype=dtype), kv, None, heads, window)


@pytest.mark.parametrize("vocab_size", [301, 5000])
def test_sampling_and_logprobs(gpu, vocab_size):
    trial = new_trial(gpu, torch.bfloat16)
    sampling.check_sample(trial, like(1, vocab_size), None)
    sampling.check_score(trial, like(1, vocab_size), None, None, 1)


def test_int8_activations_layer_norm_and_unmasked_attention(gpu):
    trial = new_trial(gpu, dtype := torch.float16)
    x, weight, bias, ops = (
        torch.randn(37, 96).to(dtype),
        (torch.randn(96, 96) / 10).to(dtype),
        torch.randn(96),
        trial.ops,
    )

    def layers(backend):
        gated = backend.prepare_gated_linear(int8(weight), int8(weight.flip(0)), None, "gelu_tanh")
        return [backend.prepare_linear(int8(weight), bias, "gelu"), gated]

    for layer, plain in zip(layers(ops), layers(REFERENCE), strict=True):
        assert_close(ops.linear(ops.upload(x), layer), REFERENCE.linear(x.float(), plain), steps=4)
        weights.check_matmul(trial, x, layer, dtype)
    weights.check_embed(trial, layers(ops)[0], None, 3)
    rowwise.check_mix_rows(trial, like(1, 96), x, None, replaces=False)
    rowwise.check_add_norm(trial, like(1, 96), x, trial.to_gpu(Norm(bias.abs(), 1e-5, bias, replaces_residual=True)))
    kv, queries = like(1, 1, 16, 32, dtype=dtype), like(1, 32, dtype=dtype)
    attention.check_attention(trial, queries, kv, None, Heads(2, 1, 16), None, causal=False)


def int8(values):
    return Weight(values).round_to_int8()


def test_experts(gpu):
    """Two experts always tie, and one has more rows than a tile."""
    trial = new_trial(gpu, dtype := torch.float16)
    # In eighths, so that the router's sums are exact in any order.
    x, router = ((8 * torch.randn(count, 40)).round().to(dtype) / 8 for count in (90, 3))
    gate, up, down = ((torch.randn(5, *shape) / 6).to(dtype) for shape in ((24, 40), (24, 40), (40, 24)))

    def experts(backend):
        layers = backend.prepare_gated_linear(int8(gate), int8(up)), backend.prepare_linear(int8(down))
        return Experts(backend.prepare_linear(Weight(router[[0, 1, 1, 2, 2]] / 8)), *layers, 3, True)

    ours, plain = (each.mix_experts(each.matrix(x), experts(each)) for each in (trial.ops, REFERENCE))
    assert_close(ours, plain, steps=4)
    trial.max_tokens = 20
    weights.check_experts(trial, x, experts(trial.ops))


@pytest.mark.parametrize(
    ("sm", "num_rows", "num_columns", "expected"),
    [
        (89, 4096, 28672, ("128x256", 3)),  # Two buffers of 48 KiB.
        (80, 64, 4096, ("64x32", 7)),  # 128 programs on 108 SMs, so two must fit each.
        (80, 64, 28672, ("64x128", 3)),  # 224 programs, so three must.
        (90, 64, 4096, ("64x32", 8)),
        (90, 4096, 28672, ("128x256", 4)),
    ],
)
def test_stages_fill_shared_memory_and_leave_a_decode_one_wave(sm, num_rows, num_columns, expected):
    tile = tiles.choose_tile(num_rows, num_columns, MetaGpu(sm).limits, tiles.TILES)
    assert (tile.name, tile.num_stages) == expected


@given(
    st.sampled_from([80, 86, 89, 90, 100, 120]),
    st.integers(1, 128),
    st.integers(1, 1000),
    st.sets(st.sampled_from(tiles.TILES), min_size=1),
)
def test_any_choice_of_tile_is_allowed_and_has_two_buffers_that_fit(sm, row_tiles, column_tiles, allowed):
    limits, allowed = tiles.Limits(sm, TARGETS[sm][0], TARGETS[sm][1] << 10), tuple(sorted(allowed, reverse=True))
    tile = tiles.choose_tile(64 * row_tiles, 256 * column_tiles, limits, allowed)
    num_buffers = tile.num_stages - (sm not in (90, 100))
    assert tile.name in [each.name for each in allowed]
    assert 2 <= num_buffers <= limits.shared_bytes // (128 * (tile.rows + tile.columns))


@only_without_gpu
def test_the_interpreter_catches_an_access_out_of_bounds(gpu):
    @triton.jit
    def fill(target):
        tl.store(target + tl.arange(0, 8), 1.0)

    fill[(1,)](torch.empty(8))
    with pytest.raises(Exception, match="out of bounds"):
        fill[(1,)](torch.empty(9)[:7])
