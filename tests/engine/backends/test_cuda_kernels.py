"""The self-test's checks, at sizes that fill no tile exactly, and the packing of weights, which they take on trust."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from ekiden_engine.backends.cuda import tiles
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.pool import in_waves
from ekiden_engine.backends.cuda.self_test import attention, recurrence, rowwise, sampling, weights
from ekiden_engine.backends.cuda.self_test.batches import batch_of
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.kv_cache import LayerKv, LayerState
from ekiden_engine.backends.parts import Experts, Heads, Norm, Recurrence, Rotation, Routing
from ekiden_engine.cache.specs import KvSpec, StateSpec
from ekiden_engine.weight import Weight
from ekiden_transport.errors import StartupError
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


def kv_like(heads, dtype=torch.bfloat16, **table):
    return LayerKv(like(heads.num_kv, 1, 16, heads.kv_spec().width, dtype=dtype), **table)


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
    "norm",
    [
        Norm(None, 0, update_scale=0.22, residual_scale=0.7),
        Norm(torch.linspace(1, 2, 72), 1e-5, num_groups=3),
        Norm(torch.linspace(1, 2, 72), 1e-5, replaces_residual=True, residual_scale=3),
    ],
    ids=["no weight", "groups", "replaced"],
)
def test_norms_with_scales_and_groups(gpu, norm):
    trial = new_trial(gpu, torch.bfloat16)
    for dtype in (torch.float32, torch.bfloat16):
        rowwise.check_add_norm(trial, like(1, 72, dtype=dtype), like(1, 72, dtype=torch.bfloat16), trial.to_gpu(norm))


@pytest.mark.parametrize(("width", "multiplies"), [(1100, False), (1100, True), (1, True)])
def test_sums_and_products(gpu, width, multiplies):
    other = like(1, width, dtype=torch.bfloat16)
    rowwise.check_add_or_multiply(new_trial(gpu, torch.bfloat16), like(1, 1100), other, multiplies)


def head_norms(dim, *kinds):
    return {f"{kind}_norm": Norm(torch.linspace(0.5, 1.5 + index, dim), 1e-6) for index, kind in enumerate(kinds)}


ROTATIONS = {
    "a quarter": (Heads(15, 2, 48), Rotation(like(1, 12), 6, **head_norms(48, "query", "key"))),
    "proportional": (Heads(8, 1, 512), Rotation(like(1, 128), 256, **head_norms(512, "query", "key", "value"))),
    "latent": (Heads(5, 1, 576, latent_dim=512), Rotation(like(1, 64), 32, first=512)),
    "none": (Heads(2, 2, 24), Rotation(like(1, 0), 0, **head_norms(24, "key"))),
    "scaled queries": (Heads(2, 1, 24), Rotation(like(1, 16), 8, query_scales=like(1))),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotations_with_and_without_a_cache(gpu, name):
    trial, (heads, rotation) = new_trial(gpu, dtype := torch.bfloat16), ROTATIONS[name]
    kv, queries_width = kv_like(heads, window_table=1, num_window_tables=3), heads.num_query * heads.dim
    qkv = like(1, queries_width + heads.num_kv * heads.kv_spec().width, dtype=dtype)
    attention.check_rotate_and_cache(trial, qkv, kv, None, heads, trial.to_gpu(rotation))
    attention.check_rotate_and_cache(trial, qkv[:, :queries_width], None, None, heads, trial.to_gpu(rotation))


@pytest.mark.parametrize(
    ("heads", "window", "has_sinks"),
    [
        pytest.param(Heads(6, 2, 16, scale=4), 21, True, id="sinks"),
        pytest.param(Heads(66, 1, 24, latent_dim=16), 5, True, id="more heads than a program takes"),
        pytest.param(Heads(2, 1, 576, scale=1.7, latent_dim=144), 9, False, id="two products"),
        pytest.param(Heads(8, 1, 512), 300, False, id="512 wide", marks=pytest.mark.slow),
        pytest.param(Heads(20, 1, 576, latent_dim=512), 300, False, id="latent", marks=pytest.mark.slow),
    ],
)
def test_attention_through_a_window_table(gpu, heads, window, has_sinks):
    trial, kv = new_trial(gpu, dtype := torch.bfloat16), kv_like(heads, window_table=2, num_window_tables=5)
    sinks = trial.to_gpu(3 * torch.randn(heads.num_query)) if has_sinks else None
    queries = like(1, heads.num_query * heads.dim, dtype=dtype)
    attention.check_attention(trial, queries, kv, None, heads, window, sinks=sinks)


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
    trial, kv = new_trial(gpu, dtype), kv_like(heads, dtype)
    monkeypatch.setattr(gpu, "limits", gpu.limits._replace(capability=capability))
    norms = head_norms(heads.dim, "query", "key") if window else {}
    rotation = trial.to_gpu(Rotation(like(1, heads.dim), heads.dim // 2, **norms))
    qkv = like(1, (heads.num_query + 2 * heads.num_kv) * heads.dim, dtype=dtype)
    attention.check_rotate_and_cache(trial, qkv, kv, None, heads, rotation)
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
    kv, queries = LayerKv(like(1, 1, 16, 32, dtype=dtype)), like(1, 32, dtype=dtype)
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
        return Experts(backend.prepare_linear(Weight(router[[0, 1, 1, 2, 2]] / 8)), *layers, Routing(3, True))

    ours, plain = (each.mix_experts(each.matrix(x), experts(each)) for each in (trial.ops, REFERENCE))
    assert_close(ours, plain, steps=4)
    trial.max_tokens = 20
    weights.check_experts(trial, x, experts(trial.ops))


@pytest.mark.parametrize("is_gated", [True, False])
def test_experts_with_biases_and_a_router_that_reads_another_input(gpu, is_gated):
    trial = new_trial(gpu, dtype := torch.float16)
    x, routed, router = (torch.randn(shape).to(dtype) for shape in ((5, 40), (5, 16), (3, 16)))
    gate, up, down = ((torch.randn(3, *shape) / 6).to(dtype) for shape in ((24, 40), (24, 40), (40, 24)))
    gate_bias, up_bias, down_bias = (torch.randn(3, width) for width in (24, 24, 40))

    def experts(backend):
        first = backend.prepare_linear(Weight(up), up_bias, "relu2")
        if is_gated:
            first = backend.prepare_gated_linear(Weight(gate), Weight(up), (gate_bias, up_bias), "clamped_silu")
        layers = replace(first, limit=0.7), backend.prepare_linear(Weight(down), down_bias)
        return Experts(backend.prepare_linear(Weight(router)), *layers, Routing(2, False, is_sigmoid=True))

    ours, plain = (
        each.mix_experts(each.matrix(x), experts(each), each.matrix(routed)) for each in (trial.ops, REFERENCE)
    )
    assert_close(ours, plain, steps=8)
    trial.max_tokens = 1
    weights.check_experts(trial, x, experts(trial.ops), routed)


@pytest.mark.parametrize(
    ("num_experts", "routing"),
    [
        (5, Routing(2, False, scales=torch.linspace(1, 2, 5))),
        (30, Routing(4, True, True, like(30), num_groups=6, num_chosen_groups=2, scales=torch.full((30,), 2.5))),
        (512, Routing(22, True, True, like(512))),
    ],
    ids=["softmax", "groups", "many"],
)
@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_routing(gpu, num_experts, routing):
    trial = new_trial(gpu, torch.bfloat16)
    weights.check_route(trial, like(1, num_experts), trial.to_gpu(routing))
    # Among equals the lowest come first, and a padding row's NaN still chooses distinct experts.
    logits = torch.tensor([[0.0], [torch.nan]]).repeat(1, num_experts)
    unbiased = replace(routing, bias=None if routing.bias is None else torch.zeros(num_experts))
    choices, _ = trial.ops.route(trial.to_gpu(logits), trial.to_gpu(unbiased))
    assert choices.tolist() == [list(range(routing.num_chosen))] * 2


@pytest.mark.parametrize("reproducible", [True, False])
def test_activations_and_a_cap_that_is_given_to_a_prepared_layer(gpu, reproducible):
    trial = new_trial(gpu, dtype := torch.float16, reproducible)
    x, (gate, up), ops = torch.randn(3, 40).to(dtype), (torch.randn(2, 20, 40) / 4).to(dtype), trial.ops

    def layers(backend):
        return [
            replace(backend.prepare_linear(Weight(up)), activation="soft_cap", limit=2),
            replace(backend.prepare_gated_linear(Weight(gate), Weight(up), None, "clamped_silu"), limit=1.5),
            backend.prepare_linear(Weight(up[:1]), None, "sigmoid"),
            backend.prepare_linear(Weight(up), None, "relu2"),
        ]

    for layer, plain in zip(layers(ops), layers(REFERENCE), strict=True):
        expected = REFERENCE.linear(x.float(), plain)
        assert_close(ops.linear(ops.upload(x), layer), expected, steps=4)
        assert_close(ops.logits(ops.upload(x), layer).to(dtype), expected, steps=4)


def test_a_matmul_for_each_head(gpu):
    trial = new_trial(gpu, dtype := torch.bfloat16, reproducible=False)
    x, matrices = torch.randn(5, 3 * 72).to(dtype), (torch.randn(3, 136, 72) / 8).to(dtype)
    ours, plain = (each.prepare_linear(Weight(matrices)) for each in (trial.ops, REFERENCE))
    assert_close(trial.ops.linear_by_head(trial.to_gpu(x), ours), REFERENCE.linear_by_head(x.float(), plain))
    weights.check_linear_by_head(trial, x, ours)


@pytest.mark.parametrize(
    ("spec", "num_key_heads", "is_mamba", "dtype"),
    [(StateSpec(2, 12, 5), 1, False, torch.bfloat16), (StateSpec(2, 7, 20), 2, True, torch.float16)],
    ids=["DeltaNet", "Mamba-2"],
)
def test_recurrence_as_prefill_chunks_decodes_and_verification(gpu, spec, num_key_heads, is_mamba, dtype):
    num_channels = 2 * num_key_heads * spec.key_dim + spec.num_heads * spec.value_dim
    x = like(1, num_channels + spec.num_heads * (1 if is_mamba else 2), dtype=dtype)
    by_head = like(spec.num_heads)
    layer = Recurrence(spec, num_key_heads, like(4, num_channels), like(num_channels), by_head, by_head)
    recurrence.check_recur(new_trial(gpu, dtype), x, None, None, replace(layer, skips=by_head if is_mamba else None))


def test_padding_rows_touch_no_cache_and_give_zeros(gpu):
    trial, heads, spec = new_trial(gpu, torch.bfloat16), Heads(1, 1, 16), StateSpec(1, 16, 14)
    ops, nothing = trial.ops, ints([1 << 20] * 2)  # Any use of these is out of bounds.
    batch = batch_of([(0, -1, 0)] * 2, nothing[None, :1])
    batch = trial.to_gpu(replace(batch, state_starts=nothing, run_ends=batch.row_starts[:-1], settled=nothing))
    x, blocks = ops.matrix(torch.ones(2, 48)), ops.upload(torch.zeros(1, 1, ops.head_bytes(spec), dtype=torch.uint8))
    kv = LayerKv(blocks.view(torch.bfloat16)[..., :512].view(1, 1, 16, 32))
    layer = trial.to_gpu(Recurrence(spec, 1, torch.ones(4, 46), torch.ones(46), torch.ones(1), torch.ones(1)))
    queries = ops.rotate_and_cache(x, kv, batch, heads, trial.to_gpu(Rotation(torch.ones(1, 16), 8)))
    for each in (batch, replace(batch, num_decodes=0)):
        assert not ops.attention(queries, kv, each, heads, None, sinks=layer.step_bias).any()
    assert not ops.recur(x, LayerState(blocks, 0), batch, layer).any()
    assert not blocks.any()


@pytest.mark.parametrize("spec", [KvSpec(1, 640), KvSpec(1, 33, latent_dim=16), StateSpec(1, 128, 129)], ids=str)
def test_heads_that_the_kernels_cannot_take_are_refused(gpu, spec):
    with pytest.raises(StartupError, match=r"the GPU kernels take .*; use --device cpu"):
        CudaOps(gpu).place([KvSpec(1, 64), spec])


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_copies_in_waves_have_the_effect_of_copies_in_order(pairs):
    expected, blocks = list(range(6)), list(range(6))
    for source, target in pairs:
        expected[target] = expected[source]
    for wave in in_waves(pairs):
        for source, target in reversed(wave):
            assert sum(target in pair for pair in wave) == 1
            blocks[target] = blocks[source]
    assert blocks == expected


def test_a_chain_of_states_takes_one_launch_for_each_link(gpu):
    pairs = [pair for block in range(300) for pair in ((block, 300 + block), (300 + block, 600 + block))]
    assert len(in_waves(pairs)) == 2
    rowwise.check_copy_blocks(new_trial(gpu, torch.bfloat16), 2, 1, 8256)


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
