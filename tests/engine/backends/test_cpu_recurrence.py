"""The recurrence against the plain torch backend, and against itself however its tokens are cut into rows."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.backends.parts import Recurrence
from ekiden_engine.cache.specs import MAX_LAG, MAX_TAPS, StateSpec
from tests.engine.backends.test_cpu_kernels import REFERENCE, batch, ints, seeds


@pytest.fixture(scope="module")
def ops():
    return CpuOps(3)


def recur(backend, x, recurrence, runs):
    """The outputs of the runs (start, end, settled, last end that counts), of which later ones may go back."""
    placement = backend.place([recurrence.spec] * 2)
    cache = backend.allocate_kv(placement, placement.layout.num_state_blocks)
    cache.blocks.fill_(255)
    y = torch.zeros(len(x), recurrence.spec.num_heads * recurrence.spec.value_dim)
    for start, end, settled, accepted in runs:
        row = batch([0] * (end - start), start, list(reversed(range(cache.pool.num_blocks))))
        row = replace(row, state_starts=ints([0]), run_ends=ints([end - start]), settled=ints([settled]))
        inputs = torch.cat([x[start:accepted], torch.randn(end - accepted, x.shape[1])])
        y[start:accepted] = backend.recur(backend.matrix(inputs), cache.layers[1], row, recurrence)[: accepted - start]
    return y


@settings(max_examples=30)
@given(
    seeds,
    st.sampled_from([(StateSpec(2, 128, 128), 1), (StateSpec(6, 20, 12), 2), (StateSpec(3, 7, 80), 3)]),
    st.booleans(),
    st.sets(st.integers(1, 150), min_size=1, max_size=8),
)
def test_it_matches_torch_and_has_the_same_bits_in_any_rows(ops, seed, shape, is_mamba, ends):
    torch.manual_seed(seed)
    (spec, num_key_heads), length = shape, max(ends)
    channels = 2 * num_key_heads * spec.key_dim + spec.num_heads * spec.value_dim
    rates, biases, skips = torch.rand(3, spec.num_heads)
    taps = torch.randn(MAX_TAPS, channels) / 2, torch.randn(channels) / 2
    recurrence = Recurrence(spec, num_key_heads, *taps, rates / 9, biases, skips if is_mamba else None)
    x = torch.randn(length, channels + spec.num_heads * (1 if is_mamba else 2)).half().float()
    at_once = [(0, length, length - 1, length)]
    whole, expected = recur(ops, x, recurrence, at_once), recur(REFERENCE, x, recurrence, at_once)
    torch.testing.assert_close(whole, expected, atol=1e-5 * float(expected.abs().max()), rtol=1e-4)

    chunks = [(start, end, (end - 1) // 16 * 16, end) for start, end in itertools.pairwise(sorted({0, *ends}))]
    repeated_decodes = [(at, at + 1, max(0, at - 1), at + 1) for at in range(length) for _ in range(2)]
    starts = range(0, length, 1 + seed % MAX_LAG)
    verifications = [(at, at + MAX_LAG, at, min(length, at + starts.step)) for at in starts]
    for runs in (chunks, repeated_decodes, verifications):
        assert torch.equal(recur(ops, x, recurrence, runs), whole)
