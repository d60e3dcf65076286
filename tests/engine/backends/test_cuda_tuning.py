"""Tuning takes the fastest tile that gives the plain tile's bits, and remembers it. The stand-in's clock is planted."""

from unittest import mock

import pytest
import torch

from ekiden_engine.backends.cuda import launcher, tiles
from ekiden_engine.backends.cuda.fallbacks import RestartNeededError
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test.ops import SelfTestingOps
from ekiden_engine.backends.cuda.self_test.trial import Trial
from ekiden_engine.backends.cuda.self_test.tuning import Matmul, gives_plain_sums
from ekiden_engine.backends.parts import Experts, Routing
from ekiden_engine.weight import Weight
from gpu_checks.quantized import random_weight
from tests.support import faults
from tests.support.gpu import only_without_gpu, open_gpu


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return tmp_path


def matrix(*shape):
    return Weight(torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 16)


def timed_ops(**options):
    """On its GPU, a matmul takes as long as its tile is wide."""

    def time(compute):
        with mock.patch.object(launcher, "launch") as launch:
            compute()
        kernel, _, *values = launch.call_args.args
        return values[kernel.arg_names.index("columns_per_tile")]

    ops = SelfTestingOps(open_gpu(), **options)
    ops.num_runs, ops.gpu.has_clock, ops.gpu.time = 1, True, mock.Mock(side_effect=time)
    return ops


def start(ops):
    """The width of the tile that a decode then takes, and its result."""
    layer, x = ops.prepare_linear(matrix(64, 256)), ops.matrix(matrix(1, 256).codes)
    ops.self_test(lambda: ops.linear(x, layer), max_tokens=1)
    return ops.tiles.best(1, layer).columns, ops.logits(x, layer).tolist()


@only_without_gpu
def test_the_fastest_tile_is_taken_and_remembered_and_changes_nothing():
    plain_width, expected = start(timed_ops(fallbacks=frozenset({"no-tuning"})))
    first, later = timed_ops(), timed_ops()
    assert plain_width == 128
    assert start(first) == start(later) == (32, expected)
    assert first.gpu.time.called
    assert not later.gpu.time.called
    assert not first.fallbacks


@only_without_gpu
@pytest.mark.parametrize("damage", [b"", b'{"1": [64, 3', b"\xff\xfe", b'{"1": [64, 8, 4, 4, 64, false]}', b"[]"])
def test_a_damaged_record_is_timed_again(damage, cache_folder):
    start(timed_ops())
    (record,) = cache_folder.glob("*/tiles.json")
    record.write_bytes(damage)
    assert start(timed_ops())[0] == 32


@only_without_gpu
@pytest.mark.parametrize("is_remembered", [False, True])
def test_a_tile_with_other_sums_is_passed_over_with_no_fallback(is_remembered):
    if is_remembered:
        start(timed_ops())
    with faults.tile_with_other_sums(columns=32):
        assert start(ops := timed_ops())[0] == (128 if is_remembered else 64)
    assert not ops.fallbacks


@only_without_gpu
def test_an_illegal_access_asks_for_a_new_process_without_tuning():
    ops = timed_ops()
    with faults.crashing_tile(ops.gpu, columns=32), pytest.raises(RestartNeededError, match=r"fallbacks no-tuning$"):
        start(ops)


@only_without_gpu
def test_experts_are_tuned_for_each_number_of_rows():
    ops = timed_ops()
    up = ops.prepare_gated_linear(matrix(3, 16, 128), matrix(3, 16, 128))
    experts = Experts(ops.prepare_linear(matrix(3, 128)), up, ops.prepare_linear(matrix(3, 128, 16)), Routing(2, True))
    x = ops.matrix(matrix(5, 128).codes)
    expected = ops.mix_experts(x, experts)
    ops.self_test(lambda: ops.mix_experts(x, experts), max_tokens=5)
    assert list(ops.tiles.tuned[up.kind]) == [8, 64]
    assert ops.tiles.best(10, up).columns < ops.tiles.plain(10, up).columns
    assert torch.equal(ops.mix_experts(x, experts), expected)


@pytest.mark.parametrize("form", [None, "Q4_K"])
def test_every_candidate_gives_the_plain_sums(form):
    ops = CudaOps(open_gpu())
    layer = ops.prepare_linear(random_weight(form, 40, 512) if form else matrix(40, 496))
    candidates = set().union(*ops.tiles.candidates(4096, layer).values())
    assert any(tile.is_swapped for tile in candidates)
    assert any(tile.inputs > tiles.DEPTH for tile in candidates)
    for tile in candidates:
        assert gives_plain_sums(Trial(ops, 1, 1), Matmul([layer], torch.bfloat16, 1), tile), tile
