"""GGUF files of the families that depart far from Llama, against the checkpoints that they came from."""

import contextlib
import copy
import functools
import itertools

import gguf
import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from ekiden_engine.checkpoint.gguf.model import forget_headers, read_gguf
from ekiden_transport.errors import StartupError
from tests.support.engines import answer, make_engine, random_tokens
from tests.support.families import FAMILIES, YARN, save_family
from tests.support.gguf_converter import convert
from tests.support.gguf_files import Type, random_blocks

PROMPT = random_tokens(0, 60)  # Longer than the windows.
SHORT_YARN = YARN | {"original_max_position_embeddings": 32, "factor": 128.0}
DEEPSEEK_YARN = {"rope_scaling": SHORT_YARN | {"type": "yarn", "mscale": 0.7, "mscale_all_dim": 0.7}}
MINISTRAL_YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3}
# Each leaves out what GGUF cannot say, or brings a departure within the prompt.
OVERRIDES = {
    "qwen3-next": {"mlp_only_layers": []},
    "nemotron-h": {"hybrid_override_pattern": "M-M*-M"},
    "deepseek-v3": DEEPSEEK_YARN | {"q_lora_rank": None},
    "kimi-k2": DEEPSEEK_YARN,
    "glm4-moe-lite": {"first_k_dense_replace": 1},
    "mistral3": {"rope_parameters": SHORT_YARN | MINISTRAL_YARN | {"rope_theta": 5000.0}},
}


def logprobs(path):
    engine = make_engine(path, ReferenceOps(), kv_tokens=256, max_model_len=64)
    scored = answer(engine, PROMPT, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    return torch.tensor([each.logprob for each in scored])


def is_the_same(first, second):
    """Only a few settings and `A_log` are rounded on their way through a file."""
    return (first - second).abs().max() < 0.005


class Converted:
    """One family's checkpoint, and the contents of its GGUF file."""

    def __init__(self, family, folder):
        self.folder = save_family(family, folder, **OVERRIDES.get(family, {}))
        self._contents = convert(self.folder)

    def contents(self):
        return copy.deepcopy(self._contents)

    @functools.cached_property
    def logprobs(self):
        return logprobs(self.folder)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return functools.cache(lambda family: Converted(family, tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_gives_the_logprobs_of_its_checkpoint(converted, tmp_path, family):
    model = converted(family)
    assert is_the_same(logprobs(model.contents().write(tmp_path / "a.gguf")), model.logprobs)


def set_keys(contents, changes):
    """None removes a key."""
    for key, value in changes.items():
        contents.metadata[f"{contents.architecture}.{key}"] = value
    contents.metadata = {key: value for key, value in contents.metadata.items() if value is not None}


def join_tensors(contents, joined, *parts):
    """In each block that has all of these."""
    for block in range(contents.metadata[f"{contents.architecture}.block_count"]):
        names = [f"blk.{block}.{part}.weight" for part in parts]
        if all(name in contents.tensors for name in names):
            contents.tensors[f"blk.{block}.{joined}.weight"] = np.concatenate([contents.tensors.pop(n) for n in names])


def add_mtp_block(contents):
    """It is counted as a block, and has an entry in each list."""
    prefix, metadata = f"{contents.architecture}.", contents.metadata
    block = metadata[f"{prefix}block_count"]
    for key in ("attention.recurrent_layers", "attention.head_count_kv", "feed_forward_length"):
        if isinstance(metadata.get(prefix + key), list):
            metadata[prefix + key].append(max(metadata[prefix + key]))
    set_keys(contents, {"block_count": block + 1, "nextn_predict_layers": 1})
    for name in ("attn_norm", "nextn.enorm"):
        contents.tensors[f"blk.{block}.{name}.weight"] = np.ones(72, np.float32)


def as_latest_qwen35(contents, folder):
    join_tensors(contents, "attn_qkv_gate", "attn_qkv", "attn_gate")
    join_tensors(contents, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    join_tensors(contents, "attn_qkv", "attn_q", "attn_k", "attn_v")
    add_mtp_block(contents)


def as_quantizer_writes_qwen35_moe(contents, folder):
    """The published config has no dense width, and llama-quantize drops a matrix's outer dimension of 1."""
    set_keys(contents, {"feed_forward_length": None, "attention.recurrent_layers": None, "full_attention_interval": 2})
    for name in [name for name in contents.tensors if "ffn_gate_inp_shexp" in name]:
        contents.tensors[name] = contents.tensors[name][0]


def copy_from_checkpoint(contents, folder, original, stored, replaced):
    for name, values in load_file(folder / "model.safetensors").items():
        if name.endswith(f".{original}.weight"):
            block = f"blk.{name.split('.')[2]}"
            contents.tensors[f"{block}.{stored}.weight"] = values.float().numpy()
            for each in replaced:
                del contents.tensors[f"{block}.{each}.weight"]


def as_early_qwen3_next(contents, folder):
    copy_from_checkpoint(contents, folder, "in_proj_qkvz", "ssm_in", ["attn_qkv", "attn_gate"])


def as_early_deepseek(contents, folder):
    copy_from_checkpoint(contents, folder, "kv_b_proj", "attn_kv_b", ["attn_k_b", "attn_v_b"])
    set_keys(contents, {"attention.head_count_kv": 6})
    for key in ("attention.key_length", "attention.value_length"):
        set_keys(contents, {key: contents.metadata[f"deepseek2.{key}_mla"], f"{key}_mla": None})


def as_early_gpt_oss(contents, folder):
    set_keys(contents, {"rope.scaling.yarn_truncate": None, "rope.dimension_count": None})


def with_unused_kv_of_gemma4(contents, folder):
    for name in ("attn_k", "attn_v", "attn_k_norm"):
        contents.tensors[f"blk.4.{name}.weight"] = contents.tensors[f"blk.1.{name}.weight"]


def as_granite4(contents, folder):
    keys = {"ssm.conv_kernel": 4, "attention.head_count_kv": [2, 2], "expert_count": 0, "rope.scaling.finetuned": True}
    set_keys(contents, keys)


def with_mtp(contents, folder):
    add_mtp_block(contents)


@pytest.mark.parametrize(
    ("family", "rewrite"),
    [
        ("qwen3.5", as_latest_qwen35),
        ("qwen3.5-moe", as_quantizer_writes_qwen35_moe),
        ("qwen3-next", as_early_qwen3_next),
        ("gemma4-e", with_unused_kv_of_gemma4),
        ("gpt-oss", as_early_gpt_oss),
        ("nemotron-h-latent", with_mtp),
        ("deepseek-v3", as_early_deepseek),
        ("glm4-moe", with_mtp),
        ("granite", as_granite4),
    ],
)
def test_other_versions_of_the_converter_give_the_same(converted, tmp_path, family, rewrite):
    model = converted(family)
    contents = model.contents()
    rewrite(contents, model.folder)
    assert is_the_same(logprobs(contents.write(tmp_path / "a.gguf")), model.logprobs)


@pytest.mark.parametrize(("kind", "head_dim"), [("Q4_K", 128), ("Q6_K", 128), ("Q8_0", 128), ("Q4_0", 16), ("Q8_0", 8)])
def test_reordered_columns_stay_quantized_if_a_head_is_a_whole_group(converted, tmp_path, kind, head_dim):
    contents, width = converted("qwen3.5").contents(), 12 * head_dim
    set_keys(contents, {"ssm.group_count": 4, "ssm.time_step_rank": 12, "ssm.inner_size": width})
    blocks = random_blocks(kind, (72, width), 0, spread=1)
    contents.tensors["blk.0.ssm_out.weight"] = blocks, kind
    checkpoint = GgufCheckpoint(contents.write(tmp_path / "a.gguf"))
    weight = checkpoint.matrix("model.layers.0.linear_attn.out_proj.weight", 72, width)
    by_head = gguf.quants.dequantize(blocks, Type[kind]).reshape(72, 12, head_dim)
    assert np.array_equal(weight.expand(), by_head[:, [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]].reshape(72, width))
    assert weight.is_dense == (head_dim < 16)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen3.5", {"linear_value_head_dim": 32}),
        ("glm4-moe-lite", {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "first_k_dense_replace": 1}),
    ],
)
def test_a_quantized_file_matches_its_expansion(tmp_path, family, sizes):
    contents = convert(save_family(family, tmp_path / "model", hidden_size=96, **sizes))
    types, widths = itertools.cycle(["Q8_0", "Q4_1"]), {name: each.shape[-1] for name, each in contents.tensors.items()}
    contents.quantize(lambda name: "F32" if widths[name] % 32 else next(types))
    expected = logprobs(contents.expanded().write(tmp_path / "expanded.gguf"))
    assert is_the_same(logprobs(contents.write(tmp_path / "quantized.gguf")), expected)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3.5", "ssm.time_step_rank", 5),
        ("qwen3.5", "attention.recurrent_layers", [True]),
        ("qwen3.5", "nextn_predict_layers", 3),
        ("gemma4", "attention.head_count_kv", [4, 2, 2]),
        ("gemma4", "rope.dimension_count_swa", 10),
        ("gemma4-e", "attention.head_count_kv", [2, 1, 2, 2, 1]),
        ("gemma4-e", "feed_forward_length", [106, 106, 106, 318, 318]),
        ("gpt-oss", "rope.freq_base_swa", 7.0),
        ("nemotron-h-latent", "expert_used_count", [0, 2, 0, 3]),
        ("deepseek-v3", "expert_gating_func", 1),
        ("deepseek-v3", "attention.temperature_scale", 0.1),
        ("granite", "rope.scaling.finetuned", False),
        ("mistral3", "realtime_delay_tokens", 6),
        ("minimax-m2", "expert_gating_func", 1),
    ],
)
def test_a_key_that_is_not_implemented_is_named(converted, tmp_path, family, key, value):
    contents = converted(family).contents()
    set_keys(contents, {key: value})
    with pytest.raises(StartupError, match=f"unsupported GGUF key: {contents.architecture}.{key} = "):
        read_model_config(contents.write(tmp_path / "a.gguf"))


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4-e", "nemotron-h-latent", "deepseek-v3", "mistral3"])
def test_no_value_of_a_key_gives_any_other_error(converted, tmp_path, family):
    model = read_gguf(converted(family).contents().write(tmp_path / "a.gguf"))
    for key, value in itertools.product(model.metadata, [0, 1, 2**31, 0.5, "text", [], [0] * 5]):
        changed = msgspec.structs.replace(model, metadata=model.metadata | {key: value})
        (tmp_path / "summary").write_bytes(changed.summarize())
        forget_headers()
        with contextlib.suppress(StartupError):
            read_model_config(tmp_path / "summary")


def test_deepseek_v2_is_named(converted, tmp_path):
    contents = converted("glm4-moe-lite").contents()
    del contents.tensors["blk.1.exp_probs_b.bias"]
    with pytest.raises(StartupError, match="DeepSeek V2"):
        read_model_config(contents.write(tmp_path / "a.gguf"))


@pytest.mark.parametrize(("family", "tensor"), [("gemma4", "rope_freqs.weight"), ("qwen3.5", "blk.0.ssm_a")])
def test_a_tensor_whose_values_have_no_meaning_is_named(converted, tmp_path, family, tensor):
    contents = converted(family).contents()
    contents.tensors[tensor][-1] = 2
    with pytest.raises(StartupError, match=f"tensor {tensor} "):
        logprobs(contents.write(tmp_path / "a.gguf"))
