"""Adapters that PEFT wrote, on each family and format, against PEFT's own logprobs. Any ranks are threads here."""

import shutil
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

from ekiden_engine.adapters.store import AdapterStore
from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.config import EngineConfig
from ekiden_engine.loading import open_source
from ekiden_engine.models.decoder import Decoder
from ekiden_engine.models.decoder_loader import DecoderLoader
from ekiden_engine.models.ranks import Ranks
from ekiden_engine.models.weight_reader import WeightReader
from tests.engine.backends.test_cpu_kernels import batch, ints
from tests.engine.checkpoint.gguf.test_architectures import DEEPSEEK_YARN
from tests.engine.models.test_accuracy import INT8_BOUND, is_within_bounds
from tests.engine.models.test_shares import ThreadRanks
from tests.support.adapters import save_adapter
from tests.support.engines import random_tokens
from tests.support.families import FAMILIES, load_reference, save_family
from tests.support.gguf_converter import convert
from tests.support.models import load_in_float32, next_token_logprobs, save_random_model
from tests.support.quantized_files import gptq, quantize_folder, save_tensors

PROMPT = random_tokens(0, 60)
NEAR_LLAMA = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "phi3": {"family": "Phi3", "pad_token_id": 0},
    "gemma3": {"family": "Gemma3", "head_dim": 16},
}
AS_GGUF_HOLDS_THEM = {"qwen3-next": {"mlp_only_layers": []}, "deepseek-v3": DEEPSEEK_YARN}
ONE_OF_EACH_LAYOUT = ["qwen3.5-moe", "qwen3-next", "gemma4-e", "nemotron-h-latent", "deepseek-v3", "minimax-m2"]
ALL_FAMILIES = [
    *NEAR_LLAMA,
    *ONE_OF_EACH_LAYOUT,
    *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES if name not in ONE_OF_EACH_LAYOUT),
]


def save_base(name, folder, **overrides):
    """Its folder, and transformers' model of it. Every expert is chosen, so that no choice is a near tie."""
    if name in NEAR_LLAMA:
        return folder, load_in_float32(save_random_model(folder, **NEAR_LLAMA[name]))
    options = FAMILIES[name].options
    overrides |= {key: 6 for key in ("num_experts_per_tok", "top_k_experts") if key in options}
    if "n_group" in options:
        overrides |= {"n_routed_experts": 6, "n_group": 1, "topk_group": 1}
    return folder, load_reference(save_family(name, folder, **overrides))


def load_adaptable(path, ops, ranks=None, max_rank=16):
    source, store = open_source(EngineConfig(model=str(path)), path), AdapterStore(ops, 2, max_rank)
    reader = WeightReader(source.config, source.checkpoint, ops, False, ranks or Ranks(), store)
    return Decoder(DecoderLoader(reader, len(PROMPT), source.config.vocab_size)), store


def logprobs_with(adapter, path, ops, ranks=None):
    model, store = load_adaptable(path, ops, ranks)
    store.load("only", adapter)
    store.fill(1, "only")
    placement, length = ops.place(model.cache_specs), len(PROMPT)
    num_blocks = placement.layout.num_blocks(length, chunk=length)
    first_state_block = num_blocks - placement.layout.num_state_blocks
    tails = {"window_starts": 4, "state_starts": first_state_block, "run_ends": length, "settled": length - 1}
    row = batch(PROMPT, 0, list(range(num_blocks)), drawn=[0])
    row = replace(row, adapter_slots=ints([1] * length), **{name: ints([value]) for name, value in tails.items()})
    logits = model.logits(model.forward(row, ops.allocate_kv(placement, num_blocks)))
    return logits.log_softmax(-1)[torch.arange(length - 1), PROMPT[1:]]


def logprobs_on_two_ranks(adapter, path):
    parts, barrier = [None] * 2, threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as pool:
        ranks = [ThreadRanks(rank, parts, barrier) for rank in range(2)]
        return next(pool.map(partial(logprobs_with, adapter, path, ReferenceOps()), ranks))


def without_each_kind_of_module(adapted):
    """Yield the name of each kind, while PEFT goes without its updates."""
    by_kind = defaultdict(list)
    for name, module in adapted.named_modules():
        if isinstance(module, LoraLayer):
            by_kind[name.rpartition(".")[2]].append(module)
    for kind, modules in by_kind.items():
        for module in modules:
            module.set_scale("default", 0)
        yield kind
        for module in modules:
            module.set_scale("default", 1)


@pytest.fixture(scope="module")
def ops():
    return CpuOps(1)


@pytest.mark.parametrize("name", ALL_FAMILIES)
def test_every_projection_is_adapted_as_peft_does_it(tmp_path, ops, name):
    folder, model = save_base(name, tmp_path / "base")
    adapted = save_adapter(model, tmp_path / "adapter")
    expected, logprobs = next_token_logprobs(adapted, PROMPT), logprobs_with(tmp_path / "adapter", folder, ops)
    assert is_within_bounds(logprobs, expected)
    assert is_within_bounds(logprobs_on_two_ranks(tmp_path / "adapter", folder), expected)
    for kind in without_each_kind_of_module(adapted):
        assert not is_within_bounds(logprobs, next_token_logprobs(adapted, PROMPT)), kind


@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")  # A key matches whole words, so "proj" is idle.
@pytest.mark.parametrize(
    "options",
    [
        {"r": 16, "lora_alpha": 3, "use_rslora": True},
        {"rank_pattern": {"q_proj": 3, r"layers\.1\..*": 13}, "alpha_pattern": {"0.mlp.up_proj": 20, "[kv]_proj": 2.5}},
        {"alpha_pattern": {"^model.layers.0.self_attn.o_proj": 30, "proj": 1, "(gate|up)_proj": 16}},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1], "lora_dropout": 0.1, "r": 1},
        {"target_modules": "all-linear", "init_lora_weights": "gaussian"},
    ],
    ids=["rslora", "patterns", "anchors", "some modules", "all-linear"],
)
def test_options_that_choose_and_scale_the_updates(tmp_path, tiny_folder, ops, options):
    adapted = save_adapter(load_in_float32(tiny_folder), tmp_path, **options)
    assert is_within_bounds(logprobs_with(tmp_path, tiny_folder, ops), next_token_logprobs(adapted, PROMPT))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_may_be_saved_in_16_bits(tmp_path, tiny_folder, ops, dtype):
    save_adapter(load_in_float32(tiny_folder), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: each.to(dtype) for name, each in load_file(path).items()}, path)
    adapted = PeftModel.from_pretrained(load_in_float32(tiny_folder), tmp_path)
    assert is_within_bounds(logprobs_with(tmp_path, tiny_folder, ops), next_token_logprobs(adapted, PROMPT))


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3.5", "qwen3-next", "deepseek-v3"])
def test_an_adapter_fits_a_gguf_file_whose_rows_are_reordered(tmp_path, ops, name):
    folder, model = save_base(name, tmp_path / "base", **AS_GGUF_HOLDS_THEM.get(name, {}))
    adapted = save_adapter(model, tmp_path / "adapter")
    path = convert(folder).write(tmp_path / "base.gguf")
    assert is_within_bounds(logprobs_with(tmp_path / "adapter", path, ops), next_token_logprobs(adapted, PROMPT))


def test_an_adapter_is_not_merged_into_a_quantized_base(tmp_path, ops):
    dense = save_random_model(tmp_path / "dense", hidden_size=96, intermediate_size=128)
    folder = shutil.copytree(dense, tmp_path / "gptq")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    save_tensors(dense, quantize_folder(folder, settings, lambda name: gptq if "_proj" in name else None))
    adapter = tmp_path / "adapter"
    expected = next_token_logprobs(save_adapter(load_in_float32(dense), adapter), PROMPT)
    assert is_within_bounds(logprobs_with(adapter, folder, ops), expected)
    assert (logprobs_with(adapter, folder, CpuOps(1, "auto")) - expected).abs().mean() < INT8_BOUND
