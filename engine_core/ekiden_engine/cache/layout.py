"""How a sequence's cache is made of blocks, which the scheduler and the kernels must agree on.

All blocks have one size, and come from one pool. A sequence's main table has a block for each 16 positions, with the
layers that keep everything. The rest is its tail, which is good for one position only: tables for the layers with a
window, and the blocks of its recurrent state.
"""

from dataclasses import dataclass

from ekiden_engine.rounding import ceil_div
from ekiden_transport.protocol.messages import TailSize

BLOCK_SIZE = 16  # In tokens.


@dataclass(frozen=True)
class CacheLayout:
    """How many blocks a sequence of some model needs beside its main table."""

    window: int = 0
    num_window_tables: int = 0
    num_state_blocks: int = 0
    block_size: int = BLOCK_SIZE

    @property
    def has_tail(self) -> bool:
        return bool(self.num_window_tables or self.num_state_blocks)

    @property
    def tail_size(self) -> TailSize:
        return TailSize(self.num_window_tables, self.widest_window_table(0), self.num_state_blocks)

    def window_blocks(self, position: int) -> range:
        """The places in a window table that a tail at `position` has. They also serve the start of its block."""
        size = self.block_size
        first_seen = position - position % size - self.window + 1
        return range(max(0, first_seen // size), ceil_div(position, size)) if self.num_window_tables else range(0)

    def num_tail_blocks(self, position: int) -> int:
        return len(self.window_blocks(position)) * self.num_window_tables + self.num_state_blocks

    def num_blocks(self, num_tokens: int, chunk: int, start: int = 0) -> int:
        """The most blocks that a sequence holds from `start` to this length, if it goes `chunk` tokens at a time."""
        num_main = ceil_div(num_tokens, self.block_size)
        num_in_window = min(num_main - self.window_blocks(start).start, self.widest_window_table(chunk))
        return num_main + num_in_window * self.num_window_tables + self.num_state_blocks

    def widest_window_table(self, chunk: int) -> int:
        """The most blocks that a window table holds while a step computes `chunk` tokens."""
        return ceil_div(self.window - 1, self.block_size) + 1 + ceil_div(chunk, self.block_size)

    def num_tokens(self, num_blocks: int, chunk: int) -> int:
        """The length of the longest sequence that a pool of this size holds."""
        num_left = max(0, num_blocks - self.num_state_blocks)
        beyond_windows = num_left - self.widest_window_table(chunk) * self.num_window_tables
        return self.block_size * max(beyond_windows, num_left // (1 + self.num_window_tables))
