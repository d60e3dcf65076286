"""Quantized weights on the Triton kernels, against their expansion by torch."""

from dataclasses import replace

import pytest
import torch

from ekiden_engine.backends.cuda import tiles
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test import weights
from ekiden_engine.backends.cuda.self_test.batches import batch_of
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.parts import Experts, Routing
from ekiden_engine.weight import DOUBLED_FP4, WHOLE_ROW, Groups, Weight, join
from gpu_checks import engines
from gpu_checks.forms import check_form
from gpu_checks.no_gpu import TARGETS, MetaGpu
from gpu_checks.quantized import random_weight
from gpu_checks.shapes import Q4_K_M, llama
from tests.support import weights as any_weights
from tests.support.gpu import only_without_gpu, open_gpu


@pytest.fixture(scope="module")
def gpu():
    return open_gpu()


def random_rows(ops, count, width):
    return ops.matrix(torch.randn(count, width, generator=torch.Generator().manual_seed(0)))


def look_up(ops, layer, token_ids):
    batch = batch_of([(0, 0, len(token_ids))], ints([0])[None], token_ids=token_ids)
    return ops.embed(layer, Trial(ops, 1, 1).to_gpu(batch)).cpu()


def assert_close(actual, expected):
    tolerance = 3 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("form", any_weights.FORMS)
def test_each_form_has_its_own_values_and_the_same_bits_alone_and_in_any_tile(gpu, form):
    """The inputs fill several words of groups, and leave the last group, word and tile short."""
    torch.manual_seed(0)
    ops, weight = CudaOps(gpu), any_weights.random_weight(form, 40, 560)
    layer, values, x = ops.prepare_linear(weight), weight.expand(), random_rows(ops, 70, 560)
    torch.testing.assert_close(look_up(ops, layer, [39, 0]), values[[39, 0]], rtol=2e-7, atol=0)
    widest, wide = (tiles.fit_stages(tiles.TILES[index], gpu.limits, layer.loads) for index in (0, 2))
    together = ops.multiply(x, layer, torch.float32, widest)
    assert torch.equal(ops.multiply(x[69:].clone(), layer, torch.float32, wide), together[69:])
    is_exact = layer.scales is not None  # Codes, and NVFP4's products, fit 16 bits.
    rounded = values if is_exact else values.to(x.dtype).float()
    torch.testing.assert_close(together.cpu(), x.cpu().float() @ rounded.T, rtol=0, atol=1e-4)


def of_every_code(codes, **fields):
    """Each row has all of the codes, and the rows have every finite scale of their type."""
    dtype = fields.pop("scale_type", torch.int8)
    scales = torch.arange(256, dtype=torch.uint8).view(dtype).view(2, 128)
    scales = torch.where(scales.float().isnan(), 0, scales.float()).to(dtype)
    return Weight(codes.repeat(2, 2048 // len(codes)), (Groups(scales, 16),), **fields)


EVERY_BYTE = torch.arange(256, dtype=torch.uint8)
EXTREMES = {
    "E4M3": of_every_code(EVERY_BYTE.masked_fill(EVERY_BYTE % 128 == 127, 0).view(torch.float8_e4m3fn)),
    "E2M1": of_every_code(EVERY_BYTE[:16], bits=4, table=DOUBLED_FP4, scale_type=torch.float8_e4m3fn),
    "int8": of_every_code(EVERY_BYTE.view(torch.int8), scale_type=torch.uint8),
    "a table": of_every_code(EVERY_BYTE[:16], bits=4, table=tuple(range(127, -129, -17))),
    "zeros": of_every_code(EVERY_BYTE, zero=Groups(EVERY_BYTE.flip(0).view(2, 128), 16)),
    "minimums by row": Weight(
        EVERY_BYTE.repeat(2, 1),
        (Groups(torch.tensor([[-0.5], [2.0]]), WHOLE_ROW),),
        minimums=(Groups(torch.tensor([[3.0], [-6e-8]]).half(), WHOLE_ROW),),
    ),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_negative_subnormal_and_extreme_numbers_are_expanded_exactly(gpu, name):
    ops, weight = CudaOps(gpu), EXTREMES[name]
    assert torch.equal(look_up(ops, ops.prepare_linear(weight), [0, 1]), weight.expand())


@pytest.mark.parametrize(
    ("form", "bits"), [("Q4_K", 4.625), ("Q4_0", 4.5), ("AWQ", 4.1875), ("Q6_K", 8.5625), ("FP8 by block", 8.25)]
)
@pytest.mark.parametrize("reproducible", [True, False])
def test_weights_stay_packed(form, bits, reproducible):
    layer = CudaOps(MetaGpu(80), reproducible).prepare_linear(random_weight(form, 256, 4096, has_values=False))
    assert 8 * (layer.weight.nbytes + layer.groups.nbytes) == bits * 256 * 4096


@pytest.mark.parametrize("form", ["Q3_K", "NVFP4", "AWQ", "FP8 by row", "IQ4_XS", "widened"])
def test_the_self_tests_checks_pass(gpu, form):
    check_form(Trial(CudaOps(gpu, dtype=torch.float16), 1, 1), random_weight(form, 20, 144))


@only_without_gpu
def test_the_self_test_notices_a_kernel_that_reads_codes_wrongly(gpu):
    from ekiden_engine.backends.cuda.self_test.trial import CheckFailedError
    from tests.support import faults

    def spoil(arguments, run):
        run(form=replace(arguments["form"], zero=7))

    with faults.on_launch("matmul", spoil), pytest.raises(CheckFailedError, match=r"quantized.*differs from torch"):
        check_form(Trial(CudaOps(gpu), 1, 1), random_weight("Q4_0", 20, 64))


@pytest.mark.parametrize("forms", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("NVFP4", "NVFP4")], ids=str)
def test_gates_and_biases(gpu, forms):
    ops, biases = CudaOps(gpu, dtype=torch.float16), tuple(torch.linspace(-1, 1, 60).view(2, 30))
    gate, up = (random_weight(form, 30, 96, seed) for seed, form in enumerate(forms))
    x = random_rows(ops, 3, 96)
    ours, plain = (each.prepare_gated_linear(gate, up, biases) for each in (ops, REFERENCE))
    assert_close(ops.linear(x, ours), REFERENCE.linear(x.cpu().float(), plain))


def test_joined_parts_of_different_forms_are_not_widened(gpu):
    ops, bias = CudaOps(gpu, reproducible=False), torch.linspace(-1, 1, 80)
    parts = [random_weight(form, 20, 96, seed) for seed, form in enumerate(["Q4_K", "Q4_K", "Q6_K"])]
    parts.append(Weight(parts[0].expand().bfloat16()))
    ours, plain = (each.prepare_joined_linear(parts, bias) for each in (ops, REFERENCE))
    assert [part.num_outputs for part in ours.parts] == [40, 20, 20]
    x = random_rows(ops, 3, 96)
    assert_close(ops.linear(x, ours), REFERENCE.linear(x.cpu().float(), plain))


@pytest.mark.parametrize("form", ["Q4_K", "NVFP4"])
def test_experts(gpu, form):
    ops = CudaOps(gpu, dtype=torch.float16)
    gate, up, down = (
        join([random_weight(form, *shape, seed=10 * part + expert) for expert in range(3)], torch.stack)
        for part, shape in enumerate([(80, 96), (80, 96), (96, 80)])
    )

    def experts(backend):
        layers = backend.prepare_gated_linear(gate, up), backend.prepare_linear(down)
        return Experts(backend.prepare_linear(Weight(torch.eye(3, 96))), *layers, Routing(2, True))

    x = random_rows(ops, 5, 96)
    assert_close(ops.mix_experts(x, experts(ops)), REFERENCE.mix_experts(x.cpu().float(), experts(REFERENCE)))
    if form == "Q4_K":
        weights.check_experts(Trial(ops, 1, 1), x, experts(ops))


def test_an_engine_in_mixed_forms_matches_the_reference_backend(gpu):
    engines.check_accuracy(gpu, llama(64, 96, 1, 2, 1, vocab=256), 10, Q4_K_M)


@pytest.mark.parametrize("sm", TARGETS)
def test_the_largest_tile_is_for_gpus_whose_instructions_read_shared_memory(sm):
    ops = CudaOps(MetaGpu(sm))
    layer = ops.prepare_linear(random_weight("Q4_K", 4096, 64, has_values=False))
    assert ops.tiles.best(4096, layer).name == ("128x256" if sm in (90, 100) else "128x128")
