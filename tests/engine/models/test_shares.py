"""Each family's weights, shared out among ranks, add up to the whole model. The ranks are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.config import EngineConfig
from ekiden_engine.loading import load_model, open_source
from ekiden_engine.models.ranks import Ranks
from tests.engine.backends.test_cpu_kernels import batch, ints
from tests.support.engines import random_tokens
from tests.support.families import FAMILIES, save_family
from tests.support.models import save_random_model
from tests.support.quantized_files import save_tensors

LENGTH = 45


class ThreadRanks(Ranks):
    def __init__(self, rank, parts, barrier):
        self.rank, self.size, self._parts, self._barrier = rank, len(parts), parts, barrier

    def gather(self, x):
        self._parts[self.rank] = x
        self._barrier.wait()
        parts = self._parts.copy()
        self._barrier.wait()
        return parts

    def sum(self, x):
        return sum(self.gather(x))


def hidden_states(folder, ranks):
    config, ops = EngineConfig(model=str(folder), max_model_len=LENGTH), ReferenceOps()
    model = load_model(config, open_source(config, folder), ops, ranks)
    placement = ops.place(model.cache_specs)
    num_blocks = placement.layout.num_blocks(LENGTH, chunk=LENGTH)
    first_state_block = num_blocks - placement.layout.num_state_blocks
    tails = {"window_starts": 3, "state_starts": first_state_block, "run_ends": LENGTH, "settled": 0}
    row = batch(random_tokens(0, LENGTH), 0, list(range(num_blocks)), drawn=[0])
    row = replace(row, **{name: ints([value]) for name, value in tails.items()})
    return model.forward(row, ops.allocate_kv(placement, num_blocks))


def assert_shares_add_up(folder, size):
    parts, barrier = [None] * size, threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        shared = list(pool.map(lambda rank: hidden_states(folder, ThreadRanks(rank, parts, barrier)), range(size)))
    torch.testing.assert_close(shared[0], hidden_states(folder, Ranks()), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_two_ranks(name, tmp_path):
    assert_shares_add_up(save_family(name, tmp_path), 2)


@pytest.mark.parametrize("name", ["minimax-m2", "gemma4"])
def test_more_ranks_than_kv_heads(name, tmp_path):
    assert_shares_add_up(save_family(name, tmp_path, num_attention_heads=8), 4)


def test_a_width_that_ranks_cannot_share_equally_is_cut_between_quantized_groups(tmp_path):
    folder = save_family("gpt-oss-mxfp4", tmp_path, intermediate_size=160, num_attention_heads=8)
    assert_shares_add_up(folder, 4)


def test_gemma_4_may_keep_its_experts_a_level_down(tmp_path):
    folder = save_family("gemma4-moe", tmp_path)
    expected, tensors = hidden_states(folder, Ranks()), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        layer, _, part = name.partition(".experts.")
        for index, matrix in enumerate(tensors.pop(name)):
            parts = zip(("gate_proj", "up_proj"), matrix.chunk(2), strict=True) if "gate" in part else [(part, matrix)]
            tensors |= {f"{layer}.moe.experts.{index}.{own}.weight": values.clone() for own, values in parts}
    save_tensors(folder, tensors)
    assert torch.equal(hidden_states(folder, Ranks()), expected)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_head_that_is_split_by_vocabulary_gives_the_same_bits(tmp_path, is_tied, quantization):
    folder = save_random_model(tmp_path, vocab_size=101, tie_word_embeddings=is_tied)
    config = EngineConfig(model=str(folder), quantization=quantization)
    source = open_source(config, folder)
    hidden = torch.randn(3, source.config.hidden_size)

    def logits(ranks):
        ops = CpuOps(1)
        return load_model(config, source, ops, ranks).logits(ops.matrix(hidden)).clone()

    whole, parts, barrier = logits(Ranks()), [None] * 2, threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        assert next(pool.map(lambda rank: logits(ThreadRanks(rank, parts, barrier)), range(2))).equal(whole)
