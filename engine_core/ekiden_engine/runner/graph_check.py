"""The last part of a GPU's self-test: each captured decode step must give what eager launches give."""

import random
from array import array

import torch
from torch import Tensor

from ekiden_engine.backends.ops import Ops
from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.tail import Tail
from ekiden_engine.runner.runner import Runner
from ekiden_engine.scheduling.held_request import hold
from ekiden_engine.scheduling.plan import NO_POSITIONS, Row
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import EngineInfo, Submit

_LONGEST_ROW = 700  # Three of attention's segments.
_MOST_STATES = 8
_CUBLAS_TOLERANCE = 0.2  # It may sum in another order within a graph. A stale input is wrong by about 1.


def find_wrong_graph(runner: Runner, ops: Ops, info: EngineInfo) -> int | None:
    """The size of a graph that differs, if one does. Graphs were captured on padding, so any stale input shows."""
    rng = random.Random(0)
    for size in runner.decode_sizes:
        longest = min(_LONGEST_ROW, info.max_sequence_len, max(1, ops.max_decode_blocks // size) * info.block_size)
        rows = _decode_rows(rng, size, longest, runner.pool.num_blocks, runner.layout, info)
        # The first row takes its token from the step before, as rows do while the host runs ahead.
        runner.inputs.next_token_ids = {rows[0].sequence: -1}
        ops.upload(torch.tensor([info.vocab_size - 1], dtype=torch.int32), runner.inputs.drawn[:1])
        (replayed, launched), completion = ops.download(runner.replay_and_launch(rows, size))
        completion.synchronize()
        if not _agree(replayed[: len(rows)], launched[: len(rows)], ops.is_reproducible):
            return size
    return None


def _decode_rows(
    rng: random.Random, size: int, longest: int, num_blocks: int, layout: CacheLayout, info: EngineInfo
) -> list[Row]:
    """Rows of many lengths, each of which writes a slot and a state of its own, and reads the others' slots."""
    slots_per_block = min(info.block_size, longest)
    # Each table has blocks of its own, and the states have the pool's last at every size: read as KV, they may be NaN.
    num_tables, state_len = 1 + layout.num_window_tables, layout.num_state_blocks
    if state_len:
        num_states = min(_MOST_STATES, (num_blocks - num_tables) // state_len)
        size, num_blocks = min(size, num_states), num_blocks - num_states * state_len
    num_each = min(num_blocks // num_tables, size + 2)
    slots = range(num_each * slots_per_block)
    prompt = rng.choices(range(info.vocab_size), k=longest)
    known = hold(Submit("graph check", prompt), info)
    rows: list[Row] = []
    for slot in rng.sample(slots, min(size, len(slots))):
        block_id, offset = divmod(slot, slots_per_block)
        position = rng.choice(range(offset, longest, info.block_size))
        block_ids = array("i", [*rng.choices(range(num_each), k=position // info.block_size), block_id])
        in_window = layout.window_blocks(position).start
        window_ids = [each + table * num_each for each in block_ids[in_window:] for table in range(1, num_tables)]
        first_state_block = num_blocks + len(rows) * state_len
        state_ids = range(first_state_block, first_state_block + state_len)
        tail = Tail(in_window, array("i", window_ids), array("i", state_ids))
        sequence = Sequence(known if rows else hold(Submit("graph check", prompt[:position]), info), 0, 0, info)
        rows.append(Row(sequence, block_ids, position, position + 1, True, NO_POSITIONS, (), (), tail))
    return rows


def _agree(replayed: Tensor, launched: Tensor, is_exact: bool) -> bool:
    if is_exact:
        return torch.equal(replayed.view(torch.uint8), launched.view(torch.uint8))
    errors = (replayed.float() - launched.float()).norm(dim=1)
    return bool((errors <= _CUBLAS_TOLERANCE * launched.float().norm(dim=1)).all())
