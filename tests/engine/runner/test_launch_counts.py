"""What a step of an 8B model asks of the host: launches, graphs and exchanges. Its tensors are meta tensors."""

from array import array
from collections import Counter
from unittest import mock

import pytest
import torch

from ekiden_engine.backends.cuda import launcher
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.config import EngineConfig
from ekiden_engine.group import collectives
from ekiden_engine.group.leading_model import LeadingModel
from ekiden_engine.loading import Source, load_model
from ekiden_engine.runner.runner import Runner
from ekiden_engine.scheduling.held_request import hold
from ekiden_engine.scheduling.plan import NO_POSITIONS, Row, StepPlan, no_pause
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import Submit
from gpu_checks.no_gpu import MetaCheckpoint, MetaGpu
from gpu_checks.shapes import VARIANTS, read_shape

NUM_LAYERS = 2
DECODES, MIXED, LONG = [1] * 12, [1] * 12 + [100, 50], [1] * 12 + [1000]


class Counting:
    """Rank 0 of a group of this size, with the other ranks left out."""

    def __init__(self, size, monkeypatch, num_layers=NUM_LAYERS, fallbacks=frozenset()):
        self.counts, self.exchanges, self.group = Counter(), mock.Mock(), mock.Mock()
        self.group.answers.return_value = []
        monkeypatch.setattr(launcher, "launch", lambda *_, **__: self.counts.update(["kernels"]))
        monkeypatch.setattr(collectives, "distributed", self.exchanges)
        gpu = MetaGpu(90)
        gpu.capture = self._capture
        ops = CudaOps(gpu, fallbacks=fallbacks)
        config = EngineConfig(model="random", max_model_len=1024, max_num_seqs=16)
        shape = read_shape(VARIANTS["8B"].shape | {"num_hidden_layers": num_layers})
        ranks = collectives.Collectives(0, size, ops) if size > 1 else None
        model = load_model(config, Source(shape, MetaCheckpoint(torch.bfloat16)), ops, ranks)
        if ranks is not None:
            model = LeadingModel(model, self.group, ranks, ops)
        self.info = config.describe(shape, 4096, backend="", threads=1, pid=0, kv_tokens=1 << 16, fingerprint={})
        self.runner = Runner(model, ops, ops.allocate_kv(ops.place(model.cache_specs), 64), self.info)
        self.runner.captured.capture_all()

    def plan(self, lengths):
        """A step with rows of these lengths, all of which end at position 1,000."""
        sequences = [Sequence(hold(Submit("", [0] * 1000), self.info), 0, 0, self.info) for _ in lengths]
        rows = [
            Row(sequence, array("i", range(63)), 1000 - length, 1000, length == 1, NO_POSITIONS, (0,))
            for sequence, length in zip(sequences, lengths, strict=True)
        ]
        return StepPlan(rows)

    def forward(self, lengths):
        self.counts.clear()
        self.exchanges.reset_mock()
        self.group.reset_mock()
        assert self.runner.forward(self.plan(lengths), no_pause).hidden is not None
        return +Counter(self.counts, exchanges=len(self.exchanges.mock_calls), commands=self.group.send.call_count)

    def _capture(self, compute, pool):
        result = compute()
        return lambda: self.counts.update(["graphs"]) or result


@pytest.mark.parametrize(("size", "expected"), [(1, {"graphs": 1}), (4, {"graphs": 1, "commands": 1})])
def test_a_decode_and_a_short_mixed_step_are_one_graph_launch(size, expected, monkeypatch):
    rank = Counting(size, monkeypatch)
    assert rank.forward(DECODES) == rank.forward(MIXED) == expected


def test_a_long_step_has_ten_kernels_in_a_layer_and_one_more_for_each_sum(monkeypatch):
    alone = Counting(1, monkeypatch).forward(LONG)
    assert alone["kernels"] <= 10 * NUM_LAYERS + 4
    num_sums = 2 * NUM_LAYERS
    # The batch is broadcast, and each sum is two exchanges, but for the last, which has only the rows' ends.
    expected = {"kernels": alone["kernels"] + num_sums, "exchanges": 1 + 2 * num_sums - 1, "commands": 1}
    assert Counting(4, monkeypatch).forward(LONG) == expected
