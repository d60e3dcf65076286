"""Nemotron-H, in which each layer is just one of Mamba-2, attention, an MLP or a mixture of experts."""

from ekiden_engine.checkpoint.gguf.architectures.layers import (
    UNGATED,
    place_attention,
    place_ends,
    place_experts,
    place_mlp,
    place_sigmoid_router,
    qkv_projections,
)
from ekiden_engine.checkpoint.gguf.architectures.settings import (
    read_body,
    read_head_dim,
    read_recurrence,
    read_sigmoid_experts,
)
from ekiden_engine.checkpoint.gguf.keys import Count, Keys, Positive, Settings, Size
from ekiden_engine.checkpoint.gguf.places import Place, Places

# The letters of `hybrid_override_pattern`.
_MAMBA, _ATTENTION, _MLP, _EXPERTS = "M", "*", "-", "E"


def read(keys: Keys) -> tuple[str, Settings]:
    keys.ignore("rope.")  # The converter writes some of these, but nothing is rotated.
    settings = read_body(keys)
    has_experts = bool(keys.peek("expert_count"))
    settings |= _read_layers(keys, _EXPERTS if has_experts else _MLP) | read_recurrence(keys)
    settings["use_conv_bias"] = any(name.endswith(".ssm_conv1d.bias") for name in keys.model.tensors)
    eps = keys.take("attention.layer_norm_rms_epsilon", Positive, None)
    if eps is None or keys.peek("attention.layer_norm_epsilon") is not None:
        eps = keys.take("attention.layer_norm_epsilon", Positive)
    settings |= {"head_dim": read_head_dim(keys, settings), "layer_norm_epsilon": eps}
    if has_experts:
        settings |= read_sigmoid_experts(keys)
        settings["moe_shared_expert_intermediate_size"] = keys.take("expert_shared_feed_forward_length", Size)
        settings["moe_latent_size"] = keys.take("moe_latent_size", Count, 0) or None
    return "NemotronH", settings


def place(places: Places, settings: Settings) -> None:
    hidden = settings["hidden_size"]
    layers = place_ends(places, settings, embedding="embeddings", norm="norm_f")
    for layer, kind in zip(layers, settings["hybrid_override_pattern"], strict=True):
        layer.norm("norm", "attn_norm", hidden)
        if kind == _MAMBA:
            _place_mamba(layer, settings)
        elif kind == _ATTENTION:
            place_attention(layer, settings, qkv_projections(settings, "mixer", is_paired=True), module="mixer")
        elif kind == _MLP:
            place_mlp(layer, hidden, settings["intermediate_size"], "mixer", UNGATED)
        else:
            _place_experts(layer, settings)


def _read_layers(keys: Keys, mlp_kind: str) -> Settings:
    """A layer's kind is told by which of two lists has a size for it. Mamba's layers have 0 in both."""
    heads_key, width_key = "attention.head_count_kv", "feed_forward_length"
    kv_heads, widths = keys.take_by_layer(heads_key, Count), keys.take_by_layer(width_key, Count)
    pattern = ""
    for num_heads, width in zip(kv_heads, widths, strict=True):
        if width:
            pattern += mlp_kind
        else:
            pattern += _ATTENTION if num_heads else _MAMBA
    return {
        "hybrid_override_pattern": pattern,
        "num_key_value_heads": keys.the_same(heads_key, [each for each in kv_heads if each], 1),
        "intermediate_size": keys.the_same(width_key, [each for each in widths if each], 1),
    }


def _place_mamba(layer: Places, settings: Settings) -> None:
    hidden, num_taps = settings["hidden_size"], settings["linear_conv_kernel_dim"]
    num_heads, num_groups = settings["linear_num_value_heads"], settings["linear_num_key_heads"]
    width = num_heads * settings["linear_value_head_dim"]
    num_channels = width + 2 * num_groups * settings["linear_key_head_dim"]
    layer.linear("mixer.in_proj", "ssm_in", width + num_channels + num_heads, hidden)
    layer.linear("mixer.conv1d", "ssm_conv1d", num_channels, num_taps, settings["use_conv_bias"])
    layer.whole("mixer.dt_bias", "ssm_dt.bias", num_heads)
    layer.put("mixer.A_log", Place(layer.expect("ssm_a", (num_heads, 1)), is_decay=True))
    layer.whole("mixer.D", "ssm_d", num_heads, 1)
    layer.whole("mixer.norm.weight", "ssm_norm.weight", num_groups, width // num_groups)
    layer.linear("mixer.out_proj", "ssm_out", hidden, width)


def _place_experts(layer: Places, settings: Settings) -> None:
    hidden, latent = settings["hidden_size"], settings["moe_latent_size"]
    count, width = settings["n_routed_experts"], settings["moe_intermediate_size"]
    shared_width = settings["moe_shared_expert_intermediate_size"]
    place_sigmoid_router(layer, settings, "mixer")
    place_experts(layer, count, latent or hidden, width, "mixer.experts", UNGATED)
    place_mlp(layer, hidden, shared_width, "mixer.shared_experts", UNGATED, is_shared_expert=True)
    if latent:
        layer.linear("mixer.fc1_latent_proj", "ffn_latent_down", latent, hidden)
        layer.linear("mixer.fc2_latent_proj", "ffn_latent_up", hidden, latent)
