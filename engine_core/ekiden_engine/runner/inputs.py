"""The tensors that describe a step's rows. They keep their addresses, so that a captured step can be replayed."""

import itertools
from array import array

import numpy as np
import torch

from ekiden_engine.backends.batch import Batch, Insert
from ekiden_engine.backends.ops import Ops
from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.rounding import ceil_div
from ekiden_engine.scheduling.plan import Row
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import EngineInfo

_ALIGNMENT = 4  # In words. Triton compiles a kernel again for a pointer that is not 16-byte aligned.
_TAIL_FIELDS = "window_starts", "state_starts", "run_ends", "settled"


class BatchInputs:
    """Lays rows out as a `Batch`.

    All the fields are in one buffer, with the block tables last, so that one short copy uploads a step.
    """

    def __init__(self, info: EngineInfo, layout: CacheLayout, ops: Ops) -> None:
        num_tokens = info.max_num_batched_tokens
        num_rows = info.max_rows
        # A window may hold two chunks, while the host runs ahead.
        num_block_ids = num_rows * layout.num_blocks(info.max_sequence_len, chunk=2 * num_tokens)
        # Of `token_ids`, `positions`, `token_rows`, `row_starts`, `table_starts`, the tails' fields and `block_ids`.
        for_tails = [num_rows] * len(_TAIL_FIELDS) if layout.has_tail else []
        lengths = num_tokens, num_tokens, num_tokens, num_rows + 1, num_rows + 1, *for_tails, num_block_ids
        padded_lengths = [ceil_div(each, _ALIGNMENT) * _ALIGNMENT for each in lengths]
        self._starts = list(itertools.accumulate(padded_lengths, initial=0))
        self._words = np.zeros(self._starts[-1], np.int32).data
        self._host = torch.frombuffer(self._words, dtype=torch.int32)
        self._device = ops.upload(self._host)  # The same tensor, if the backend computes on the host.
        self._ops = ops
        self._layout = layout
        self._num_block_ids = 0
        self._max_len = info.max_sequence_len
        # Each row may draw, and the row that ends a prompt draws for its other choices too.
        self.drawn = ops.upload(torch.zeros(num_rows + info.max_num_seqs, dtype=torch.int32))
        # For each sequence that drew in the last step: its token, as `Batch.token_ids` would give it.
        self.next_token_ids: dict[Sequence, int] = {}

    def fill(self, rows: list[Row], num_padding_rows: int = 0) -> list[int]:
        """Upload the rows, and return where each starts among the step's tokens, and where the last ends.

        A row that reaches beyond its sequence's tokens must have just one.

        A step leaves the CPU's caches cold, and plain lists then cost less than a dozen kinds of numpy call.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        token_rows: list[int] = []
        row_starts = [0]
        for index, row in enumerate(rows):
            sequence, start, end = row.sequence, row.start, row.end
            assert not row.drafts or end - start == 1, "a verification must be split first"
            if start < sequence.num_tokens:
                token_ids += sequence.tokens(start, end)
            elif row.drafts:
                token_ids.append(row.drafts[-1])
            else:  # The step before has drawn it, and has not been committed yet.
                token_ids.append(self.next_token_ids.get(sequence, 0))
            if end - start == 1:
                positions.append(start)
                token_rows.append(index)
            else:
                positions += range(start, end)
                token_rows += [index] * (end - start)
            row_starts.append(len(positions))
        table_starts = [0, *itertools.accumulate([len(row.block_ids) for row in rows])]
        self._num_block_ids = table_starts.pop()

        token_ids += [0] * num_padding_rows
        positions += [-1] * num_padding_rows
        token_rows += range(len(rows), len(rows) + num_padding_rows)
        row_starts += range(row_starts[-1] + 1, len(positions) + 1)
        table_starts += [0] * num_padding_rows

        tables = [row.block_ids for row in rows]
        for_tails = self._lay_out_tails(rows, row_starts, tables) if self._layout.has_tail else []
        fields = token_ids, positions, token_rows, row_starts, table_starts, *for_tails, b"".join(tables)
        for start, values in zip(self._starts, fields, strict=False):
            words = array("i", values)
            self._words[start : start + len(words)] = words
        if self._device is not self._host:
            end = self._starts[-2] + self._num_block_ids
            self._ops.upload(self._host[:end], self._device[:end])
        return row_starts

    def batch(
        self,
        num_rows: int,
        num_tokens: int,
        num_decodes: int,
        ends_only: bool = False,
        inserts: tuple[Insert, ...] = (),
    ) -> Batch:
        """A batch whose tensors are views of the buffer, so that it shows whatever `fill` has put there last."""
        tail_names = _TAIL_FIELDS if self._layout.has_tail else ()
        lengths = num_tokens, num_tokens, num_tokens, num_rows + 1, *[num_rows] * (1 + len(tail_names)), len(self._host)
        token_ids, positions, token_rows, row_starts, table_starts, *for_tails, block_ids = (
            self._device[start : start + length] for start, length in zip(self._starts, lengths, strict=False)
        )
        return Batch(
            token_ids=token_ids,
            drawn=self.drawn,
            positions=positions,
            token_rows=token_rows,
            row_starts=row_starts,
            table_starts=table_starts,
            block_ids=block_ids,
            num_decodes=num_decodes,
            max_len=self._max_len,
            ends_only=ends_only,
            num_block_ids=self._num_block_ids,
            inserts=inserts,
            **dict(zip(tail_names, for_tails, strict=True)),
        )

    def _lay_out_tails(self, rows: list[Row], row_starts: list[int], tables: list["array[int]"]) -> list[list[int]]:
        """Append the rows' tails to `tables`, and return the values of `_TAIL_FIELDS`."""
        layout = self._layout
        run_ends = row_starts[:-1]  # Empty, which is right for padding.
        window_starts, state_starts, settled = ([0] * len(run_ends) for _ in range(3))
        first = 0
        for index, row in enumerate(rows):
            if index and row.sequence is rows[index - 1].sequence:
                window_starts[index] = window_starts[first]
            else:
                first, tail = index, row.tail
                if layout.num_window_tables:  # A draft model has none, whatever its target has.
                    window_starts[index] = self._num_block_ids - tail.first_window_block * layout.num_window_tables
                    tables.append(tail.window_ids)
                    self._num_block_ids += len(tail.window_ids)
                state_starts[index], settled[index] = self._num_block_ids, row.settled(layout.block_size)
                tables.append(tail.state_ids[: layout.num_state_blocks])
                self._num_block_ids += layout.num_state_blocks
            run_ends[first] = row_starts[index + 1]
        return [window_starts, state_starts, run_ends, settled]
