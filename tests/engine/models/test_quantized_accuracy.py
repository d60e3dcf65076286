"""Whole quantized models against transformers in float32."""

import functools
import shutil

import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.models.decoder_loader import DecoderLoader
from ekiden_engine.models.ranks import Ranks
from ekiden_engine.models.weight_reader import WeightReader
from tests.engine.models.test_accuracy import is_within_bounds, prompt_logprobs
from tests.support.compressed_files import compress
from tests.support.engines import make_engine, random_tokens
from tests.support.models import load_in_float32, next_token_logprobs, save_random_model
from tests.support.quantized_files import (
    awq,
    fp8,
    gptq,
    modelopt_fp8,
    modelopt_nvfp4,
    open_folder,
    open_modules,
    quantize_folder,
    save_tensors,
)

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "vocab_size": 304}
PHI3 = {"family": "Phi3", "pad_token_id": 0, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}
QWEN3_MOE = {"family": "Qwen3Moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
PROMPT = random_tokens(0, 300)


def assert_scores_as(folder, model, num_exceptions=0):
    logprobs = prompt_logprobs(make_engine(folder, dtype="float32"), PROMPT)
    assert is_within_bounds(logprobs, next_token_logprobs(model, PROMPT), num_exceptions)


def group(name, targets, **changes):
    scheme = preset_name_to_scheme(name, targets)
    return scheme.model_copy(update={"weights": scheme.weights.model_copy(update=changes), "input_activations": None})


def save_compressed(folder, options, *groups):
    """Save a model with these config groups, and return it as the library expands it."""
    model = load_in_float32(save_random_model(folder / "dense", **SIZES | options))
    compressor = compress(model, {f"group_{index}": each for index, each in enumerate(groups)})
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.float()


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("options", "scheme"),
    [({"family": "Qwen2"}, group("W4A16_ASYM", ["Linear"], group_size=64)), (PHI3, group("FP8_DYNAMIC", ["Linear"]))],
)
def test_a_model_that_compressed_tensors_wrote_matches_transformers_on_the_same_files(tmp_path, options, scheme):
    save_compressed(tmp_path, options, scheme)
    expanding = transformers.CompressedTensorsConfig(dequantize=True)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_scores_as(tmp_path, load(tmp_path, dtype=torch.float32, quantization_config=expanding))


def test_mixed_config_groups_match_the_librarys_expansion(tmp_path):
    """transformers fails to expand these itself."""
    groups = (
        group("W4A16", ["Linear"], group_size=64),
        group("W8A16", ["re:.*v_proj", "Embedding"], group_size=32),
        group("FP8_DYNAMIC", ["re:.*o_proj", "lm_head"]),
        group("MXFP4A16", ["re:.*up_proj"]),
    )
    assert_scores_as(tmp_path, save_compressed(tmp_path, {}, *groups))


def test_block_fp8_has_the_values_that_transformers_gives_it(tmp_path):
    tensors, _ = fp8(torch.randn(256, 384, generator=torch.Generator().manual_seed(0)), 128, 128)
    checkpoint = open_modules(tmp_path, BLOCK_FP8, proj=tensors)
    expected = Fp8Dequantize(None).convert(tensors)["weight"]
    assert torch.equal(checkpoint.matrix("proj.weight", 256, 384).expand(), expected)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}},
}
# The model, its quantization_config, and the writer for each matrix. Embeddings, heads and routers are quantized too.
WRITTEN = {
    "gptq-phi3": (PHI3, GPTQ, lambda name: gptq),
    "gptq-tied": ({"tie_word_embeddings": True}, GPTQ, lambda name: functools.partial(gptq, sym=True)),
    "awq-mixtral": ({"family": "Mixtral", "num_local_experts": 8}, GPTQ | {"quant_method": "awq"}, lambda name: awq),
    "awq-partly": ({}, GPTQ | {"quant_method": "awq"}, lambda name: None if "k_proj" in name else awq),
    "fp8-qwen3-moe": (QWEN3_MOE, BLOCK_FP8, lambda name: functools.partial(fp8, height=128, width=128)),
    "modelopt-qwen3-moe": (QWEN3_MOE, MIXED, lambda name: modelopt_fp8 if "attn" in name else modelopt_nvfp4),
}


@pytest.fixture(scope="module", params=WRITTEN)
def written(request, tmp_path_factory):
    """The folder of a quantized model, and that of its expansion."""
    options, settings, choose_writer = WRITTEN[request.param]
    root = tmp_path_factory.mktemp(request.param)
    dense = save_random_model(root / "dense", **SIZES | options)
    folder = shutil.copytree(dense, root / "quantized")
    save_tensors(dense, quantize_folder(folder, settings, choose_writer))
    return folder, dense


def test_a_model_matches_transformers_on_its_expansion(written):
    folder, dense = written
    # Rounding the KV to float16 can tip a near tie between two experts.
    assert_scores_as(
        folder, load_in_float32(dense), num_exceptions=2 if read_model_config(folder).family.experts else 0
    )


def load_share(folder, rank, size):
    """The values of a rank's matrices in the first layer."""
    ranks = Ranks()
    ranks.rank, ranks.size = rank, size
    config = read_model_config(folder)
    reader = WeightReader(config, open_folder(folder), ReferenceOps(), False, ranks)
    attention, mlp = (block.body for block in DecoderLoader(reader, 8, config.vocab_size).layer(0))
    mlp = getattr(mlp, "experts", mlp)
    return [each.weight for each in (attention.qkv, attention.output, mlp.up, mlp.down)]


@pytest.mark.parametrize(("rank", "size"), [(0, 2), (1, 2), (3, 4)])
def test_a_ranks_share_is_its_share_of_the_expansion(written, rank, size):
    """Four ranks cut through groups of 32, and two through blocks of 128."""
    ours, expected = (load_share(folder, rank, size) for folder in written)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
