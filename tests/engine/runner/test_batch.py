"""A batch is the whole input of a forward pass, so all of it must reach the other ranks."""

import dataclasses

import torch

from ekiden_engine.backends.batch import Batch, Insert
from ekiden_engine.backends.reference import ReferenceOps


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def as_lists(value):
    if isinstance(value, tuple):
        return list(map(as_lists, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def test_a_batch_is_rebuilt_from_its_header_and_tensors_without_its_unused_block_ids():
    batch = Batch(
        token_ids=ints(-1, 8, 9),
        drawn=ints(7, 0),
        positions=ints(20, 0, 1),
        token_rows=ints(0, 1, 1),
        row_starts=ints(0, 1, 3),
        table_starts=ints(0, 2),
        block_ids=ints(4, 5, 6, 99, 99),
        num_decodes=1,
        max_len=64,
        ends_only=True,
        num_block_ids=3,
        inserts=(Insert(torch.rand(2, 4), ints(-1, 0, 1)), Insert(torch.rand(1, 4), ints(0, -1, -1))),
    )
    header, tensors = batch.serialize()

    def receive(shape, dtype):
        tensor = tensors.pop(0)
        assert (tensor.shape, tensor.dtype) == (shape, dtype)
        return tensor

    rebuilt = Batch.deserialize(header, receive, ReferenceOps().matrix)
    assert not tensors
    expected = dataclasses.replace(batch, block_ids=ints(4, 5, 6))
    assert as_lists(dataclasses.astuple(rebuilt)) == as_lists(dataclasses.astuple(expected))
