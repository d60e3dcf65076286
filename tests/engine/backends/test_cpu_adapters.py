"""The CPU's kernels for adapters, against the reference and against themselves in other batches and slots."""

import random
from dataclasses import replace

import pytest
import torch

from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.backends.parts import LowRank
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.weight import Weight

KINDS = ["plain", "sigmoid", "gated", "joined", "two forms", "int8", "by head"]
NUM_HEADS = 3


class Case:
    """A layer of random sizes, three adapters of it, and rows that mix them with the base."""

    def __init__(self, kind, seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.kind, self.num_inputs = kind, rng.choice([1, 19, 64, 150])
        width = rng.choice([1, 13, 32, 70])
        self.widths = {"gated": [width] * 2, "by head": [width] * NUM_HEADS, "plain": [width], "sigmoid": [width]}.get(
            kind, [width, rng.randint(1, 40), rng.randint(1, 40)]
        )
        self.weights = [Weight(torch.randn(each, self.num_inputs) * self.num_inputs**-0.5) for each in self.widths]
        self.bias = torch.randn(sum(self.widths))
        self.adapters = [[self._random_part(rng, each) for each in self.widths] for _ in range(3)]
        num_rows = rng.choice([1, 5, 16, 130])
        self.x = torch.randn(num_rows, self.num_inputs * (NUM_HEADS if kind == "by head" else 1))
        self.chosen = [rng.choice([-1, 0, 0, 1, 2]) for _ in range(num_rows)]

    def _random_part(self, rng, width):
        if rng.random() < 0.2:
            return None
        rank, size = rng.choice([1, 4, 16, 17, 40]), rng.choice([1, 1e-7, 1e6])  # Beyond float16, on both sides.
        a = torch.randn(rank, self.num_inputs) * self.num_inputs**-0.5
        return LowRank(a * size, torch.randn(width, rank) * rank**-0.5 / size)

    def layer(self, ops):
        weights, bias = self.weights, self.bias
        if self.kind == "gated":
            return ops.prepare_gated_linear(*weights, bias.chunk(2))
        if self.kind == "by head":
            return ops.prepare_linear(Weight(torch.stack([each.codes for each in weights])))
        if self.kind in ("plain", "sigmoid"):
            return ops.prepare_linear(*weights, bias, "none" if self.kind == "plain" else "sigmoid")
        rounded = {"joined": 0, "two forms": 1, "int8": 3}[self.kind]
        return ops.prepare_joined_linear(
            [*(each.round_to_int8() for each in weights[:rounded]), *weights[rounded:]], bias
        )

    def adapted(self, ops, rows=slice(None), places=(0, 1, 2), max_rank=40):
        layer = self.layer(ops)
        layer = replace(layer, adapters=ops.allocate_adapters(layer, self.widths, max(places) + 1, max_rank))
        for place, before, parts in zip(places, self.adapters[::-1], self.adapters, strict=True):
            ops.fill_adapter(layer.adapters, place, before)  # Nothing of it may stay.
            ops.fill_adapter(layer.adapters, place, parts)
        slots = torch.tensor([(*places, -1)[each] for each in self.chosen[rows]], dtype=torch.int32)
        operation = ops.adapted_linear_by_head if self.kind == "by head" else ops.adapted_linear
        return operation(ops.matrix(self.x[rows]), layer, slots)

    def base(self, ops):
        return (ops.linear_by_head if self.kind == "by head" else ops.linear)(ops.matrix(self.x), self.layer(ops))


@pytest.fixture(scope="module")
def exact():
    return CpuOps(1)


@pytest.fixture(scope="module", params=["float32", "auto"])
def ops(request):
    return CpuOps(2, request.param)


@pytest.mark.parametrize("kind", KINDS)
def test_updates_agree_with_the_reference(exact, kind):
    for seed in range(12):
        case = Case(kind, seed)
        torch.testing.assert_close(case.adapted(exact), case.adapted(ReferenceOps()), atol=0.01, rtol=0.003)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_depends_on_neither_its_slot_nor_the_other_rows(ops, kind):
    for seed in range(8):
        case = Case(kind, seed)
        mixed = case.adapted(ops)
        assert case.adapted(ops, places=(4, 0, 2), max_rank=67).equal(mixed)
        for row in {0, len(mixed) // 2, len(mixed) - 1}:
            assert case.adapted(ops, slice(row, row + 1))[0].equal(mixed[row])
        is_base = torch.tensor(case.chosen) < 0
        assert mixed[is_base].equal(case.base(ops)[is_base])
