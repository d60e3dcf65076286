"""The last part of a GPU's self-test: each captured step must give what eager launches give."""

import random
from array import array

import torch
from torch import Tensor

from ekiden_engine.backends.batch import StepSize
from ekiden_engine.backends.ops import Ops
from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.tail import Tail
from ekiden_engine.rounding import ceil_div
from ekiden_engine.runner.runner import Runner
from ekiden_engine.scheduling.held_request import hold
from ekiden_engine.scheduling.plan import NO_POSITIONS, Row
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import EngineInfo, Submit

_LONGEST_ROW = 700  # Three of attention's segments.
_MOST_STATES = 8
_MOST_CHUNKS = 2
_CUBLAS_TOLERANCE = 0.2  # It may sum in another order within a graph. A stale input is wrong by about 1.


def find_wrong_graph(runner: Runner, ops: Ops, info: EngineInfo) -> StepSize | None:
    """The size of a graph that differs, if one does. Graphs were captured on padding, so any stale input shows."""
    captured, rng = runner.captured, random.Random(0)
    assert captured is not None
    for size in captured.sizes:
        most_blocks = max(1, ops.max_decode_blocks // size.num_decodes)
        longest = min(_LONGEST_ROW, info.max_sequence_len, most_blocks * info.block_size)
        step = _RandomStep(rng, size, longest, runner.pool.num_blocks, runner.layout, info)
        rows = step.decodes + step.chunks
        # The first row takes its token from the step before, as rows do while the host runs ahead.
        runner.inputs.next_token_ids = {rows[0].sequence: -1}
        ops.upload(torch.tensor([info.vocab_size - 1], dtype=torch.int32), runner.inputs.drawn[:1])
        row_ends = runner.inputs.fill(rows, size, len(step.decodes))
        (replayed, launched), completion = ops.download([captured.replay(size), captured.launch(size)])
        completion.synchronize()
        tokens = [*range(len(step.decodes)), *range(size.num_decodes, row_ends[-1])]
        if not _agree(replayed[tokens], launched[tokens], ops.is_reproducible):
            return size
    return None


class _RandomStep:
    """Rows of many lengths that fit a size. Each writes slots and a state of its own, and reads the decodes' slots.

    Each table has blocks of its own, and the states have the pool's last at every size: read as KV, they may be NaN.
    """

    def __init__(
        self, rng: random.Random, size: StepSize, longest: int, num_blocks: int, layout: CacheLayout, info: EngineInfo
    ) -> None:
        self._rng, self._longest, self._layout, self._info = rng, longest, layout, info
        self._prompt = rng.choices(range(info.vocab_size), k=longest)
        self._request = hold(Submit("graph check", self._prompt), info)
        num_tables, max_rows = 1 + layout.num_window_tables, info.max_rows
        if layout.num_state_blocks:
            num_states = min(_MOST_STATES, (num_blocks - num_tables) // layout.num_state_blocks)
            max_rows, num_blocks = min(max_rows, num_states), num_blocks - num_states * layout.num_state_blocks
        self._next_state_block = num_blocks

        num_chunks = min(_MOST_CHUNKS, size.num_rows - size.num_decodes, max_rows - 1)
        chunk_len = min(longest, (size.num_tokens - size.num_decodes) // max(1, num_chunks))
        chunk_blocks = ceil_div(chunk_len, info.block_size)
        self._blocks_per_table = min(num_blocks // num_tables, size.num_decodes + 2 + num_chunks * chunk_blocks)
        chunk_blocks = min(chunk_blocks, (self._blocks_per_table - 1) // max(1, num_chunks))
        self._shared_blocks = range(self._blocks_per_table - num_chunks * chunk_blocks)

        self.decodes = self._decodes(min(size.num_decodes, max_rows - num_chunks))
        self.chunks = []
        for index in range(num_chunks if chunk_blocks else 0):
            first = len(self._shared_blocks) + index * chunk_blocks
            self.chunks.append(self._chunk(range(first, first + chunk_blocks), chunk_len))

    def _decodes(self, count: int) -> list[Row]:
        block_size = self._info.block_size
        slots_per_block = min(block_size, self._longest)
        slots = range(len(self._shared_blocks) * slots_per_block)
        rows: list[Row] = []
        for slot in self._rng.sample(slots, min(count, len(slots))):
            block_id, offset = divmod(slot, slots_per_block)
            position = self._rng.choice(range(offset, self._longest, block_size))
            rows.append(self._row([block_id], position, position + 1, is_decode=True, is_token_known=bool(rows)))
        return rows

    def _chunk(self, own_blocks: range, most_tokens: int) -> Row:
        block_size = self._info.block_size
        length = min(most_tokens, len(own_blocks) * block_size)
        # A state cannot go back by a whole chunk, so only a sequence's first can be run twice.
        start = 0 if self._layout.num_state_blocks else self._rng.randrange(0, self._longest - length + 1, block_size)
        return self._row(list(own_blocks), start, start + length, is_decode=False, is_token_known=True)

    def _row(self, own_blocks: list[int], start: int, end: int, is_decode: bool, is_token_known: bool) -> Row:
        """A row that writes to `own_blocks`, which follow some of the shared ones in its table."""
        layout, info = self._layout, self._info
        block_ids = array("i", self._rng.choices(self._shared_blocks, k=start // info.block_size) + own_blocks)
        in_window = layout.window_blocks(start).start
        offsets = [(1 + table) * self._blocks_per_table for table in range(layout.num_window_tables)]
        window_ids = [each + offset for each in block_ids[in_window:] for offset in offsets]
        state_ids = range(self._next_state_block, self._next_state_block + layout.num_state_blocks)
        self._next_state_block = state_ids.stop
        tail = Tail(in_window, array("i", window_ids), array("i", state_ids))
        request = self._request if is_token_known else hold(Submit("graph check", self._prompt[:start]), info)
        return Row(Sequence(request, 0, 0, info), block_ids, start, end, is_decode, NO_POSITIONS, (), (), tail)


def _agree(replayed: Tensor, launched: Tensor, is_exact: bool) -> bool:
    if is_exact:
        return torch.equal(replayed.view(torch.uint8), launched.view(torch.uint8))
    errors = (replayed.float() - launched.float()).norm(dim=1)
    return bool((errors <= _CUBLAS_TOLERANCE * launched.float().norm(dim=1)).all())
