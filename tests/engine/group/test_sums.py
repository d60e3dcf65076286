"""The sum over ranks: its bits, and the bytes that it moves. The ranks are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test.ranks import check_add_parts
from ekiden_engine.backends.cuda.self_test.trial import Trial
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.group import collectives
from ekiden_engine.models.ranks import Ranks
from tests.support.gpu import open_gpu


class ThreadExchanges:
    """Stands in for torch.distributed, and counts the bytes that each rank receives from the others."""

    def __init__(self, size):
        self.local = threading.local()
        self.received = [[] for _ in range(size)]
        self._inputs, self._barrier = [None] * size, threading.Barrier(size, timeout=60)

    def all_gather_single(self, output, own):
        self._exchange(output, own, lambda each: each)

    all_gather_into_tensor = all_gather_single

    def all_to_all_single(self, output, own):
        self._exchange(output, own, lambda each: each.chunk(len(self._inputs))[self.local.rank])

    def _exchange(self, output, own, pick):
        self._inputs[self.local.rank] = own.clone()
        self._barrier.wait()
        output.copy_(torch.cat([pick(each) for each in self._inputs]))
        self.received[self.local.rank].append(output.nbytes - pick(own).nbytes)
        self._barrier.wait()


def add_up(terms, monkeypatch):
    """Each rank's sum, and the bytes of each exchange."""
    exchanges = ThreadExchanges(len(terms))
    monkeypatch.setattr(collectives, "distributed", exchanges)

    def on_rank(rank):
        exchanges.local.rank = rank
        return collectives.Collectives(rank, len(terms), ReferenceOps()).sum(terms[rank])

    with ThreadPoolExecutor(len(terms)) as pool:
        return list(pool.map(on_rank, range(len(terms)))), exchanges.received[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("size", "num_rows", "width"), [(2, 3, 64), (3, 1, 7), (3, 901, 1000), (4, 512, 1024)])
@pytest.mark.parametrize("spare_columns", [0, 5])
def test_a_sum_is_in_rank_order_at_any_size(size, num_rows, width, dtype, spare_columns, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    terms = list(torch.randn(size, num_rows, width + spare_columns, generator=generator).to(dtype)[..., :width])
    expected = sum(each.float() for each in terms).to(dtype)
    assert all(each.equal(expected) for each in add_up(terms, monkeypatch)[0])


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_small_sum_is_one_exchange_and_a_large_one_moves_what_an_all_reduce_does(size, monkeypatch):
    small, large = (list(torch.zeros(size, num_rows, 4096, dtype=torch.bfloat16)) for num_rows in (16, 128))
    assert add_up(small, monkeypatch)[1] == [(size - 1) * small[0].nbytes]
    assert sum(add_up(large, monkeypatch)[1]) == 2 * (size - 1) * large[0].nbytes // size


def test_the_kernel_adds_as_torch_does():
    parts = torch.zeros(3, 16, dtype=torch.bfloat16)
    check_add_parts(Trial(CudaOps(open_gpu()), 1, 1), parts, parts[0])


@pytest.mark.parametrize(("size", "vocab_size"), [(2, 128256), (3, 50257), (8, 100), (4, 5)])
def test_the_shares_of_a_vocabulary_are_of_one_size_and_cover_it(size, vocab_size):
    ranks = Ranks()
    ranks.size = size
    shares = [range(vocab_size)[share] for share in ranks.vocabulary_shares(vocab_size)]
    assert len(set(map(len, shares))) == 1
    assert set().union(*shares) == set(range(vocab_size))
