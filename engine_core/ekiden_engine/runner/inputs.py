"""The tensors that describe a step's rows. They keep their addresses, so that a captured step can be replayed."""

import numpy as np
import torch

from ekiden_engine.backends.ops import Batch
from ekiden_engine.scheduling.plan import Row
from ekiden_transport.messages import EngineInfo


class BatchInputs:
    def __init__(self, info: EngineInfo) -> None:
        self._token_ids, self._positions, self._token_rows = np.zeros((3, info.max_num_batched_tokens), np.int32)
        self._row_starts = np.zeros(info.max_num_seqs + 1, np.int32)
        self._block_tables = np.zeros((info.max_num_seqs, -(-info.max_sequence_len // info.block_size)), np.int32)

    def fill(self, rows: list[Row]) -> list[int]:
        """Write the rows, and return where each starts among the step's tokens, and where the last ends."""
        token_ids: list[int] = []
        positions: list[int] = []
        token_rows: list[int] = []
        row_starts = [0]
        for index, row in enumerate(rows):
            token_ids += row.sequence.token_ids[row.start : row.end]
            positions += range(row.start, row.end)
            token_rows += [index] * (row.end - row.start)
            row_starts.append(len(token_ids))
            self._block_tables[index, : len(row.block_ids)] = row.block_ids
        self._token_ids[: len(token_ids)] = token_ids
        self._positions[: len(token_ids)] = positions
        self._token_rows[: len(token_ids)] = token_rows
        self._row_starts[: len(row_starts)] = row_starts
        return row_starts

    def batch(self, num_rows: int, num_tokens: int) -> Batch:
        return Batch(
            token_ids=torch.from_numpy(self._token_ids[:num_tokens]),
            positions=torch.from_numpy(self._positions[:num_tokens]),
            token_rows=torch.from_numpy(self._token_rows[:num_tokens]),
            row_starts=torch.from_numpy(self._row_starts[: num_rows + 1]),
            block_tables=torch.from_numpy(self._block_tables[:num_rows]),
        )
