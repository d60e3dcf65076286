"""The kernels with bfloat16 dot products. test_other_cpus.py runs these, on real or emulated instructions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.backends.cpu.target import HAS_BFLOAT16_DOT
from ekiden_engine.backends.parts import Heads
from ekiden_engine.weight import Weight
from tests.engine.backends.test_cpu_kernels import (
    LATENT_HEADS,
    REFERENCE,
    attend,
    batch,
    random_qkv,
    random_rotation,
    seeds,
)
from tests.engine.models.test_accuracy import BFLOAT16_BOUND, assert_rounding_is_within
from tests.engine.test_same_answer import CROWD, SUBJECTS, subjects_of
from tests.support.engines import make_engine, run
from tests.support.models import save_random_model

pytestmark = pytest.mark.skipif(not HAS_BFLOAT16_DOT, reason="test_other_cpus.py runs these")


@pytest.fixture(scope="module")
def ops():
    return CpuOps(3, "auto")


@settings(max_examples=40)
@given(seeds, st.integers(1, 70), st.integers(1, 150), st.integers(1, 100), st.sampled_from(["bfloat16", "float16"]))
def test_linear_rounds_only_its_inputs(ops, seed, num_rows, num_inputs, num_outputs, dtype):
    torch.manual_seed(seed)
    x, bias = torch.randn(num_rows, num_inputs), torch.randn(num_outputs)
    values = torch.randn(num_outputs, num_inputs).bfloat16().to(getattr(torch, dtype))
    layer = ops.prepare_linear(Weight(values), bias)
    y = ops.linear(ops.matrix(x), layer)
    torch.testing.assert_close(y, x.bfloat16().float() @ values.float().T + bias, atol=1e-4, rtol=1e-4)
    assert torch.equal(ops.linear(ops.matrix(x[-1:]), layer), y[-1:])
    assert torch.equal(ops.embed(layer, batch([num_outputs - 1, 0])), values[[-1, 0]].float())


def test_float16_weights_that_bfloat16_cannot_hold_keep_their_values(ops):
    x, values = torch.randn(3, 50), torch.randn(20, 50).half()
    torch.testing.assert_close(ops.linear(ops.matrix(x), ops.prepare_linear(Weight(values))), x @ values.float().T)


@settings(max_examples=30)
@given(
    seeds,
    st.sampled_from([Heads(9, 3, 64), Heads(2, 2, 10), Heads(14, 1, 40), LATENT_HEADS]),
    st.sets(st.integers(1, 600), min_size=1, max_size=5),
    st.sampled_from([None, 1, 7, 256, 300]),
)
def test_attention(ops, seed, heads, ends, window):
    torch.manual_seed(seed)
    length = max(ends)
    qkv = random_qkv(heads, length)
    setting = heads, random_rotation(heads, length), window, torch.randperm(40).tolist()
    whole = attend(ops, qkv, [0, length], *setting)
    torch.testing.assert_close(whole, attend(REFERENCE, qkv, [0, length], *setting), atol=0.03, rtol=0.01)
    assert torch.equal(attend(ops, qkv, sorted({0, length - 1, *ends}), *setting), whole)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_same_answer_alone_and_among_others(tmp_path, quantization):
    folder = save_random_model(tmp_path, "Mixtral", num_local_experts=4, sliding_window=21)
    engine = make_engine(folder, quantization=quantization, enable_prefix_caching=False)
    alone = {key: answer for each in SUBJECTS for key, answer in run(engine, each).items()}
    crowded = make_engine(folder, quantization=quantization, max_num_batched_tokens=37, threads=3)
    assert subjects_of(run(crowded, *CROWD, *SUBJECTS)) == alone
    assert engine.info.fingerprint["kv_dtype"] == "torch.bfloat16"
    assert "bfloat16" in engine.info.fingerprint["backend"]


def test_smollm_loses_little_by_rounding_its_inputs(smollm_folder):
    assert_rounding_is_within(BFLOAT16_BOUND, smollm_folder)
