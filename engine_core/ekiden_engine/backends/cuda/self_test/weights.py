"""Checks of the kernels that read weights. They use the model's own, since copies might not fit beside them."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.cuda import tiles
from ekiden_engine.backends.cuda.adapters import Delta
from ekiden_engine.backends.cuda.fallbacks import no_tile
from ekiden_engine.backends.cuda.packing import PackedLinear, unpack
from ekiden_engine.backends.cuda.self_test.adapters import check_rows_apart, random_delta, reference_delta, repeat_delta
from ekiden_engine.backends.cuda.self_test.batches import batch_of
from ekiden_engine.backends.cuda.self_test.trial import Trial, ints, repeat_rows
from ekiden_engine.backends.parts import Experts, Linear, Routing
from ekiden_engine.backends.reference import activate, route

_DISTINCT_ROWS = 13  # A step repeats these, so each lands in every place of a tile.
_MOST_ROWS = 1100  # More than one group of the tallest tile.
_COLUMNS_AT_ONCE = 1024


def check_matmul(trial: Trial, x: Tensor, layer: Linear, dtype: torch.dtype, delta: Delta | None = None) -> None:
    """Check the matmul against torch, and that a row has the same float32 sums with each tile, anywhere in a step."""
    ops = trial.ops
    rows = trial.to_gpu(trial.random(_DISTINCT_ROWS, layer.num_inputs, dtype=x.dtype))
    delta = random_delta(trial, delta, _DISTINCT_ROWS)
    expected = trial.to_host(_reference_linear(rows, layer, delta=delta))
    shape = f"{layer.num_inputs} by {layer.num_outputs}"
    if not isinstance(layer, PackedLinear):
        with trial.trying(f"cuBLAS ({shape})"):
            y = trial.repeat(lambda: ops.multiply(rows, layer, dtype))
            trial.expect_close(trial.to_host(y).to(x.dtype), expected, steps=6)
        return

    if layer.form is not None:
        shape += ", quantized"
    if delta is not None:
        shape += ", with adapters"
    sums: dict[tiles.Tile, Tensor] = {}
    for tile, num_rows in _tiles_to_try(trial, layer, dtype).items():
        with trial.trying(f"matmul ({shape}, tile {tile.name})", no_tile(tile)):
            arguments = repeat_rows(rows, num_rows), layer, dtype, tile, repeat_delta(delta, num_rows)
            multiply = functools.partial(ops.multiply, *arguments)
            y = trial.repeat(multiply)
            # Tensor cores truncate as they add, which shows in float32 over thousands of inputs.
            trial.expect_close(trial.to_host(y[:_DISTINCT_ROWS]), expected, steps=10 if dtype == torch.float32 else 2)
            bits = trial.float32_bits(y, multiply)
            sums[tile] = bits[:_DISTINCT_ROWS].clone()
            trial.expect_invariant(bits, repeat_rows(sums[tile], num_rows), "in other places of a step")
    # The tiles that agree with the most others stay, and among equals, the first.
    usual = max(sums.values(), key=lambda bits: sum(trial.are_same(bits, other) for other in sums.values()))
    for tile, bits in sums.items():
        with trial.trying(f"matmul ({shape}, tile {tile.name})", no_tile(tile)):
            trial.expect_invariant(bits, usual, "than with other tiles")
    with trial.trying(f"matmul ({shape})"):
        check_rows_apart(trial, functools.partial(ops.multiply, rows, layer, dtype, next(iter(sums))), delta)


def check_linear_by_head(trial: Trial, x: Tensor, layer: Linear, delta: Delta | None = None) -> None:
    """Check each head's matmul against torch, and that a row has the same float32 sums anywhere in a step."""
    ops = trial.ops
    rows = trial.to_gpu(trial.random(_DISTINCT_ROWS, x.shape[1], dtype=x.dtype))
    delta = random_delta(trial, delta, _DISTINCT_ROWS)
    heads = enumerate(rows.chunk(layer.num_experts, 1))
    expected = trial.to_host(torch.cat([_reference_linear(own, layer, head, delta) for head, own in heads], 1))
    assert isinstance(layer, PackedLinear)
    tile = ops.tiles.plain(1, layer)
    num_rows = tile.rows + _DISTINCT_ROWS
    with trial.trying(f"matmul (by head, {layer.num_inputs} by {layer.num_outputs}, tile {tile.name})", no_tile(tile)):
        multiply = functools.partial(
            ops.linear_by_head, repeat_rows(rows, num_rows), layer, repeat_delta(delta, num_rows)
        )
        y = trial.repeat(multiply)
        trial.expect_close(trial.to_host(y[:_DISTINCT_ROWS]), expected)
        bits = trial.float32_bits(y, multiply)
        trial.expect_invariant(bits, repeat_rows(bits[:_DISTINCT_ROWS], num_rows), "in other places of a step")
        check_rows_apart(trial, functools.partial(ops.linear_by_head, rows, layer), delta)


def check_route(trial: Trial, like: Tensor, given: Routing) -> None:
    """Check the chosen experts and their weights against torch.

    The bias is a small random one. A trained one can be so large that the last bit of a sigmoid decides a choice.
    """
    logits = trial.random(_DISTINCT_ROWS, like.shape[1])
    bias = None if given.bias is None else trial.random(like.shape[1], spread=0.1)
    routing = replace(trial.to_host(given), bias=bias)
    arguments = trial.to_gpu(logits), trial.to_gpu(routing)
    with trial.trying("route"):
        shares = trial.repeat(lambda: _by_expert(*trial.ops.route(*arguments), like.shape[1]))
        trial.expect_close(trial.to_host(shares), route(logits, routing))


def check_experts(trial: Trial, x: Tensor, experts: Experts, router_input: Tensor | None = None) -> None:
    """Check a mixture of experts against torch, and that a row has the same result in a larger step.

    The reference takes the routing from our own kernels, which have checks of their own, so that near ties fall alike.
    """
    ops = trial.ops
    rows, routed = (
        trial.to_gpu(trial.random(_DISTINCT_ROWS, like.shape[1], dtype=like.dtype))
        for like in (x, x if router_input is None else router_input)
    )
    num_rows = max(_DISTINCT_ROWS + 1, min(trial.max_tokens, _MOST_ROWS))
    assert isinstance(experts.down, PackedLinear)
    tile = ops.tiles.plain(1, experts.down)
    with trial.trying(f"group, combine or the experts' matmul (tile {tile.name})", no_tile(tile)):
        y = trial.repeat(lambda: ops.mix_experts(rows, experts, routed))
        expected = _reference_experts(
            trial, rows, experts, *ops.route(ops.logits(routed, experts.router), experts.routing)
        )
        trial.expect_close(trial.to_host(y), expected, steps=4)
        larger = repeat_rows(rows, num_rows), experts, repeat_rows(routed, num_rows)
        in_larger_step = trial.repeat(lambda: ops.mix_experts(*larger))
        trial.expect_invariant(in_larger_step, repeat_rows(y, num_rows), "in a larger step")


def check_embed(trial: Trial, table: Linear, _: Batch, scale: float = 1) -> None:
    """Check the embeddings of the first and last tokens, of one that the step before drew, and of a failed draw.

    A failed draw stands for token 0.
    """
    last = table.num_outputs - 1
    batch = batch_of([(0, 0, 4)], ints([0])[None], token_ids=[last, 0, -2, -1], drawn=[-1, last // 2])
    expected = torch.cat([_unpack(table, token_id, token_id + 1) for token_id in (last, 0, last // 2, 0)]) * scale
    with trial.trying("embed"):
        y = trial.repeat(lambda: trial.ops.embed(table, trial.to_gpu(batch), scale))
        trial.expect_close(trial.to_host(y), trial.to_host(expected), steps=0.01)


def _tiles_to_try(trial: Trial, layer: PackedLinear, dtype: torch.dtype) -> dict[tiles.Tile, int]:
    """The tiles to check, decode's first, each with a number of rows that leaves its last program part empty."""
    ops = trial.ops
    most = ops.most_rows(layer, dtype, trial.max_tokens)
    sizes = {ops.tiles.plain(first, layer): first + _DISTINCT_ROWS for first in range(1, most + 1, tiles.LEAST_ROWS)}
    if trial.tries_every_tile:
        fitted = (tiles.fit_stages(tile, ops.gpu.limits, layer.loads) for tile in ops.tiles.plain_tiles)
        sizes |= {tile: tile.rows + _DISTINCT_ROWS for tile in fitted}
    return {tile: min(num_rows, _MOST_ROWS) for tile, num_rows in sizes.items()}


def _unpack(layer: Linear, start: int, end: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Some stored outputs' weights, as a float32 matrix. They are rounded to `dtype` where the matmul rounds them."""
    if not isinstance(layer, PackedLinear):
        return layer.weight[start:end].float()
    weight = unpack(layer, slice(start, end)).to(dtype).float()
    return weight if layer.scales is None else weight * layer.scales[start:end, None]


def _reference_linear(x: Tensor, layer: Linear, expert: int = 0, delta: Delta | None = None) -> Tensor:
    """The reference for a layer: torch's matmul on the GPU, a few columns at a time.

    The sums are float64, since torch can be set to round float32 inputs.
    """
    first = expert * layer.weight.shape[-2] // layer.num_experts
    width = layer.num_outputs * (2 if layer.gated else 1)
    starts = range(first, first + width, _COLUMNS_AT_ONCE)
    parts = (_unpack(layer, at, min(at + _COLUMNS_AT_ONCE, starts.stop), x.dtype) for at in starts)
    y = torch.cat([x.double() @ part.double().T for part in parts], 1).float()
    if layer.bias is not None:
        y += layer.bias[first : first + width]
    if delta is not None:
        y += reference_delta(delta, expert, width)
    return activate(torch.cat([y[:, ::2], y[:, 1::2]], 1) if layer.gated else y, layer)


def _by_expert(choices: Tensor, shares: Tensor, num_experts: int) -> Tensor:
    """[tokens, experts]: the weight of each expert, which is 0 unless it is chosen."""
    is_chosen = choices[:, :, None] == torch.arange(num_experts, device=choices.device)
    return (is_chosen * shares[:, :, None]).sum(1)


def _reference_experts(trial: Trial, x: Tensor, experts: Experts, choices: Tensor, shares: Tensor) -> Tensor:
    """The reference for a mixture of experts, given each token's choices and their weights."""
    by_expert = _by_expert(choices, shares, experts.router.num_outputs)
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in set(trial.to_host(choices).flatten().tolist()):
        hidden = _reference_linear(x, experts.up, expert).to(x.dtype)
        y += by_expert[:, expert, None] * _reference_linear(hidden, experts.down, expert).to(x.dtype)
    return trial.to_host(y)
