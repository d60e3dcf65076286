"""The group `tiles`: the microseconds of each matmul with each tile. A star marks the one that the engine chooses."""

from functools import partial

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.packing import PackedLinear
from ekiden_engine.backends.cuda.tiles import TILES, Tile, fit_stages
from ekiden_engine.backends.parts import Linear
from ekiden_engine.weight import Weight

from .plan import Plan
from .report import Report
from .speed import seconds

_NUM_COPIES = 8  # Enough that no weight is still in L2 when its turn comes again.


def run(report: Report, plan: Plan) -> None:
    hidden, inner = plan.shape["hidden_size"], plan.shape["intermediate_size"]
    qkv = hidden + 2 * hidden * plan.shape["num_key_value_heads"] // plan.shape["num_attention_heads"]
    for sizes in ((hidden, qkv), (hidden, hidden), (hidden, 2 * inner), (inner, hidden)):
        report.isolate("{} by {}".format(*sizes), 120, sweep, plan, *sizes)


def sweep(report: Report, plan: Plan, num_inputs: int, num_outputs: int) -> None:
    gpu, sizes = plan.open_gpu(0), plan.sizes
    ops = CudaOps(gpu)
    weights = (gpu.empty(num_outputs, num_inputs, dtype=torch.bfloat16).normal_() for _ in range(_NUM_COPIES))
    layers = [ops.prepare_linear(Weight(each)) for each in weights]
    assert isinstance(layers[0], PackedLinear)
    for num_rows in (*sizes.streams, sizes.context, sizes.prefill):
        x, cells = gpu.empty(num_rows, num_inputs, dtype=torch.bfloat16).normal_(), []
        chosen = ops.tile(num_rows, layers[0])
        for tile in sorted({chosen, *(fit_stages(each, gpu.limits) for each in TILES)}, reverse=True):
            replay = gpu.capture(partial(_multiply_all, ops, x, layers, tile))
            microseconds = 1e6 * seconds(gpu, replay, sizes.repeats) / _NUM_COPIES
            cells.append(f"{tile.name}/{tile.num_stages}{'*' if tile == chosen else ''} {microseconds:.0f}")
        report.measure(f"{num_rows} rows, {num_inputs} by {num_outputs}", ", ".join(cells))


def _multiply_all(ops: CudaOps, x: Tensor, layers: list[Linear], tile: Tile) -> Tensor:
    return [ops.multiply(x, layer, x.dtype, tile) for layer in layers][-1]
