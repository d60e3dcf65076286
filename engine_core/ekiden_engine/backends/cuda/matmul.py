"""The kernels that read weights: the matmul with its bias and gate, and the embedding lookup.

An output adds its products in tiles of DEPTH inputs, in order, in one accumulator. There is no split over the inputs,
and a tile is never under 64 rows, so decode and prefill use the same matrix instruction and get the same bits.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.cuda.common import dot

DEPTH = tl.constexpr(64)
_GROUP_ROWS = tl.constexpr(8)  # Programs that run together share this many tiles of rows, which stay in L2.
_OUTPUT_MULTIPLE = 256


class Tile(NamedTuple):
    rows: int
    columns: int
    num_warps: int
    num_stages: int

    def fitted(self, shared_bytes: int) -> "Tile":
        stage_bytes = 2 * DEPTH.value * (self.rows + self.columns)
        return self._replace(num_stages=min(self.num_stages, (shared_bytes - 1024) // stage_bytes))


# Largest first. The narrow ones are for decode, where many stages keep enough loads in flight to fill the bus.
TILES = (Tile(128, 256, 8, 4), Tile(128, 128, 8, 4), Tile(64, 128, 4, 4), Tile(64, 64, 4, 6), Tile(64, 32, 4, 8))


@functools.cache
def choose_tile(num_rows: int, num_columns: int, num_sms: int, shared_bytes: int) -> Tile:
    """The largest that still gives nearly every SM a program, with as many stages as fit."""
    for tile in TILES:
        num_programs = -(-num_rows // tile.rows) * (num_columns // tile.columns)
        if tile.rows < num_rows + 64 and num_programs >= 0.9 * num_sms:
            break
    return tile.fitted(shared_bytes)


def pack(weight: Tensor) -> Tensor:
    """[outputs, inputs] to [tiles of inputs, outputs, DEPTH], zero-padded, so that each load is one contiguous run."""
    padded = functional.pad(weight, (0, -weight.shape[1] % DEPTH.value, 0, -weight.shape[0] % _OUTPUT_MULTIPLE))
    return torch.unflatten(padded, 1, (-1, DEPTH.value)).transpose(0, 1).contiguous()


@triton.jit
def _gated(pairs: tl.tensor) -> tl.tensor:
    gate, up = tl.split(pairs)
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["num_rows"])
def matmul(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    num_rows: tl.tensor,
    num_inputs: tl.tensor,
    num_outputs: tl.tensor,
    num_columns: tl.tensor,
    rows_per_tile: tl.constexpr,
    columns_per_tile: tl.constexpr,
    gated: tl.constexpr,
) -> None:
    """In a gated layer, the columns alternate between a gate and its up-projection."""
    per_group = _GROUP_ROWS * (num_columns // columns_per_tile)
    first = tl.program_id(0) // per_group * _GROUP_ROWS
    height = tl.minimum(tl.cdiv(num_rows, rows_per_tile) - first, _GROUP_ROWS)
    within = tl.program_id(0) % per_group
    rows = (first + within % height) * rows_per_tile + tl.arange(0, rows_per_tile)
    first_column = within // height * columns_per_tile
    columns = first_column + tl.arange(0, columns_per_tile)
    depth = tl.arange(0, DEPTH)
    is_row = rows[:, None] < num_rows

    xs = x + rows[:, None].to(tl.int64) * num_inputs + depth[None, :]
    ws = weights + columns[None, :] * DEPTH + depth[:, None]
    sums = tl.zeros((rows_per_tile, columns_per_tile), tl.float32)
    for start in range(0, num_inputs, DEPTH):
        sums = dot(tl.load(xs, mask=is_row & (depth[None, :] < num_inputs - start), other=0.0), tl.load(ws), sums)
        xs += DEPTH
        ws += num_columns * DEPTH

    if bias is not None:
        sums += tl.load(bias + columns)[None, :]
    if gated:
        values = _gated(tl.reshape(sums, (rows_per_tile, columns_per_tile // 2, 2)))
        outputs = within // height * (columns_per_tile // 2) + tl.arange(0, columns_per_tile // 2)
    else:
        values, outputs = sums, columns
    ys = y + rows[:, None].to(tl.int64) * num_outputs + outputs[None, :]
    tl.store(ys, values.to(y.dtype.element_ty), mask=is_row & (outputs[None, :] < num_outputs))


@triton.jit
def gate(x: tl.tensor, y: tl.tensor, width: tl.tensor, block: tl.constexpr) -> None:
    """The gate alone, after a matmul by cuBLAS."""
    row, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inputs = tl.program_id(1) * 2 * block + tl.arange(0, 2 * block)
    pairs = tl.load(x + row * 2 * width + inputs, mask=inputs < 2 * width, other=0.0).to(tl.float32)
    values = _gated(tl.reshape(pairs, (block, 2)))
    tl.store(y + row * width + outputs, values.to(y.dtype.element_ty), mask=outputs < width)


@triton.jit
def embed(
    token_ids: tl.tensor,
    drawn: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    tile_stride: tl.tensor,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    given = tl.load(token_ids + token)
    token_id = tl.maximum(given, tl.maximum(tl.load(drawn - 1 - given, mask=given < 0, other=0), 0)).to(tl.int64)
    index = tl.program_id(1) * block + tl.arange(0, block)
    offsets = token_id * row_stride + (index // DEPTH).to(tl.int64) * tile_stride + index % DEPTH
    tl.store(
        y + token * width + index, tl.load(weights + offsets, mask=index < width).to(tl.float32), mask=index < width
    )
