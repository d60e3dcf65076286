"""The CPU's kernels for quantized weights, in both kinds of arithmetic."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.backends.parts import Experts, Routing
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.weight import WHOLE_ROW, Weight
from tests.engine.backends.test_cpu_kernels import batch, seeds
from tests.support.weights import FORMS, random_weight

REFERENCE = ReferenceOps()
INTEGER_FORMS = [name for name in FORMS if "fp8" not in name]
# Rows, inputs and outputs. The inputs reach into a third chunk, and may end within a run or a group.
shapes = st.tuples(st.sampled_from([1, 2, 3, 5, 14, 140]), st.integers(1, 1100), st.integers(1, 70))


@pytest.fixture(scope="module")
def in_float32():
    return CpuOps(3)


@pytest.fixture(scope="module")
def in_int8():
    return CpuOps(3, "auto")


def rounded_to_int8(x):
    runs = functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    peaks = runs.abs().amax(2, keepdim=True).clamp(min=1e-30)
    codes = (runs.double() * (torch.tensor(127.0) / peaks)).round().float()
    return (codes * (peaks / 127)).flatten(1)[:, : x.shape[1]]


def assert_close(y, expected):
    torch.testing.assert_close(y, expected, atol=2e-5 * max(1, float(expected.abs().max())), rtol=0)


def prepare(backend, weights, biases):
    if len(weights) == 2:
        return backend.prepare_gated_linear(*weights, biases)
    return backend.prepare_linear(weights[0], biases[0])


@pytest.mark.parametrize("name", FORMS)
@settings(max_examples=8)
@given(seeds, shapes, st.booleans())
def test_float32_gives_the_bits_of_the_expanded_weight(in_float32, name, seed, shape, gated):
    torch.manual_seed(seed)
    ops, (num_rows, num_inputs, num_outputs) = in_float32, shape
    weights = [random_weight(name, num_outputs, num_inputs) for _ in range(1 + gated)]
    x, biases = ops.matrix(torch.randn(num_rows, num_inputs)), tuple(torch.randn(2, num_outputs))
    y = ops.linear(x, prepare(ops, weights, biases))
    expected = ops.linear(x, prepare(ops, [Weight(each.expand()) for each in weights], biases))
    if weights[0].scales[-1].size == WHOLE_ROW:  # That scale is applied after the sum.
        assert_close(y, expected)
    else:
        assert torch.equal(y, expected)


@pytest.mark.parametrize("name", INTEGER_FORMS)
@settings(max_examples=12)
@given(seeds, shapes, st.booleans())
def test_int8_rounds_only_the_inputs_and_a_row_is_the_same_alone(in_int8, name, seed, shape, gated):
    torch.manual_seed(seed)
    ops, (num_rows, num_inputs, num_outputs) = in_int8, shape
    weights = [random_weight(name, num_outputs, num_inputs) for _ in range(1 + gated)]
    x, biases = torch.randn(num_rows, num_inputs), tuple(torch.randn(2, num_outputs))
    layer = prepare(ops, weights, biases)
    y = ops.linear(ops.matrix(x), layer)
    assert_close(y, REFERENCE.linear(rounded_to_int8(x), prepare(REFERENCE, weights, biases)))
    assert torch.equal(ops.linear(ops.matrix(x[-1:]), layer), y[-1:])


@pytest.mark.parametrize("name", INTEGER_FORMS)
def test_the_largest_products_do_not_overflow(in_int8, name):
    """Each output has one code throughout, and each input rounds to 127 or to -127."""
    weight = random_weight(name, 2 ** FORMS[name].bits, 256)
    weight.codes.view(torch.uint8).copy_(torch.arange(weight.num_outputs)[:, None])
    x = torch.tensor([[1.0], [-1.0], [2.0]]).expand(3, 256)
    assert_close(in_int8.linear(in_int8.matrix(x), in_int8.prepare_linear(weight)), x @ weight.expand().T)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_rounding_hides_no_input_that_is_not_finite_and_takes_a_row_of_zeros(in_int8, bad):
    x = torch.zeros(2, 64)
    x[0, 37] = bad
    y = in_int8.linear(in_int8.matrix(x), in_int8.prepare_linear(random_weight("q8_0", 5, 64)))
    assert y[0].isnan().all()
    assert torch.equal(y[1], torch.zeros(5))


@pytest.mark.parametrize("name", ["q6_k", "nvfp4"])
def test_embeddings_are_the_weights_own_values(in_int8, name):
    weight = random_weight(name, 45, 304)
    y = in_int8.embed(in_int8.prepare_linear(weight), batch([44, 0, 17]), 2)
    torch.testing.assert_close(y, 2 * weight.expand()[[44, 0, 17]], atol=0, rtol=0 if name == "q6_k" else 1e-6)


def test_parts_of_different_forms_give_what_they_would_alone(in_int8):
    ops = in_int8
    parts = [random_weight("q4_k", 37, 512), random_weight("q4_k", 5, 512), Weight(torch.randn(3, 512))]
    parts.append(random_weight("q6_k", 3, 512))
    x, bias = ops.matrix(torch.randn(7, 512)), torch.randn(48)
    alone = [ops.linear(x, ops.prepare_linear(*each)) for each in zip(parts, bias.split([37, 5, 3, 3]), strict=True)]
    assert torch.equal(ops.linear(x, ops.prepare_joined_linear(parts, bias)), torch.cat(alone, 1))


@pytest.mark.parametrize("name", ["q4_k", "int8_by_row"])
def test_experts(in_float32, in_int8, name):
    """Each has more rows than a task takes at once."""
    torch.manual_seed(0)
    gate, up, down = (random_weight(name, 3, *shape) for shape in ((40, 256), (40, 256), (256, 40)))
    router, x = Weight(torch.randint(-4, 5, (3, 256)) / 64), torch.randint(-4, 5, (900, 256)) / 4

    def mix(ops, x):
        layers = ops.prepare_linear(router), ops.prepare_gated_linear(gate, up), ops.prepare_linear(down)
        return ops.mix_experts(ops.matrix(x), Experts(*layers, Routing(2, True)))

    expected, y = mix(REFERENCE, x), mix(in_int8, x)
    assert_close(mix(in_float32, x), expected)
    assert (y - expected).norm() < 0.02 * expected.norm()
    assert torch.equal(mix(in_int8, x[-1:]), y[-1:])
