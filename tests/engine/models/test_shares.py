"""Each family's weights, shared out among ranks, add up to the whole model. The ranks are threads here."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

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
from tests.support.gguf_converter import convert
from tests.support.models import save_random_model
from tests.support.quantized_files import fp8, gptq, quantize_folder, save_tensors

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


def assert_split_head_gives_the_same_bits(path, size, quantization=None):
    config = EngineConfig(model=str(path), quantization=quantization)
    source = open_source(config, path)
    hidden = torch.randn(3, source.config.hidden_size)

    def logits(ranks):
        ops = CpuOps(1)
        return load_model(config, source, ops, ranks).logits(ops.matrix(hidden)).clone()

    whole, parts, barrier = logits(Ranks()), [None] * size, threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        assert next(pool.map(lambda rank: logits(ThreadRanks(rank, parts, barrier)), range(size))).equal(whole)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_head_that_is_split_by_vocabulary_gives_the_same_bits(tmp_path, is_tied, quantization):
    folder = save_random_model(tmp_path, vocab_size=101, tie_word_embeddings=is_tied)
    assert_split_head_gives_the_same_bits(folder, 2, quantization)


@pytest.mark.parametrize("form", ["tied Q6_K", "Q8_0", "gptq", "fp8 in blocks"])
def test_so_does_a_head_that_is_stored_quantized(tmp_path, form):
    """The shares of four ranks start within a block of scales, and the last overlaps the one before it."""
    sizes = {"vocab_size": 200, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    path = save_random_model(tmp_path / "model", tie_word_embeddings="tied" in form, **sizes)
    if form == "gptq":
        settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
        quantize_folder(path, settings, lambda name: gptq if "lm_head" in name else None)
    elif form == "fp8 in blocks":
        settings, writer = {"quant_method": "fp8", "weight_block_size": [128, 128]}, partial(fp8, height=128, width=128)
        quantize_folder(path, settings, lambda name: writer if "lm_head" in name else None)
    else:
        path = convert(path).quantize(lambda name: form.split()[-1]).write(tmp_path / "model.gguf")
    assert_split_head_gives_the_same_bits(path, 4)
