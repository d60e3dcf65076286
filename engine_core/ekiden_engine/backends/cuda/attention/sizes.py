"""How attention is cut into programs and tiles. That depends only on the heads and the GPU, so steps sum alike."""

import functools
from dataclasses import dataclass

from triton import next_power_of_2

from ekiden_engine.backends.cuda.tiles import Limits
from ekiden_engine.backends.parts import Heads
from ekiden_engine.rounding import ceil_div

SEGMENT = 256
WIDEST_HEAD = 576  # Wider queries would not fit the least shared memory.
_LEAST_QUERIES = 64  # A decode is padded to this, the least that Hopper's matrix instruction takes.
_QUERIES_PER_WARP = 16
_LEAST_BLOCK = 16  # Of a matrix instruction's inputs.
_MOST_VALUES = 128  # Two sets of wider sums would not fit the registers.
_WIDEST_PADDED = 512
_AMPLE_SHARED_BYTES = 161 << 10  # For the widest queries, and two tiles of 32 keys and values.


@dataclass(frozen=True)
class Sizes:
    """The heads, and the sizes of one program. Triton's cache knows them by their `repr`, so none is a property."""

    num_heads: int
    num_kv_heads: int
    dim: int
    value_dim: int
    value_start: int  # Within a position's slot of the cache.
    group: int  # How many query heads a program takes. They share a KV head.
    num_slices: int  # Of the values. Each is a program, and works out the scores again.
    num_lanes: int  # How many programs share out a token's heads and values.
    num_queries: int  # A program's: the group's heads for each of `run_len` tokens, and then padding.
    run_len: int
    block_dim: int  # The dimensions that its first product with the keys covers.
    block_rest: int  # Those of a second product, or 0.
    block_values: int  # Its slice of the values.
    in_halves: bool  # See `softmax._add_values`.
    tile: int  # The positions that it reads at a time.
    num_warps: int
    num_stages: int


@functools.cache
def choose_sizes(heads: Heads, limits: Limits, is_tall: bool) -> Sizes:
    """The sizes that fit these heads into this GPU's registers and shared memory.

    A tall program has twice the queries where they fit, which halves a prefill's reads. Each query still has a warp to
    sum its weights, in the same order.
    """
    num_sharing = heads.num_query // heads.num_kv
    group = max(size for size in range(1, _LEAST_QUERIES + 1) if num_sharing % size == 0)
    block_dim = min(_block(heads.dim), _WIDEST_PADDED)
    block_rest = _block(heads.dim - block_dim) if heads.dim > block_dim else 0
    block_values = min(_block(heads.value_dim), _MOST_VALUES)
    num_slices = ceil_div(heads.value_dim, block_values)
    is_hopper = limits.capability == 90
    num_queries = 2 * _LEAST_QUERIES if is_tall and is_hopper and block_dim <= 256 else _LEAST_QUERIES
    tile = 64 if block_dim <= (128 if is_hopper else 64) else 32  # Any more would spill.
    if block_dim > 256 and limits.shared_bytes < _AMPLE_SHARED_BYTES:
        tile = _LEAST_BLOCK
    num_stages = 5 if block_dim <= 128 else 3  # A block's id is loaded first, so a tile takes two.
    if block_rest and limits.has_async_mma and not is_hopper:
        num_stages = 1  # On Blackwell, Triton's pipeline leaves one of the three products without a memory fence.
    return Sizes(
        num_heads=heads.num_query,
        num_kv_heads=heads.num_kv,
        dim=heads.dim,
        value_dim=heads.value_dim,
        value_start=0 if heads.latent_dim else heads.dim,
        group=group,
        num_slices=num_slices,
        num_lanes=heads.num_query // group * num_slices,
        num_queries=num_queries,
        run_len=num_queries // group,
        block_dim=block_dim,
        block_rest=block_rest,
        block_values=block_values,
        in_halves=block_values > _LEAST_QUERIES and not limits.has_async_mma,
        tile=tile,
        num_warps=num_queries // _QUERIES_PER_WARP,
        num_stages=num_stages,
    )


def _block(size: int) -> int:
    return max(_LEAST_BLOCK, next_power_of_2(size))
