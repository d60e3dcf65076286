"""The keys of config.json that are read, under their usual names in transformers."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from ekiden_engine.activations import Activation
from ekiden_engine.cache.specs import MAX_TAPS
from ekiden_engine.checkpoint.families import Family
from ekiden_engine.checkpoint.settings import Finite, Positive, Size, convert, refuse_unsupported

Count = Annotated[int, Meta(ge=0)]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("hidden_act", "hidden_activation", "mlp_hidden_act"), tuple(ACTIVATIONS)),
    "dual_chunk_attention_config": (),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"), ()),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "position_embedding_type": ("absolute",),
}
_MAX_LAYERS = 4096


class ConfigFile(Struct):
    """The keys that mean the same in every family that has them."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_hidden_layers: Annotated[int, Meta(gt=0, le=_MAX_LAYERS)] | None = None  # Or else a list of layers says.
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str | None = None
    hidden_activation: str | None = None
    rms_norm_eps: Finite = 1e-6
    layer_norm_eps: Finite = 1e-12
    tie_word_embeddings: bool = False
    sliding_window: int | None = None
    sliding_window_pattern: Size = 6
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    type_vocab_size: Size = 2
    num_experts: int | None = None
    num_local_experts: int | None = None
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False


class LayerOverrides(Struct, forbid_unknown_fields=True):
    """What `per_layer_config` may change for a layer."""

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Departures(Struct):
    """The keys that a family reads only if its `defaults` name them. Each default here is Llama's way."""

    embedding_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1
    final_logit_softcapping: Positive | None = None
    hidden_size_per_layer_input: Count | None = None
    vocab_size_per_layer_input: Count = 0
    # Which layers are of which kind.
    full_attention_interval: Size = 1
    hybrid_override_pattern: str | None = None
    ends_with_full_attention: bool = False
    no_rope_layers: list[int] | None = None  # 0 for a layer with no rotation.
    no_rope_layer_interval: Size | None = None
    num_kv_shared_layers: Count = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    first_k_dense_replace: Count = 0
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    enable_moe_block: bool = True
    # Attention.
    query_pre_attn_scalar: Positive | None = None
    attention_multiplier: Positive | None = None
    scales_queries_by_position: bool = False
    rotary_dim: Size | None = None  # How much of a head rotates, unless `partial_rotary_factor` says.
    use_qk_norm: bool = True
    global_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, LayerOverrides] | None = None
    attention_k_eq_v: bool = False
    # Latent attention.
    kv_lora_rank: Count = 0
    q_lora_rank: Size | None = None
    qk_nope_head_dim: Size = 1
    qk_rope_head_dim: Size = 2
    v_head_dim: Size = 1
    rope_interleave: bool = False
    # Recurrences.
    linear_num_value_heads: Size = 1
    linear_num_key_heads: Size = 1
    linear_key_head_dim: Annotated[int, Meta(gt=0, le=256)] = 1
    linear_value_head_dim: Annotated[int, Meta(gt=0, le=256)] = 1
    linear_conv_kernel_dim: Annotated[int, Meta(gt=0, le=MAX_TAPS)] = 1
    use_conv_bias: bool = False
    # MLPs and experts.
    use_double_wide_mlp: bool = False
    swiglu_limit: Positive | None = None
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1
    n_shared_experts: Count = 0
    shared_expert_intermediate_size: Count | None = None
    moe_latent_size: Size | None = None


class Settings(NamedTuple):
    """A decoder's or an encoder's config, with its family's defaults filled in."""

    family: Family
    file: ConfigFile
    departures: Departures
    raw: dict[str, Any]


def read_settings(family: Family, given: dict[str, Any], outer: dict[str, Any], path: Path) -> Settings:
    """Check the settings `given`, which `outer` holds or is, and refuse by name an option that is not implemented."""
    renamed = {usual: given[own] for own, usual in family.synonyms.items() if given.get(own) is not None}
    # Only a family whose defaults have `hidden_activation` reads it. The others read `hidden_act`.
    ignored = family.ignored if "hidden_activation" in family.defaults else (*family.ignored, "hidden_activation")
    given = {key: value for key, value in given.items() if key not in ignored}
    raw = family.defaults | given | renamed | family.fixed
    if raw.get("rope_parameters") is None:  # Null, too, stands for the family's own.
        raw["rope_parameters"] = family.defaults.get("rope_parameters")
    departures = {key: raw[key] for key in (*family.defaults, *family.fixed) if key in Departures.__struct_fields__}
    supported = {option: values for option, values in _SUPPORTED.items() if option not in departures}
    refuse_unsupported(outer | raw, supported | family.supported)
    return Settings(family, convert(raw, ConfigFile, path), convert(departures, Departures, path), raw)
