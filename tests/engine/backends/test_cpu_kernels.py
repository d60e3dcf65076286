"""Each kernel against the plain torch backend, at sizes that fill no vector or tile exactly."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.backends.ops import Sampling
from ekiden_engine.backends.parts import Heads, Norm, Rotation
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.weight import Weight

REFERENCE = ReferenceOps()
seeds = st.integers(0, 2**31)


@pytest.fixture(scope="module")
def ops():
    return CpuOps(3)


def batch(token_ids, start=0, table=(), drawn=()):
    """One row."""
    count = len(token_ids)
    rows = ints([0] * count), ints([0, count]), ints([0])
    return Batch(ints(token_ids), ints(drawn), ints(range(start, start + count)), *rows, ints(table), 0, 1000)


def matrix(ops, values):
    return ops.activations.take(*values.shape).copy_(values)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@settings(max_examples=40)
@given(seeds, st.integers(1, 70), st.integers(1, 150), st.integers(1, 100), st.booleans(), st.booleans())
def test_linear(ops, dtype, seed, num_rows, num_inputs, num_outputs, has_bias, gated):
    torch.manual_seed(seed)
    x, weights = torch.randn(num_rows, num_inputs), (torch.randn(2, num_outputs, num_inputs) / 4).to(dtype)
    biases = tuple(torch.randn(2, num_outputs)) if has_bias else None

    def prepare(backend):
        if gated:
            return backend.prepare_gated_linear(*map(Weight, weights), biases)
        return backend.prepare_linear(Weight(weights[0]), biases and biases[0])

    layer = prepare(ops)
    y = ops.linear(matrix(ops, x), layer)
    torch.testing.assert_close(y, REFERENCE.linear(x, prepare(REFERENCE)), atol=1e-4, rtol=1e-4)
    assert torch.equal(ops.linear(matrix(ops, x[-1:]), layer), y[-1:])
    if not gated:
        assert torch.equal(
            ops.embed(layer, batch([num_outputs - 1, -2, -1], drawn=[-1, num_outputs - 1])),
            weights[0, [-1, -1, 0]].float(),
        )


@given(seeds, st.integers(1, 9), st.integers(1, 200), st.booleans())
def test_norm(ops, seed, num_rows, width, has_update):
    torch.manual_seed(seed)
    expected_residual, update = torch.randn(2, num_rows, width)
    residual, norm = matrix(ops, expected_residual), Norm(torch.rand(width), 1e-5)
    y = ops.add_norm(residual, matrix(ops, update) if has_update else None, norm)
    torch.testing.assert_close(y, REFERENCE.add_norm(expected_residual, update if has_update else None, norm))
    assert torch.equal(residual, expected_residual)


def attend(backend, qkv, cuts, heads, rotation, window, table, sinks=None):
    """One sequence's attention output, computed in the chunks between `cuts`, in blocks that held NaN."""
    cache, outputs = backend.allocate_kv(backend.place([heads.kv_spec()]), len(table)), []
    cache.blocks.fill_(255)
    for start, end in itertools.pairwise(cuts):
        row = batch([0] * (end - start), start, table)
        queries = backend.rotate_and_cache(backend.matrix(qkv[start:end]), cache.layers[0], row, heads, rotation)
        outputs.append(backend.attention(queries, cache.layers[0], row, heads, window, sinks=sinks).clone())
    return torch.cat(outputs)


LATENT_HEADS = Heads(5, 1, 46, scale=0.7, latent_dim=38)


def random_qkv(heads, length):
    return torch.randn(length, (heads.num_query + heads.num_kv * (1 if heads.latent_dim else 2)) * heads.dim)


def random_rotation(heads, length, num_still_pairs=0):
    gap = (heads.dim - heads.latent_dim) // 2
    angles = torch.randn(length, gap - num_still_pairs)
    return Rotation(torch.cat([angles.cos(), angles.sin()], 1), gap, first=heads.latent_dim)


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from(
        [Heads(9, 3, 64), Heads(2, 2, 10), Heads(14, 1, 40), Heads(4, 2, 128), Heads(50, 1, 8), LATENT_HEADS]
    ),
    st.sets(st.integers(1, 600), min_size=1, max_size=5),
    st.sampled_from([None, 1, 7, 256, 300]),
    st.booleans(),
)
def test_rotary_and_attention(ops, seed, heads, ends, window, has_extras):
    torch.manual_seed(seed)
    length, sinks = max(ends), None
    qkv, rotation = random_qkv(heads, length), random_rotation(heads, length, num_still_pairs=3 * has_extras)
    if has_extras:
        norms = {f"{name}_norm": Norm(torch.rand(heads.dim), 1e-6) for name in ("query", "key", "value")}
        rotation = replace(rotation, query_scales=1 + torch.rand(length), **norms)
        rotation = replace(rotation, value_norm=None) if heads.latent_dim else rotation
        sinks = 3 * torch.randn(heads.num_query)
    setting = heads, rotation, window, torch.randperm(40).tolist(), sinks
    whole = attend(ops, qkv, [0, length], *setting)
    torch.testing.assert_close(whole, attend(REFERENCE, qkv, [0, length], *setting), atol=4e-3, rtol=2e-3)
    assert torch.equal(attend(ops, qkv, sorted({0, length - 1, *ends}), *setting), whole)


def sampling(count, vocab_size, temperature, min_p, top_p, top_k, num_edits):
    edited = torch.cat([torch.randperm(vocab_size)[:num_edits] for _ in range(count)]).int()
    return Sampling(
        logit_rows=ints([0] * count),
        settings=torch.tensor([[temperature, min_p, top_p]] * count, dtype=torch.float32),
        top_k=ints([top_k] * count),
        noise_keys=torch.randint(-(2**62), 2**62, (count,)),
        edit_ranges=ints(
            [[[index * num_edits, (index + 1) * num_edits], [0, 0], [0, num_edits], [0, 0]] for index in range(count)]
        ),
        edit_token_ids=edited,
        edits=torch.rand(len(edited), 3) * 2 + 0.1,
        mask_rows=ints([0 if num_edits and index % 2 else -1 for index in range(count)]),
        masks=torch.randint(-(2**31), 2**31, (1, -(-vocab_size // 32))).int() | 1,
    )


@given(
    seeds,
    st.integers(5, 700),
    st.sampled_from([0, 0.3, 1, 5]),
    st.sampled_from([0, 0.1, 1]),
    st.sampled_from([1, 0.9, 0.3]),
    st.sampled_from([0, 1, 10, 10000]),
    st.integers(0, 5),
)
def test_sample(ops, seed, vocab_size, temperature, min_p, top_p, top_k, num_edits):
    torch.manual_seed(seed)
    logits, how = torch.randn(1, vocab_size) * 2, sampling(8, vocab_size, temperature, min_p, top_p, top_k, num_edits)
    assert torch.equal(ops.sample(matrix(ops, logits), how), REFERENCE.sample(logits, how))


@pytest.mark.parametrize(
    ("filters", "weights"),
    [
        ((1, 0, 1, 0), [8, 4, 2, 1, 1]),
        ((0.5, 0, 1, 0), [64, 16, 4, 1, 1]),
        ((1, 0.2, 1, 0), [8, 4, 2, 0, 0]),
        ((1, 0, 0.6, 0), [8, 4, 0, 0, 0]),
        ((1, 0, 1, 3), [8, 4, 2, 0, 0]),
    ],
)
def test_samples_follow_the_filtered_distribution(ops, filters, weights):
    torch.manual_seed(0)
    logits = matrix(ops, torch.tensor([[8.0, 4, 2, 1, 1]]).log())
    shares = ops.sample(logits, sampling(20000, 5, *filters, 0)).bincount(minlength=5) / 20000
    torch.testing.assert_close(shares, torch.tensor(weights) / sum(weights), atol=0.012, rtol=0)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_logits_that_are_not_finite_give_no_token(ops, bad):
    assert ops.sample(matrix(ops, torch.tensor([[0, bad, 1]])), sampling(1, 3, 0, 0, 1, 0, 0)).tolist() == [-1]


@given(seeds, st.integers(20, 700), st.integers(0, 20))
def test_score(ops, seed, vocab_size, k):
    torch.manual_seed(seed)
    logits = (torch.randn(3, vocab_size) * 8).round()  # Rounded, so that there are ties.
    query = ints([2, 0, 0]), torch.randint(vocab_size, (3,)).int(), k
    torch.testing.assert_close(vars(ops.score(matrix(ops, logits), *query)), vars(REFERENCE.score(logits, *query)))


@settings(max_examples=40)
@given(seeds, st.integers(1, 30), st.integers(1, 150), st.integers(1, 100))
def test_linear_in_int8(ops, seed, num_rows, num_inputs, num_outputs):
    torch.manual_seed(seed)
    x, weight = torch.randn(num_rows, num_inputs), torch.randn(num_outputs, num_inputs).bfloat16()
    layer = ops.prepare_linear(Weight(weight).round_to_int8())
    y = ops.linear(matrix(ops, x), layer)
    expected = REFERENCE.linear(x, REFERENCE.prepare_linear(Weight(weight).round_to_int8()))
    torch.testing.assert_close(y, expected, atol=1e-3, rtol=1e-4)
    assert torch.equal(ops.linear(matrix(ops, x[-1:]), layer), y[-1:])
