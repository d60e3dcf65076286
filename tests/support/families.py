"""Tiny random checkpoints of the families that depart far from Llama, laid out as their makers publish them."""

import copy
import json
import warnings
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file

from tests.support.models import TINY, edit_json
from tests.support.quantized_files import E2M1, largest_in_blocks, save_tensors, spread


@dataclass(frozen=True)
class Family:
    """A class of transformers, and how to make and store a tiny model of it."""

    architecture: str
    options: dict
    """The text model's settings, over TINY."""
    wrapper: dict = field(default_factory=dict)
    """The settings beside `text_config`, if the text model is wrapped with towers."""
    terse: bool = False
    """Whether config.json holds only the settings given here, in their published spelling.

    Otherwise it is as transformers saves it, with today's spelling and every default written out.
    """
    rewrite: object = None
    """A function of the saved folder, where published files differ from what transformers saves."""
    stacked: bool = False
    """Whether to keep the experts stacked where transformers would save them singly."""


def transpose_experts(folder):
    """Qwen3-VL publishes its stacked experts as [experts, inputs, outputs]."""
    tensors = load_file(folder / "model.safetensors")
    save_tensors(folder, {name: each.mT if ".experts." in name else each for name, each in tensors.items()})


def pack_experts_in_mxfp4(folder):
    """Replace gpt-oss's [experts, inputs, outputs] with `_blocks` [experts, outputs, groups, 16] and `_scales`."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stack = tensors.pop(name).mT.float()
        rows = stack.flatten(0, 1)
        exponents = (largest_in_blocks(rows, 1, 32) / 6).log2().ceil()
        codes = ((rows / spread(exponents.exp2(), 1, 32, rows.shape))[..., None] - E2M1).abs().argmin(-1)
        tensors[f"{name}_blocks"] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(*stack.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = (exponents + 127).to(torch.uint8).view(*stack.shape[:2], -1)
    save_tensors(folder, tensors)
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": dense})


def rename_as_kimi(folder):
    """Use Moonshot's names. transformers saves the text layers under `blocks`, which is only the tower's word."""
    tensors = load_file(folder / "model.safetensors")
    save_tensors(folder, {name.replace("model.blocks.", "model.layers."): each for name, each in tensors.items()})
    text_config = json.loads((folder / "config.json").read_text())["text_config"] | {"model_type": "kimi_k2"}
    edit_json(folder / "config.json", architectures=["KimiK25ForConditionalGeneration"], text_config=text_config)


LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
YARN = {"factor": 16.0, "original_max_position_embeddings": 256, "beta_fast": 32.0, "beta_slow": 1.0}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
UNTIED = {"tie_word_embeddings": False}

QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_WRAPPER = UNTIED | {
    "vision_config": QWEN_TOWER | {"out_hidden_size": 72, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
}
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [2, 2, 1]}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
QWEN_SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 28}
GATED_DELTA = {
    "num_hidden_layers": 3,
    "head_dim": 40,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
QWEN3_5 = GATED_DELTA | {
    "layer_types": [LINEAR, FULL, LINEAR],
    "rope_parameters": MROPE | {"rope_theta": 5000.0, "partial_rotary_factor": 0.25},
}
QWEN3_VL = {"head_dim": 20, "rope_theta": 5000.0, "rope_scaling": MROPE | {"mrope_section": [4, 3, 3]}}

GEMMA4_WRAPPER = {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}}
GEMMA4 = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 37,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 20,
    "num_global_key_value_heads": 2,
    "global_head_dim": 40,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 6.0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 500.0},
        FULL: {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
    },
}
NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20}
GEMMA4_E = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_key_value_heads": 2,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 10,
    "vocab_size_per_layer_input": TINY["vocab_size"],
    "use_bidirectional_attention": None,
}

GPT_OSS = {
    "head_dim": 20,
    "intermediate_size": 44,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 37,
    "rope_theta": 5000.0,
    "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False},
}

SIGMOID_EXPERTS = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
}
NEMOTRON_H = SIGMOID_EXPERTS | {
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "M-M*EM",
    "head_dim": 20,
    "mamba_num_heads": 12,
    "mamba_head_dim": 10,
    "n_groups": 4,
    "ssm_state_size": 18,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 28,
}

LATENT_ATTENTION = SIGMOID_EXPERTS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 12,
    "v_head_dim": 18,
}
DEEPSEEK_V3 = LATENT_ATTENTION | {
    "first_k_dense_replace": 1,
    "rope_theta": 5000.0,
    "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7},
}
EXPERT_GROUPS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
KIMI_WRAPPER = UNTIED | {
    "vision_config": TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
    "projection_hidden_size": 16,
}

MISTRAL3_WRAPPER = {"vision_config": TOWER | {"model_type": "pixtral", "image_size": 8}, "image_token_index": 999}
MINISTRAL3_ROPE = YARN | {"rope_type": "yarn", "rope_theta": 5000.0, "mscale": 1.0, "mscale_all_dim": 1.0}

FAMILIES = {
    "qwen3.5": Family("Qwen3_5ForConditionalGeneration", QWEN3_5, QWEN_WRAPPER, terse=True),
    "qwen3.5-moe": Family(
        "Qwen3_5MoeForConditionalGeneration", QWEN3_5 | QWEN_SHARED_EXPERT, QWEN_WRAPPER, stacked=True
    ),
    "qwen3-next": Family(
        "Qwen3NextForCausalLM",
        GATED_DELTA | QWEN_SHARED_EXPERT | {"full_attention_interval": 2, "mlp_only_layers": [0], "rope_theta": 5000.0},
        terse=True,
    ),
    "gemma4": Family("Gemma4ForConditionalGeneration", GEMMA4 | NO_LAYER_INPUTS, GEMMA4_WRAPPER, terse=True),
    "gemma4-moe": Family("Gemma4ForConditionalGeneration", GEMMA4 | NO_LAYER_INPUTS | GEMMA4_EXPERTS, GEMMA4_WRAPPER),
    "gemma4-e": Family("Gemma4ForConditionalGeneration", GEMMA4_E, GEMMA4_WRAPPER, terse=True),
    "gemma4-unified": Family(
        "Gemma4UnifiedForConditionalGeneration",
        GEMMA4,
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}},
    ),
    "gpt-oss": Family("GptOssForCausalLM", GPT_OSS),
    "gpt-oss-mxfp4": Family(
        "GptOssForCausalLM",
        GPT_OSS | {"hidden_size": 96, "intermediate_size": 64, "num_experts_per_tok": 4},
        terse=True,
        rewrite=pack_experts_in_mxfp4,
    ),
    "nemotron-h": Family("NemotronHForCausalLM", NEMOTRON_H, terse=True),
    "nemotron-h-latent": Family(
        "NemotronHForCausalLM",
        NEMOTRON_H | {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*E", "moe_latent_size": 28},
    ),
    "deepseek-v3": Family("DeepseekV3ForCausalLM", DEEPSEEK_V3 | EXPERT_GROUPS, terse=True),
    "glm4-moe-lite": Family("Glm4MoeLiteForCausalLM", LATENT_ATTENTION),
    "kimi-k2": Family("Kimi_K25ForConditionalGeneration", DEEPSEEK_V3, KIMI_WRAPPER, rewrite=rename_as_kimi),
    "qwen3-vl": Family("Qwen3VLForConditionalGeneration", QWEN3_VL, QWEN_WRAPPER | {"tie_word_embeddings": True}),
    "qwen3-vl-moe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        QWEN3_VL | QWEN_EXPERTS,
        QWEN_WRAPPER,
        terse=True,
        rewrite=transpose_experts,
        stacked=True,
    ),
    "mistral3": Family(
        "Mistral3ForConditionalGeneration",
        {
            "model_type": "ministral3",
            "head_dim": 20,
            "rope_parameters": MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.3},
        },
        MISTRAL3_WRAPPER,
    ),
    "mistral3-small": Family(
        "Mistral3ForConditionalGeneration",
        {"model_type": "mistral", "head_dim": 20, "rope_theta": 5000.0, "sliding_window": None},
        MISTRAL3_WRAPPER | UNTIED,
        terse=True,
    ),
    "granite": Family(
        "GraniteForCausalLM",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.15, "residual_multiplier": 0.6, "logits_scaling": 0.8},
    ),
    "smollm3": Family("SmolLM3ForCausalLM", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "glm4-moe": Family(
        "Glm4MoeForCausalLM",
        SIGMOID_EXPERTS | {"head_dim": 20, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2},
    ),
    "minimax-m2": Family(
        "MiniMaxM2ForCausalLM",
        {"head_dim": 20, "rotary_dim": 10, "intermediate_size": 44, "num_local_experts": 6, "num_experts_per_tok": 2},
        terse=True,
    ),
}


def save_family(name, folder, seed=0, terse=None, stacked=None, **overrides):
    """Save a bfloat16 checkpoint of `FAMILIES[name]`, with `overrides` among its text model's settings."""
    family = FAMILIES[name]
    settings = TINY | family.options | overrides
    if family.wrapper:
        settings = family.wrapper | {"text_config": settings}
    model_class = getattr(transformers, family.architecture)
    config = model_class.config_class(**copy.deepcopy(settings))
    model = model_class(config)
    torch.manual_seed(seed)
    for tensor_name, tensor in model.state_dict().items():
        randomize(tensor_name, tensor, config.model_type)
    stacked = family.stacked if stacked is None else stacked
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not stacked)
    if family.terse if terse is None else terse:
        if family.wrapper:
            settings["text_config"]["model_type"] = config.text_config.model_type
        identity = {"architectures": [family.architecture], "model_type": config.model_type, "dtype": "bfloat16"}
        (folder / "config.json").write_text(json.dumps(identity | settings))
    if family.rewrite:
        family.rewrite(folder)
    return folder


def randomize(name, tensor, model_type):
    """Fill a tensor so that losing it moves the logprobs, while activations stay near 1."""
    if name.endswith("A_log"):
        # The heads forget over a few tokens to a few hundred, so a lost state shows long afterwards.
        tensor.copy_(torch.linspace(-5.5, -1.5, len(tensor))[torch.randperm(len(tensor))])
    elif name.endswith("e_score_correction_bias"):
        tensor.normal_(std=0.15)
    elif name.endswith("bias"):
        tensor.normal_(std=0.5)
    elif name.endswith("sinks"):
        tensor.uniform_(2, 6)
    elif name.endswith("router.scale"):
        tensor.uniform_(4, 12)  # Gemma 4 divides it by the root of the hidden size.
    elif name.endswith("k_norm.weight") and model_type.startswith("gemma4"):
        tensor.uniform_(0.15, 0.45)  # Nothing else scales Gemma 4's attention down.
    elif tensor.dim() < 2 and model_type.startswith(("qwen3_5", "qwen3_next")) and "linear_attn" not in name:
        tensor.uniform_(-0.5, 0.5)  # These norms add 1.
    elif tensor.dim() < 2:
        tensor.uniform_(0.5, 1.5)
    elif model_type == "gpt_oss" and ".experts." in name:
        # About a tenth of the gates and ups are beyond the clamp at 7.
        tensor.normal_(std=(4.5 if "gate_up" in name else 0.15) * tensor.shape[1] ** -0.5)
    elif model_type == "nemotron_h" and "down_proj" in name:
        tensor.normal_(std=0.4 * tensor.shape[-1] ** -0.5)  # Its inputs are squares.
    else:
        tensor.normal_(std=1.4 * tensor.shape[-1] ** -0.5)


def load_reference(folder, **changes):
    """The checkpoint as transformers runs it in float32, with `changes` to its text model's settings."""
    settings = json.loads((folder / "config.json").read_text())
    settings.get("text_config", settings).update(changes)
    model_class = getattr(transformers, settings["architectures"][0].replace("KimiK25", "Kimi_K25"))
    options = {}
    if settings.get("quantization_config", {}).get("quant_method") == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    config = model_class.config_class.from_dict(model_class.config_class._decode_special_floats(settings))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You passed `quantization_config`")
        model, report = model_class.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    assert not report["missing_keys"]
    return model.float()
