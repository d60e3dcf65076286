"""The architectures, each described by how it departs from Llama."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """How one architecture departs from Llama, in its config, its weights and its layers."""

    defaults: dict[str, Any] = field(default_factory=dict)  # Those of transformers, for keys that a file omits.
    bias_options: tuple[str, ...] = ()  # The config keys that can turn biases on in this family.
    # Which layers `sliding_window` applies to. `chosen` and `switched` also need `use_sliding_window`.
    windows: Literal["none", "all", "switched", "chosen", "pattern"] = "none"
    qkv_bias: bool = False
    qk_norm: bool = False
    fuses_projections: bool = False  # It stores qkv_proj and gate_up_proj.
    norm_offset: float = 0  # Added to the weight of each norm.
    has_output_norms: bool = False  # It also normalises the outputs of attention and of the MLP.
    scales_embeddings: bool = False
    experts: tuple[str, str, str, str] | None = None  # The names of their module, and of gate, up and down.
    is_encoder: bool = False
    skips_padding_position: bool = False  # Its positions start after `pad_token_id`.


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_BERT = {"max_position_embeddings": 512, "hidden_act": "gelu", "layer_norm_eps": 1e-12, "pad_token_id": 1}
_GEMMA = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_GEMMA |= {"max_position_embeddings": 131072, "sliding_window": 4096, "query_pre_attn_scalar": 256}

# By the start of the name in `architectures`.
FAMILIES = {
    "Llama": Family({"max_position_embeddings": 2048}, bias_options=("attention_bias", "mlp_bias")),
    "Mistral": Family(_MISTRAL | {"sliding_window": 4096}, windows="all"),
    "Mixtral": Family(
        _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2, "norm_topk_prob": True},
        windows="all",
        experts=("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "Qwen2": Family(_QWEN, windows="chosen", qkv_bias=True),
    "Qwen3": Family(_QWEN | {"head_dim": 128}, bias_options=("attention_bias",), windows="chosen", qk_norm=True),
    "Qwen3Moe": Family(
        _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
        bias_options=("attention_bias",),
        windows="switched",
        qk_norm=True,
        experts=("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
    "Phi3": Family(
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        windows="all",
        fuses_projections=True,
    ),
    "Gemma3": Family(
        _GEMMA | {"tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 1e6},
        bias_options=("attention_bias",),
        windows="pattern",
        qk_norm=True,
        norm_offset=1,
        has_output_norms=True,
        scales_embeddings=True,
    ),
    "Bert": Family(_BERT, is_encoder=True),
    "Roberta": Family(_BERT, is_encoder=True, skips_padding_position=True),
    "XLMRoberta": Family(_BERT, is_encoder=True, skips_padding_position=True),
}
# Multimodal architectures, each with its decoder's family. They keep the decoder's settings under `text_config`.
WRAPPERS = {"Idefics3ForConditionalGeneration": "Llama", "Gemma3ForConditionalGeneration": "Gemma3"}
