"""Quantized checkpoints of the families that depart far from Llama, against transformers on their expansions."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.engine.models.test_families import PROMPT, assert_scores_as
from tests.engine.models.test_quantized_accuracy import BLOCK_FP8, MIXED
from tests.support.engines import make_engine
from tests.support.families import SIGMOID_EXPERTS, load_reference, save_family
from tests.support.models import edit_json
from tests.support.quantized_files import fp8, modelopt_fp8, modelopt_nvfp4, quantize_folder, save_tensors

block_fp8 = functools.partial(fp8, height=128, width=128)
LEFT_DENSE = ("embed", "lm_head", "visual", "vision", "projector", ".gate.", "router", "_gate.", "_proj_a", "_proj_b")


def in_block_fp8(name):
    return block_fp8


def in_modelopt(name):
    return modelopt_nvfp4 if "expert" in name else modelopt_fp8


def in_mistrals_fp8(name):
    return functools.partial(fp8, store=torch.squeeze)


ALL_EXPERTS = {"num_experts_per_tok": 6}  # So every matrix counts for every token, and no choice is a near tie.
FOR_NVFP4 = {"hidden_size": 80, "moe_intermediate_size": 32}  # Its inputs come in groups of 16.
# The family, its sizes, its quantization_config, and each matrix's writer. Heads cut through the blocks of 128.
WRITTEN = {
    "fp8-deepseek-v3": (
        "deepseek-v3",
        {"hidden_size": 144, "kv_lora_rank": 132} | SIGMOID_EXPERTS | ALL_EXPERTS,
        BLOCK_FP8,
        in_block_fp8,
    ),
    "fp8-qwen3.5-moe": ("qwen3.5-moe", {"hidden_size": 144, "stacked": False}, BLOCK_FP8, in_block_fp8),
    "fp8-qwen3-next": ("qwen3-next", {"hidden_size": 144}, BLOCK_FP8, in_block_fp8),
    "fp8-mistral3": ("mistral3", {}, BLOCK_FP8 | {"weight_block_size": None}, in_mistrals_fp8),
    "nvfp4-qwen3.5-moe": (
        "qwen3.5-moe",
        FOR_NVFP4 | {"shared_expert_intermediate_size": 48, "stacked": False},
        MIXED,
        in_modelopt,
    ),
    "nvfp4-nemotron-h": ("nemotron-h", FOR_NVFP4 | {"moe_shared_expert_intermediate_size": 48}, MIXED, in_modelopt),
}


def assert_scores_as_expanded(folder, dense):
    assert_scores_as(load_reference(dense), make_engine(folder, dtype="float32"), PROMPT[:200])


@pytest.mark.parametrize(("name", "overrides", "settings", "choose_writer"), WRITTEN.values(), ids=WRITTEN)
def test_a_family_matches_transformers_on_its_expansion(tmp_path, name, overrides, settings, choose_writer):
    dense = save_family(name, tmp_path / "dense", **ALL_EXPERTS | overrides)
    folder = shutil.copytree(dense, tmp_path / "quantized")

    def choose(tensor_name):
        return None if any(part in tensor_name for part in LEFT_DENSE) else choose_writer(tensor_name)

    save_tensors(dense, quantize_folder(folder, settings, choose))
    assert_scores_as_expanded(folder, dense)


def test_gemma4s_experts_may_come_singly_in_nvfp4(tmp_path):
    dense = save_family("gemma4-moe", tmp_path / "dense", top_k_experts=6, **FOR_NVFP4)
    folder = shutil.copytree(dense, tmp_path / "quantized")
    expanded, stored = load_file(dense / "model.safetensors"), {}
    for name, tensor in expanded.items():
        experts, _, last = name.rpartition(".")
        if not experts.endswith("experts"):
            stored[name] = tensor
            continue
        expanded[name] = tensor.float()
        projections = ["gate_proj", "up_proj"] if last == "gate_up_proj" else ["down_proj"]
        for index, matrices in enumerate(expanded[name]):
            for projection, matrix in zip(projections, matrices.chunk(len(projections)), strict=True):
                parts, matrix[:] = modelopt_nvfp4(matrix)
                stored |= {f"{experts}.{index}.{projection}.{part}": each for part, each in parts.items()}
    save_tensors(folder, stored)
    save_tensors(dense, expanded)
    edit_json(folder / "config.json", quantization_config=MIXED)
    assert_scores_as_expanded(folder, dense)


@pytest.mark.parametrize("name", ["qwen3-vl-moe", "qwen3.5-moe"])
def test_stacked_experts_may_come_in_block_fp8(tmp_path, name):
    dense = save_family(name, tmp_path / "dense", hidden_size=144, moe_intermediate_size=132, **ALL_EXPERTS)
    folder = shutil.copytree(dense, tmp_path / "quantized")
    expanded = load_file(dense / "model.safetensors")
    stored = dict(expanded)
    for stack in [each for each in stored if ".experts." in each]:
        parts, values = zip(*map(block_fp8, stored[stack].float()), strict=True)
        stored[stack] = torch.stack([each["weight"] for each in parts])
        stored[f"{stack}_scale_inv"] = torch.stack([each["weight_scale_inv"] for each in parts])
        expanded[stack] = torch.stack(values)
    save_tensors(folder, stored)
    save_tensors(dense, expanded)
    edit_json(folder / "config.json", quantization_config=BLOCK_FP8)
    assert_scores_as_expanded(folder, dense)
