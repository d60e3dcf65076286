"""How attention is cut into programs and tiles. That depends only on the heads and the GPU, so steps sum alike."""

import functools
from typing import NamedTuple

from triton import next_power_of_2

from ekiden_engine.backends.cuda.tiles import Limits
from ekiden_engine.backends.parts import Heads
from ekiden_engine.rounding import ceil_div

QUERIES = 64  # A decode is padded to this, the least that Hopper's matrix instruction takes.
WIDEST_HEAD = 576  # Wider queries would not fit the least shared memory.
_LEAST_BLOCK = 16  # Of a matrix instruction's inputs.
_MOST_VALUES = 128  # Two sets of wider sums would not fit the registers.
_WIDEST_PADDED = 512
_AMPLE_SHARED_BYTES = 161 << 10  # For the widest queries, and two tiles of 32 keys and values.


class AttentionTile(NamedTuple):
    """The sizes of one program of attention. The kernel takes them by these names."""

    group: int  # How many query heads it takes. They share a KV head.
    block_dim: int  # The dimensions that its first product with the keys covers.
    block_rest: int  # Those of a second product, or 0.
    block_values: int  # Its slice of the values. Each slice works out the scores again.
    in_halves: bool  # See `attention._add_values`.
    tile: int  # The positions that it reads at a time.
    num_stages: int

    def num_lanes(self, heads: Heads) -> int:
        """How many programs share out a token's heads and values."""
        return heads.num_query // self.group * ceil_div(heads.value_dim, self.block_values)


@functools.cache
def choose_attention_tile(heads: Heads, limits: Limits) -> AttentionTile:
    """The sizes that fit these heads into this GPU's registers and shared memory."""
    num_sharing = heads.num_query // heads.num_kv
    group = max(size for size in range(1, QUERIES + 1) if num_sharing % size == 0)
    block_dim = min(_block(heads.dim), _WIDEST_PADDED)
    block_rest = _block(heads.dim - block_dim) if heads.dim > block_dim else 0
    block_values = min(_block(heads.value_dim), _MOST_VALUES)
    in_halves = block_values > QUERIES and not limits.has_async_mma
    tile = 64 if block_dim <= 64 else 32  # Any more, and a prefill's two sets of sums spill.
    num_stages = 5 if block_dim <= 128 else 3  # A block's id is loaded first, so a tile takes two.
    if block_dim > 256 and limits.shared_bytes < _AMPLE_SHARED_BYTES:
        tile = _LEAST_BLOCK
    return AttentionTile(group, block_dim, block_rest, block_values, in_halves, tile, num_stages)


def _block(size: int) -> int:
    return max(_LEAST_BLOCK, next_power_of_2(size))
