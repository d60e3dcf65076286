"""Finds the fastest tile for each matmul and size of step, by timing on the card, and keeps the choice on disk.

A tile is used only once it has given the plain tile's float32 sums in this process, so no choice can change an answer,
and engines that have chosen differently still share a fingerprint.
"""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from ekiden_engine.backends.cuda import matmul
from ekiden_engine.backends.cuda.adapters import Delta
from ekiden_engine.backends.cuda.launcher import KernelError
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.packing import PackedLinear
from ekiden_engine.backends.cuda.self_test.adapters import random_delta, repeat_delta
from ekiden_engine.backends.cuda.self_test.trial import Trial
from ekiden_engine.backends.cuda.tiles import Tile

logger = logging.getLogger(__name__)

_FILE_NAME = "tiles.json"
_COLD_BYTES = 200 << 20  # Of weights to read in turn, so that none is still in L2 when its turn comes again.
_MOST_LAUNCHES = 16
_CHECKED_ROWS = 13  # Beyond a whole tile, so that the next is part empty.
_DISTINCT_ROWS = 29
_GATHERED_FROM = 4096  # Tokens, as in a large step.

Choices = dict[int, Tile]  # By `tiles.size_class`.


class Matmul(NamedTuple):
    """One way in which a model uses the matmul kernel."""

    layers: Sequence[PackedLinear]  # Of one kind. The first has the very binary, and the others are only timed.
    dtype: torch.dtype  # Of the result.
    most_rows: int
    gathers: bool = False  # Whether experts pick their rows out of the step's tokens.
    delta: Delta | None = None  # Like the one that adapters add, which makes it another binary.


def tune(trial: Trial, use: Matmul) -> None:
    """Settle the tiles of a kind of layer. If that has been done for another use, drop those that fail in this one."""
    ops, layer = trial.ops, use.layers[0]
    candidates = ops.tiles.candidates(use.most_rows, layer)
    is_exact = functools.cache(functools.partial(gives_plain_sums, trial, use))
    choices = ops.tiles.tuned.get(layer.kind)
    if choices is None:
        cache = get_cache_manager(_cache_key(ops, use, candidates))
        choices = _read(cache.get_file(_FILE_NAME), candidates)
        if choices is None:
            choices = {}
            for size, tried in candidates.items():
                if times := time_tiles(ops, use, size, list(filter(is_exact, tried))):
                    choices[size] = min(times, key=times.__getitem__)
            cache.put(msgspec.json.encode(choices), _FILE_NAME)
    ops.tiles.tuned[layer.kind] = {size: tile for size, tile in choices.items() if is_exact(tile)}


def time_tiles(ops: CudaOps, use: Matmul, num_rows: int, among: Sequence[Tile]) -> dict[Tile, float]:
    """The seconds that one matmul of `num_rows` rows takes with each tile."""
    layer = use.layers[0]
    bytes_read = layer.weight.nbytes * min(num_rows, layer.num_experts) // layer.num_experts
    in_turn = use.layers[: min(_MOST_LAUNCHES, _COLD_BYTES // bytes_read + 1)]
    multiply = _on_random_rows(ops, use, num_rows, layer.num_experts)

    def multiply_all(tile: Tile) -> Tensor:
        for each in in_turn:
            y = multiply(each, tile)
        return y

    return {tile: ops.gpu.time(functools.partial(multiply_all, tile)) / len(in_turn) for tile in among}


def gives_plain_sums(trial: Trial, use: Matmul, tile: Tile) -> bool:
    """Whether a tile compiles, fits, and gives the float32 sums of the plain tile for a decode, time after time."""
    layer = use.layers[0]
    num_used = min(layer.num_experts, 2)
    multiply = _on_random_rows(trial.ops, use, num_used * (tile.rows + _CHECKED_ROWS), num_used)

    def bits(each: Tile) -> Tensor:
        launch = functools.partial(multiply, layer, each)
        return trial.float32_bits(launch(), launch)

    expected = bits(trial.ops.tiles.plain(1, layer))
    try:
        is_exact = all(trial.are_same(bits(tile), expected) for _ in range(trial.num_runs))
    except KernelError as error:
        trial.ops.check_device()  # A tile that does not compile or fit is only passed over, unlike an illegal access.
        logger.info("The tile %s is passed over: %s", tile.description, error)
        return False
    if not is_exact:
        logger.info("The tile %s is passed over, since it gives other bits", tile.description)
    return is_exact


def _on_random_rows(ops: CudaOps, use: Matmul, num_rows: int, num_used: int) -> Callable[[PackedLinear, Tile], Tensor]:
    """A matmul whose inputs are fixed. Experts' rows are dealt at random among the first `num_used`."""
    layer, generator = use.layers[0], torch.Generator().manual_seed(0)
    distinct = ops.matrix(torch.randn(_DISTINCT_ROWS, layer.num_inputs, generator=generator))
    x = distinct[torch.arange(num_rows, device=distinct.device) % _DISTINCT_ROWS]
    if layer.num_experts == 1:
        delta = repeat_delta(random_delta(Trial(ops, num_rows, 1), use.delta, _DISTINCT_ROWS), num_rows)
        return lambda each, tile: ops.multiply(x, each, use.dtype, tile, delta)
    experts = torch.randint(num_used, (num_rows,), generator=generator).sort().values
    starts = ops.upload(torch.searchsorted(experts, torch.arange(layer.num_experts + 1)).int())
    sources = ops.upload(torch.randint(_GATHERED_FROM, (num_rows,), generator=generator).int() % num_rows)
    return lambda each, tile: ops.multiply_by_experts(x, each, starts, sources if use.gathers else None, tile)


def _cache_key(ops: CudaOps, use: Matmul, candidates: dict[int, list[Tile]]) -> str:
    """All that the timings depend on."""
    source = getattr(matmul.matmul, "cache_key", "")  # The interpreter's kernels have none.
    facts = ops.gpu.name, ops.gpu.limits, ops.name, source, use.layers[0].kind, use.delta is None, candidates
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _read(path: str | None, candidates: dict[int, list[Tile]]) -> Choices | None:
    """The choices in a file, or None if it is missing or damaged."""
    if path is None:
        return None
    try:
        choices = msgspec.json.decode(Path(path).read_bytes(), type=Choices)
    except (OSError, msgspec.DecodeError):
        return None
    return choices if all(tile in candidates.get(size, ()) for size, tile in choices.items()) else None
