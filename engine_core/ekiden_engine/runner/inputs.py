"""The tensors that describe a step's rows. They keep their addresses, so that a captured step can be replayed."""

import itertools

import numpy as np
import torch

from ekiden_engine.backends.ops import Batch, Ops
from ekiden_engine.scheduling.plan import Row
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.messages import EngineInfo

_ALIGNMENT = 4  # In words. Triton compiles a kernel again for a pointer that is not 16-byte aligned.


class BatchInputs:
    """All the fields are in one buffer, with the block tables last, so that one short copy uploads a step."""

    def __init__(self, info: EngineInfo, ops: Ops) -> None:
        num_tokens, num_rows = info.max_num_batched_tokens, info.max_rows
        lengths = [num_tokens] * 3 + [num_rows + 1] * 2 + [num_rows * -(-info.max_sequence_len // info.block_size)]
        self._starts = list(itertools.accumulate((each + -each % _ALIGNMENT for each in lengths), initial=0))
        self._host = np.zeros(self._starts[-1], np.int32)
        self._device = ops.upload(torch.from_numpy(np.zeros(self._starts[-1], np.int32)))
        self._ops = ops
        self._max_len = info.max_sequence_len
        self.drawn = ops.upload(torch.zeros(num_rows, dtype=torch.int32))
        # For each sequence that drew in the last step: its token, as `Batch.token_ids` would give it.
        self.next_token_ids: dict[Sequence, int] = {}

    def fill(self, rows: list[Row], num_padding_rows: int = 0) -> list[int]:
        """Upload the rows, and return where each starts among the step's tokens, and where the last ends."""
        token_ids: list[int] = []
        positions: list[int] = []
        token_rows: list[int] = []
        block_ids: list[int] = []
        row_starts, table_starts = [0], []
        for index, row in enumerate(rows):
            known = row.sequence.token_ids[row.start : row.end]
            token_ids += known or row.drafts[-1:] or [self.next_token_ids.get(row.sequence, 0)]
            positions += range(row.start, row.end)
            token_rows += [index] * (row.end - row.start)
            row_starts.append(len(token_ids))
            table_starts.append(len(block_ids))
            block_ids += row.block_ids
        for index in range(len(rows), len(rows) + num_padding_rows):
            token_ids.append(0)
            positions.append(-1)
            token_rows.append(index)
            row_starts.append(len(token_ids))
            table_starts.append(0)
        fields = token_ids, positions, token_rows, row_starts, table_starts, block_ids
        for start, values in zip(self._starts, fields, strict=False):
            self._host[start : start + len(values)] = values
        end = self._starts[-2] + len(block_ids)
        self._ops.upload(torch.from_numpy(self._host[:end]), self._device[:end])
        return row_starts

    def batch(self, num_rows: int, num_tokens: int, num_decodes: int) -> Batch:
        lengths = num_tokens, num_tokens, num_tokens, num_rows + 1, num_rows, len(self._host)
        token_ids, positions, token_rows, row_starts, table_starts, block_ids = (
            self._device[start : start + length] for start, length in zip(self._starts, lengths, strict=False)
        )
        return Batch(
            token_ids,
            self.drawn,
            positions,
            token_rows,
            row_starts,
            table_starts,
            block_ids,
            num_decodes,
            self._max_len,
        )
