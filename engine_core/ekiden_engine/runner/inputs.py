"""The tensors that describe a step's rows. They keep their addresses, so that a captured step can be replayed."""

import itertools
from typing import Any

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
        self._num_block_ids = 0
        self._max_len = info.max_sequence_len
        self.drawn = ops.upload(torch.zeros(num_rows, dtype=torch.int32))
        # For each sequence that drew in the last step: its token, as `Batch.token_ids` would give it.
        self.next_token_ids: dict[Sequence, int] = {}

    def fill(self, rows: list[Row], num_padding_rows: int = 0) -> list[int]:
        """Upload the rows, and return where each starts among the step's tokens, and where the last ends."""
        token_ids: list[int] = []
        for row in rows:
            known = row.sequence.token_ids[row.start : row.end]
            token_ids += known or row.drafts[-1:] or [self.next_token_ids.get(row.sequence, 0)]
        token_ids += [0] * num_padding_rows
        starts = np.array([row.start for row in rows] + [-1] * num_padding_rows, np.int32)
        lengths = np.array([row.end - row.start for row in rows] + [1] * num_padding_rows, np.int32)
        row_starts = np.concatenate([[0], lengths.cumsum()])
        token_rows = np.arange(len(lengths)).repeat(lengths)
        positions = np.arange(len(token_ids)) + (starts - row_starts[:-1])[token_rows]
        table_starts = [0, *itertools.accumulate(len(row.block_ids) for row in rows)]
        self._num_block_ids = table_starts.pop()
        block_ids = np.frombuffer(b"".join([row.block_ids for row in rows]), np.int32)
        fields: tuple[Any, ...] = (
            token_ids,
            positions,
            token_rows,
            row_starts,
            table_starts + [0] * num_padding_rows,
            block_ids,
        )
        for start, values in zip(self._starts, fields, strict=False):
            self._host[start : start + len(values)] = values
        end = self._starts[-2] + len(block_ids)
        self._ops.upload(torch.from_numpy(self._host[:end]), self._device[:end])
        return list(row_starts.tolist())

    def batch(self, num_rows: int, num_tokens: int, num_decodes: int, ends_only: bool = False) -> Batch:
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
            ends_only,
            self._num_block_ids,
        )
