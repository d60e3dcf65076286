"""Turns a transformers checkpoint into the keys and tensors that llama.cpp's converter writes for it, in float32."""

import json
import re

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.gguf_files import Contents

# By `model_type`, where GGUF has another name.
_ARCHITECTURES = {
    **dict.fromkeys(("mistral", "mixtral"), "llama"),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite", "kimi_k25"), "deepseek2"),
    "qwen3_moe": "qwen3moe",
    "qwen3_vl": "qwen3vl",
    "qwen3_vl_moe": "qwen3vlmoe",
    "qwen3_next": "qwen3next",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_unified": "gemma4",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
}
_PAIRS_ROTARY_ROWS = ("llama", "mistral3", "granite", "smollm3", "nemotron_h", "nemotron_h_moe")
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")
_SIGMOID = 2
# The settings that are copied, each from the first of its names that a config has.
_COPIED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size moe_shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "moe_latent_size": "moe_latent_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim conv_kernel",
    "ssm.state_size": "linear_key_head_dim ssm_state_size",
    "ssm.group_count": "linear_num_key_heads n_groups",
    "ssm.time_step_rank": "linear_num_value_heads mamba_num_heads",
}
_COPIED_FROM_ROPE = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
# The converter changes these ends of names before it looks them up in the package's tables, or in place of that.
_RENAMED = {
    "e_score_correction_bias": "e_score_correction.bias",
    "layer_scalar": "layer_scalar.weight",
    "sinks": "sinks.weight",
}
_NAMED_OUTRIGHT = {
    "dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "mlp.gate.weight": "ffn_gate_inp.weight",
}
_EXPERT_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}


def convert(folder):
    """The `Contents` of a checkpoint's text model."""
    outer = transformers.AutoConfig.from_pretrained(folder)
    config = outer.get_text_config()
    architecture = _ARCHITECTURES.get(outer.model_type, outer.model_type)
    settings = config.to_dict()
    settings["head_dim"] = settings.get("head_dim") or config.hidden_size // config.num_attention_heads
    if "moe" in settings.get("layers_block_type", ()):
        architecture = "nemotron_h_moe"
    keys = {key: _first(settings, names.split()) for key, names in _COPIED.items()}
    rope_keys, tensors = _rope(config, settings)
    keys |= rope_keys | _own_keys(architecture, settings, config)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    metadata |= _tokenizer(folder) or {"tokenizer.ggml.model": "none", "tokenizer.ggml.eos_token_id": 2}
    return Contents(architecture, metadata, tensors | _tensors(folder, architecture, settings))


def _first(settings, names):
    return next((settings[name] for name in names if name in settings), None)


def _rope(config, settings):
    """The keys of rotary embeddings, and their tensors."""
    ropes, head_dim = settings.get("rope_parameters"), settings["head_dim"]
    if not ropes:
        return {}, {}
    rope = ropes.get("full_attention", ropes)
    keys = {
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.dimension_sections": [*rope["mrope_section"], 0] if "mrope_section" in rope else None,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
    }
    tensors = {}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {key: rope.get(name) for key, name in _COPIED_FROM_ROPE.items()}
        keys["rope.scaling.type"] = rope["rope_type"]
    elif rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = (unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()
    elif rope["rope_type"] == "longrope":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
        tensors = {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    elif rope["rope_type"] == "proportional":
        num_pairs = _global_layer(settings)["head_dim"] // 2
        turns = np.arange(num_pairs) < int(num_pairs * rope["partial_rotary_factor"])
        tensors["rope_freqs.weight"] = np.where(turns, 1, 1e30).astype(np.float32)
    return keys, tensors


def _global_layer(settings):
    return settings | next(iter(settings["per_layer_config"].values()))


def _own_keys(architecture, settings, config):
    """The keys that are not plain copies. None removes one."""
    kinds = settings.get("layer_types") or ()
    if architecture == "gemma3" and len(kinds) < 6:  # Real ones leave the pattern unsaid.
        return {"attention.sliding_window_pattern": [each == "sliding_attention" for each in kinds]}
    if architecture == "gemma4":
        return _gemma4_keys(settings)
    if architecture in _DELTA_NETS:
        return {
            "attention.recurrent_layers": [each == "linear_attention" for each in kinds],
            "full_attention_interval": 4,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }
    if architecture.startswith("nemotron_h"):
        return _nemotron_keys(config, has_experts=architecture.endswith("moe"))
    if architecture == "deepseek2":
        return _deepseek_keys(config)
    if architecture == "glm4moe":
        return {"expert_gating_func": _SIGMOID, "expert_weights_norm": config.norm_topk_prob}
    if architecture in ("gpt-oss", "minimax-m2"):
        return {"expert_feed_forward_length": config.intermediate_size}
    if architecture == "smollm3":
        return {"attention.rope_pattern": [bool(each) for each in config.no_rope_layers]}
    return {"n_deepstack_layers": 0} if architecture.startswith("qwen3vl") else {}


def _gemma4_keys(settings):
    sliding = [each == "sliding_attention" for each in settings["layer_types"]]
    global_layer = _global_layer(settings)
    keys = {
        "attention.sliding_window_pattern": sliding,
        "embedding_length_per_layer_input": settings.get("hidden_size_per_layer_input") or 0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: global_layer["head_dim"], f"{key}_swa": settings["head_dim"]}
    if settings["attention_k_eq_v"]:
        layers = [settings if each else global_layer for each in sliding]
        keys["attention.head_count_kv"] = [each["num_key_value_heads"] for each in layers]
    if settings["use_double_wide_mlp"]:
        width, num_shared = settings["intermediate_size"], settings["num_kv_shared_layers"]
        keys["feed_forward_length"] = [width] * (len(sliding) - num_shared) + [2 * width] * num_shared
    return keys


def _nemotron_keys(config, has_experts):
    kinds, widths = config.layers_block_type, {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    keys = {
        "block_count": len(kinds),
        "feed_forward_length": [widths.get(each, 0) for each in kinds],
        "attention.head_count_kv": [config.num_key_value_heads * (each == "full_attention") for each in kinds],
        "rope.dimension_count": config.hidden_size // config.num_attention_heads,
        "rope.scaling.finetuned": False,
        "ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
    }
    if has_experts:
        return keys | {"expert_weights_norm": config.norm_topk_prob}
    return keys | dict.fromkeys(key for key in _COPIED if key.startswith("expert"))


def _deepseek_keys(config):
    mscale_all_dim = config.rope_parameters.get("mscale_all_dim")
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "expert_gating_func": None if config.model_type == "glm4_moe_lite" else _SIGMOID,
        "expert_weights_norm": config.norm_topk_prob or None,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.scaling.yarn_log_multiplier": mscale_all_dim and 0.1 * mscale_all_dim,
    }


def _tensors(folder, architecture, settings):
    like = {"qwen3moe": "qwen3"}.get(architecture, architecture)  # The package's table for it has no dense layers.
    (model_arch,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    names = gguf.get_tensor_name_map(model_arch, settings.get("num_hidden_layers") or 64)
    tensors, experts = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if re.search("visual|vision|projector", name):
            continue
        name = name.replace("language_model.", "")
        layer = re.search(r"layers\.(\d+)\.", name)
        block = f"blk.{layer[1]}." if layer else ""
        if single := re.search(r"experts\.(\d+)\.([^._]+)", name):
            stack = experts.setdefault(f"{block}ffn_{_EXPERT_PARTS.get(single[2], single[2])}_exps.weight", {})
            stack[int(single[1])] = tensor.float().numpy()
        elif ".experts." in name:
            experts_part = name.rpartition(".")[2]
            tensors |= {block + key: each for key, each in _stacked(experts_part, tensor, architecture).items()}
        else:
            values = _changed(name, tensor.float().numpy(), architecture, settings)
            parts = _parted(name, values, settings)
            tensors |= {block + key: each for key, each in parts.items()} or {_stored_name(name, block, names): values}
    tensors |= {name: np.stack([each[index] for index in sorted(each)]) for name, each in experts.items()}
    for name in [name for name in tensors if name.endswith(".blocks")]:
        stem = name.removesuffix("blocks")
        tensors[f"{stem}weight"] = _mxfp4(tensors.pop(name), tensors.pop(f"{stem}scales")), "MXFP4"
    return tensors


def _stored_name(name, block, names):
    for end, stored in _NAMED_OUTRIGHT.items():
        if name.endswith(end):
            return block + stored
    module, _, last = name.rpartition(".")
    return names.get_name(f"{module}.{_RENAMED.get(last, last)}", try_suffixes=(".weight", ".bias"))


def _changed(name, values, architecture, settings):
    """The values as the file has them."""
    if architecture in _PAIRS_ROTARY_ROWS and (".q_proj." in name or ".k_proj." in name):
        return values.reshape(-1, 2, settings["head_dim"] // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if architecture in ("gemma3", *_DELTA_NETS) and name.endswith("norm.weight") and "linear_attn" not in name:
        return values + 1
    if name.endswith("A_log"):
        values = -np.exp(values)
    if name.endswith("conv1d.weight"):
        values = values[:, 0]
    if name.endswith(("mixer.A_log", "mixer.D")):
        return values[:, None]
    if name.endswith("mixer.norm.weight"):
        return values.reshape(settings["n_groups"], -1)
    if architecture.startswith("qwen35") and "linear_attn" in name and "norm" not in name:
        return _tiled(values.T, settings).T if "out_proj" in name else _tiled(values, settings)
    return values


def _tiled(rows, settings):
    """Put the first value head of each key head first, then the second, and so on. Queries and keys stay in front."""
    key_heads, value_heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    start = max(0, len(rows) - value_heads * settings["linear_value_head_dim"])
    heads, ratio = np.split(rows[start:], value_heads), value_heads // key_heads
    return np.concatenate([rows[:start], *(head for at in range(ratio) for head in heads[at::ratio])])


def _parted(name, values, settings):
    """The tensors that the converter makes of one, if it makes several."""
    if name.endswith("kv_b_proj.weight"):
        by_head = values.reshape(settings["num_attention_heads"], -1, values.shape[1])
        keys, head_values = np.split(by_head, [settings["qk_nope_head_dim"]], 1)
        return {"attn_k_b.weight": keys.swapaxes(1, 2), "attn_v_b.weight": head_values}
    if name.endswith("in_proj_qkvz.weight"):
        by_head = values.reshape(settings["linear_num_key_heads"], -1, values.shape[1])
        key_dim = settings["linear_key_head_dim"]
        parts = np.split(by_head, [key_dim, 2 * key_dim, key_dim + by_head.shape[1] // 2], 1)
        *qkv, gate = (each.reshape(-1, values.shape[1]) for each in parts)
        return {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": gate}
    return {}


def _stacked(part, tensor, architecture):
    """The tensors for one that has all experts. `part` is such as `gate_up_proj` or `down_proj_bias`."""
    projection, _, kind = part.partition("_proj")
    kind = kind.removeprefix("_") or "weight"
    values = tensor.numpy() if tensor.dtype == torch.uint8 else tensor.float().numpy()
    if kind == "weight" and architecture in ("gpt-oss", "qwen3vlmoe"):
        values = values.swapaxes(1, 2)
    if projection == "down" or architecture == "gemma4":
        return {f"ffn_{projection}_exps.{kind}": values}
    gate, up = (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else np.split(values, 2, 1)
    return {f"ffn_gate_exps.{kind}": gate, f"ffn_up_exps.{kind}": up}


def _mxfp4(blocks, scales):
    """In safetensors a byte has two neighbours. In GGUF it has one value from each half of a block."""
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*scales.shape, 32)
    return np.concatenate([scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1).reshape(
        *scales.shape[:2], -1
    )


def _tokenizer(folder):
    """SmolLM2's, if the folder has one."""
    if not (folder / "tokenizer.json").exists():
        return {}
    tokenizer, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    vocab, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocab, key=vocab.get),
        "tokenizer.ggml.token_type": [3 if index in special else 1 for index in range(len(vocab))],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.eos_token_id": vocab[settings["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": settings["chat_template"],
    }
