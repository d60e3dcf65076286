"""What a checkpoint of a newer family may say or hold besides the usual: it is honoured, skipped or refused by name."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_transport.errors import StartupError
from tests.engine.models.test_accuracy import prompt_logprobs
from tests.support.engines import make_engine, random_tokens
from tests.support.families import FAMILIES, FULL, GEMMA4, MROPE, SLIDING, YARN, load_reference, save_family
from tests.support.models import TINY, edit_json, next_token_logprobs
from tests.support.quantized_files import save_tensors

PROMPT = random_tokens(0, 80)
LARGE_EPS = {"rms_norm_eps": 0.1}  # Shows which norms use it, and what is scaled before them.
GEMMA4_ROPES = GEMMA4["rope_parameters"]

# Settings that the families' usual checkpoints leave alone, by family.
VARIANTS = [
    (
        "qwen3.5",
        LARGE_EPS
        | {"attention_bias": True, "linear_conv_kernel_dim": 2}
        | {"rope_parameters": MROPE | YARN | {"rope_type": "yarn"}},
    ),
    # The stacked gates and ups are square, so that their shape does not say which way round they are.
    ("qwen3.5-moe", {"hidden_size": 40, "norm_topk_prob": False, "terse": True}),
    ("qwen3-vl-moe", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    ("qwen3-next", {"norm_topk_prob": False, "decoder_sparse_step": 2, "stacked": True}),
    ("gemma4", {"attention_bias": True, "layer_types": [FULL, SLIDING, SLIDING], "rope_parameters": None}),
    ("gemma4-moe", LARGE_EPS | {"rope_parameters": GEMMA4_ROPES | {FULL: GEMMA4_ROPES[FULL] | {"factor": 4.0}}}),
    ("gemma4-e", LARGE_EPS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 3}),
    ("gpt-oss", {"attention_bias": False, "swiglu_limit": 3.0, "intermediate_size": 72, "layer_types": None}),
    (
        "nemotron-h",
        {"layer_norm_epsilon": 0.1, "use_conv_bias": False, "conv_kernel": 3, "n_group": 2, "stacked": True},
    ),
    ("deepseek-v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "n_shared_experts": 2}),
    ("glm4-moe-lite", LARGE_EPS | {"mlp_layer_types": ["sparse", "dense"]}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 9, "no_rope_layers": [0, 1]}),
    ("glm4-moe", {"use_qk_norm": False, "attention_bias": False, "rotary_dim": 4}),
    ("minimax-m2", LARGE_EPS | {"partial_rotary_factor": 0.2}),
]


@pytest.mark.parametrize(("name", "overrides"), VARIANTS, ids=[name for name, _ in VARIANTS])
def test_an_option_means_what_it_does_in_transformers(tmp_path, name, overrides):
    """The reference backend rounds nothing, so it shows even a slight difference."""
    folder = save_family(name, tmp_path, **overrides)
    logprobs = prompt_logprobs(make_engine(folder, ReferenceOps(), kv_tokens=4096), PROMPT)
    torch.testing.assert_close(logprobs, next_token_logprobs(load_reference(folder), PROMPT), rtol=0, atol=5e-4)


def write_config(folder, name, options):
    """Write the config of a family with only these settings over TINY, and return it."""
    family = FAMILIES[name]
    settings = TINY | options
    if family.wrapper:
        settings = {"text_config": settings}
    settings["architectures"] = [family.architecture.replace("Kimi_K25", "KimiK25")]
    (folder / "config.json").write_text(json.dumps(settings))
    return settings


@pytest.mark.parametrize("name", FAMILIES)
def test_an_omitted_setting_has_transformers_default(tmp_path, name):
    """Sizes are given, since a wrong one cannot pass unnoticed."""
    family = FAMILIES[name]
    sizes = ("model_type", "hybrid_override_pattern", "moe_intermediate_size")
    options = {key: family.options[key] for key in sizes if key in family.options}
    options |= {key: 64 for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in family.options}
    options |= {"hidden_size": 256, "num_attention_heads": 32, "num_hidden_layers": 12, "vocab_size": 262144}
    settings = write_config(tmp_path, name, options)
    del settings.get("text_config", settings)["max_position_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    terse = read_model_config(tmp_path)
    getattr(transformers, family.architecture).config_class.from_dict(settings).save_pretrained(tmp_path)
    full = read_model_config(tmp_path)
    if family.wrapper:  # Some claim by default to be tied, and yet store a head, which wins.
        full = replace(full, tied_embeddings=terse.tied_embeddings)
    assert full == terse


REFUSED = [
    ("qwen3.5", "attn_output_gate", False),
    ("qwen3.5", "hidden_act", "gelu"),
    ("qwen3.5", "layer_types", [SLIDING] * 3),
    ("qwen3.5", "linear_conv_kernel_dim", 5),
    ("gemma4", "use_bidirectional_attention", "all"),
    ("gemma4", "attn_logit_softcapping", 50.0),
    ("gemma4", "per_layer_config", {"1": {"sliding_window": 8}}),
    ("gemma4-e", "vocab_size_per_layer_input", 200),
    ("gemma4-e", "num_kv_shared_layers", 5),
    ("gpt-oss", "swiglu_alpha", 1.0),
    ("nemotron-h", "mamba_hidden_act", "gelu"),
    ("nemotron-h", "time_step_limit", [0.001, 0.1]),
    ("nemotron-h", "use_bias", True),
    ("nemotron-h", "mlp_bias", True),
    ("deepseek-v3", "attention_bias", True),
    ("deepseek-v3", "scoring_func", "softmax"),
    ("deepseek-v3", "topk_method", "greedy"),
    ("deepseek-v3", "moe_layer_freq", 2),
    ("deepseek-v3", "n_group", 5),
    ("mistral3", "model_type", "mistral4"),
    ("minimax-m2", "qk_norm_type", "per_head"),
    ("granite", "final_logit_softcapping", 30.0),
]


@pytest.mark.parametrize(("name", "option", "value"), REFUSED, ids=[f"{name}-{option}" for name, option, _ in REFUSED])
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, name, option, value):
    write_config(tmp_path, name, FAMILIES[name].options)
    read_model_config(tmp_path)
    write_config(tmp_path, name, FAMILIES[name].options | {option: value})
    with pytest.raises(StartupError, match=option):
        read_model_config(tmp_path)


def test_a_wrappers_end_tokens_count(tmp_path):
    write_config(tmp_path, "gemma4", FAMILIES["gemma4"].options)
    edit_json(tmp_path / "config.json", eos_token_id=[2, 106])
    assert read_model_config(tmp_path).eos_token_ids == (2, 106)


# Tensors that published files hold for drafting, and those of Gemma 4's layers that read another layer's KV.
UNUSED = {
    "qwen3.5-moe": ["mtp.fc.weight", "mtp.layers.0.mlp.experts.gate_up_proj"],
    "gemma4-e": ["model.language_model.layers.4.self_attn.k_proj.weight", "model.audio_tower.output_proj.weight"],
    "kimi-k2": ["language_model.model.layers.2.eh_proj.weight"],
    "mistral3": [],
}


@pytest.mark.parametrize("name", UNUSED)
def test_a_wrapper_serves_text_whatever_its_towers_and_drafting_layers_hold(tmp_path, name):
    folder = save_family(name, tmp_path)
    expected = prompt_logprobs(make_engine(folder), PROMPT)
    tensors = load_file(folder / "model.safetensors")
    text = {key: each for key, each in tensors.items() if "language_model" in key or key == "lm_head.weight"}
    assert len(text) < len(tensors)
    garbage = dict.fromkeys([*tensors, *UNUSED[name]], torch.full((3,), torch.nan, dtype=torch.float64))
    for stored in (text, garbage | text):
        save_tensors(folder, stored)
        assert torch.equal(prompt_logprobs(make_engine(folder), PROMPT), expected)
