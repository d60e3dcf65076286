"""Adapters in the Triton matmul: their values, and that nothing but a row's own adapter changes its bits."""

from dataclasses import replace

import pytest
import torch

from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test.ops import SelfTestingOps
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.cuda.tiles import Tile
from ekiden_engine.backends.parts import LowRank
from ekiden_engine.weight import Weight
from gpu_checks.quantized import random_weight
from tests.support.gpu import open_gpu

NUM_INPUTS = 640  # More than one segment.
SLOTS = [0, -1, 1, 0, 1]


def dense(*shape):
    return Weight((torch.randn(*shape, NUM_INPUTS) * NUM_INPUTS**-0.5).bfloat16())


def joined(*parts):
    return (lambda ops: ops.prepare_joined_linear(parts)), [each.num_outputs for each in parts]


def gated():
    gate, up, biases = dense(40), dense(40), tuple(torch.randn(2, 40))
    return (lambda ops: ops.prepare_gated_linear(gate, up, biases)), [40, 40]


def by_head():
    weight = dense(3, 24)
    return (lambda ops: ops.prepare_linear(weight)), [24] * 3


LAYERS = {
    "joined": lambda: joined(dense(48), dense(4), dense(24)),
    "gated": gated,
    "by head": by_head,
    "scaled by row": lambda: joined(random_weight("FP8 by row", 40, NUM_INPUTS)),
    "split": lambda: joined(random_weight("Q4_0", 40, NUM_INPUTS), random_weight("Q8_0", 24, NUM_INPUTS)),
}


def random_adapter(widths, ranks):
    def part(width, rank):
        return LowRank(torch.randn(rank, NUM_INPUTS) * NUM_INPUTS**-0.5, torch.randn(width, rank) * rank**-0.5)

    return [part(width, rank) if rank else None for width, rank in zip(widths, ranks, strict=False)]


def adapted(ops, prepare, widths, adapters, max_rank):
    """`adapters` has an entry for each slot. Each is first filled with another, which must leave no trace."""
    layer = prepare(ops)
    slots = ops.allocate_adapters(layer, widths, len(adapters), max_rank)
    for slot, parts in enumerate(adapters):
        ops.fill_adapter(slots, slot, random_adapter(widths, [max_rank] * 3))
        ops.fill_adapter(slots, slot, parts)
    return replace(layer, adapters=slots)


def multiply(ops, x, layer, slots):
    method = ops.adapted_linear_by_head if layer.num_experts > 1 else ops.adapted_linear
    return method(ops.matrix(x), layer, ops.upload(ints(slots))).cpu()


@pytest.mark.parametrize("name", LAYERS)
def test_a_row_gets_its_own_adapter_with_the_same_bits_anywhere(name):
    torch.manual_seed(0)
    ops, (prepare, widths) = CudaOps(open_gpu()), LAYERS[name]()
    first, second = random_adapter(widths, [5, 0, 24]), random_adapter(widths, [24, 24, 24])
    layer = adapted(ops, prepare, widths, [first, second], max_rank=24)
    x = torch.randn(len(SLOTS), layer.num_experts * NUM_INPUTS).bfloat16().float()
    expected = multiply(REFERENCE, x, adapted(REFERENCE, prepare, widths, [first, second], 24), SLOTS)
    Trial(ops, 1, 1).expect_close(multiply(ops, x, layer, SLOTS), expected, steps=4)

    roomier = adapted(ops, prepare, widths, [second, second, second, first], max_rank=40)
    plain = ops.linear_by_head if layer.num_experts > 1 else ops.linear
    with Trial(ops, 1, 1).showing_low_bits():
        together = multiply(ops, x, layer, SLOTS).view(torch.int16)
        assert torch.equal(multiply(ops, x[:1], roomier, [3]).view(torch.int16), together[:1])
        assert torch.equal(plain(ops.matrix(x[1:2]), layer).cpu().view(torch.int16), together[1:2])


@pytest.mark.parametrize("name", ["gated", "by head"])
def test_the_self_test_tries_every_kernel_that_adapters_need(name):
    ops, (prepare, widths) = SelfTestingOps(open_gpu()), LAYERS[name]()
    ops.num_runs = 1
    layer = adapted(ops, prepare, widths, [random_adapter(widths, [8, 8, 8])], max_rank=8)
    x = torch.randn(2, layer.num_experts * NUM_INPUTS)
    ops.self_test(lambda: multiply(ops, x, layer, [-1, -1]), max_tokens=1)
    assert not ops.fallbacks
    assert multiply(ops, x, layer, [0, -1]).isfinite().all()


def test_a_swapped_tile_adds_the_same_delta():
    ops, (prepare, widths) = CudaOps(open_gpu()), gated()
    layer = adapted(ops, prepare, widths, [random_adapter(widths, [8, 8])], max_rank=8)
    x = torch.randn(2, NUM_INPUTS)
    plain = multiply(ops, x, layer, [0, -1])
    ops.tiles.tuned[layer.kind] = {16: Tile(16, 64, 4, 2, 128, True)}
    assert torch.equal(multiply(ops, x, layer, [0, -1]), plain)


def test_an_adapter_that_overflows_float16_spoils_no_other_row():
    ops, (prepare, widths) = CudaOps(open_gpu(), dtype=torch.float16), joined(dense(24))
    layer = adapted(ops, prepare, widths, [[LowRank(torch.ones(1, NUM_INPUTS) * 1e6, torch.ones(24, 1) * 1e6)]], 1)
    x = torch.randn(2, NUM_INPUTS)
    assert torch.equal(multiply(ops, x, layer, [0, -1])[1], ops.linear(ops.matrix(x), layer).cpu()[1])
