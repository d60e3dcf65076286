"""Gemma 3 and Gemma 4."""

from typing import Annotated

from msgspec import Meta

from ekiden_engine.checkpoint.gguf.architectures.layers import (
    place_attention,
    place_ends,
    place_experts,
    place_mlp,
    place_norms,
    place_qk_norms,
    qkv_projections,
)
from ekiden_engine.checkpoint.gguf.architectures.rope import Theta, rotated_share
from ekiden_engine.checkpoint.gguf.architectures.settings import (
    read_body,
    read_decoder,
    read_head_dim,
    read_sliding_layers,
    read_window,
)
from ekiden_engine.checkpoint.gguf.header import damaged
from ekiden_engine.checkpoint.gguf.keys import Count, Keys, NonNegative, Positive, Settings, Size
from ekiden_engine.checkpoint.gguf.places import Places
from ekiden_transport.errors import StartupError

_WINDOW_PERIOD = 6
_GEMMA3_27B_LAYERS = 62
_STILL = 1e29  # A frequency that is divided by more than this does not turn.


def read_gemma3(keys: Keys) -> tuple[str, Settings]:
    settings = read_decoder(keys) | read_window(keys) | read_sliding_layers(keys, _WINDOW_PERIOD)
    # No key has the scale of the queries. As in llama.cpp, the one model that differs is known by its depth.
    scalar = settings["head_dim"]
    if keys.num_layers == _GEMMA3_27B_LAYERS:
        scalar = settings["hidden_size"] // settings["num_attention_heads"]
    return "Gemma3", settings | {
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": keys.take("rope.freq_base_swa", Positive, 10000.0),
        "attention_bias": "blk.0.attn_output.bias" in keys.model.tensors,
    }


def place_gemma3(places: Places, settings: Settings) -> None:
    for layer in place_ends(places, settings):
        _place_four_norms(layer, settings)
        place_attention(layer, settings, qkv_bias=settings["attention_bias"], output_bias=settings["attention_bias"])
        place_qk_norms(layer, settings["head_dim"], settings["head_dim"])
        place_mlp(layer, settings["hidden_size"], settings["intermediate_size"])


def read_gemma4(keys: Keys) -> tuple[str, Settings]:
    settings = read_body(keys) | read_sliding_layers(keys, _WINDOW_PERIOD)
    num_shared = keys.take("attention.shared_kv_layers", Annotated[int, Meta(ge=0, lt=keys.num_layers)], 0)
    settings |= _read_heads(keys, settings) | _read_mlp_widths(keys, keys.num_layers - num_shared)
    settings |= {
        "rope_parameters": _read_ropes(keys, settings),
        "sliding_window": keys.take("attention.sliding_window", Size),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", Positive),
        "final_logit_softcapping": keys.take("final_logit_softcapping", NonNegative, 0) or None,
        "num_kv_shared_layers": num_shared,
        "hidden_size_per_layer_input": keys.take("embedding_length_per_layer_input", Count, 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "enable_moe_block": bool(keys.peek("expert_count")),
    }
    if not settings["enable_moe_block"]:
        keys.ignore("expert_feed_forward_length")
        return "Gemma4", settings
    return "Gemma4", settings | {
        "num_experts": keys.take("expert_count", Size),
        "top_k_experts": keys.take("expert_used_count", Size),
        "moe_intermediate_size": keys.take("expert_feed_forward_length", Size),
    }


def place_gemma4(places: Places, settings: Settings) -> None:
    hidden, num_layers = settings["hidden_size"], settings["num_hidden_layers"]
    input_width = settings["hidden_size_per_layer_input"]
    for index, layer in enumerate(place_ends(places, settings)):
        shares_kv = index >= num_layers - settings["num_kv_shared_layers"]
        _place_four_norms(layer, settings)
        _place_attention(layer, settings, settings["layer_types"][index] == "full_attention", shares_kv)
        widening = 2 if shares_kv and settings["use_double_wide_mlp"] else 1
        place_mlp(layer, hidden, widening * settings["intermediate_size"])
        layer.whole("layer_scalar", "layer_output_scale.weight", 1)
        if settings["enable_moe_block"]:
            _place_experts(layer, settings)
        if input_width:
            layer.linear("per_layer_input_gate", "inp_gate", input_width, hidden)
            layer.linear("per_layer_projection", "proj", hidden, input_width)
            layer.norm("post_per_layer_input_norm", "post_norm", hidden)
    if input_width:
        all_inputs = num_layers * input_width
        places.linear("model.embed_tokens_per_layer", "per_layer_token_embd", settings["vocab_size"], all_inputs)
        places.linear("model.per_layer_model_projection", "per_layer_model_proj", all_inputs, hidden)
        places.norm("model.per_layer_projection_norm", "per_layer_proj_norm", input_width)


def _read_heads(keys: Keys, settings: Settings) -> Settings:
    """Sliding and global layers have heads of their own sizes. GGUF's plain keys are those of the global ones."""
    key = "attention.head_count_kv"
    counts = keys.take_by_layer(key, Size)
    global_layers = [index for index, kind in enumerate(settings["layer_types"]) if kind == "full_attention"]
    num_sliding = keys.the_same(key, [each for at, each in enumerate(counts) if at not in global_layers], counts[0])
    num_global = keys.the_same(key, [counts[index] for index in global_layers], num_sliding)
    # No key says that a global layer's values are its keys. It then has no matrix for them.
    values_are_keys = bool(global_layers) and not any(
        f"blk.{global_layers[0]}.{name}.weight" in keys.model.tensors for name in ("attn_v", "attn_qkv")
    )
    if num_global != num_sliding and not values_are_keys:  # transformers would ignore the global count.
        raise keys.refusal(key)
    return {
        "head_dim": read_head_dim(keys, settings, "_swa"),
        "global_head_dim": read_head_dim(keys, settings),
        "num_key_value_heads": num_sliding,
        "num_global_key_value_heads": num_global,
        "attention_k_eq_v": values_are_keys,
    }


def _read_mlp_widths(keys: Keys, num_unshared: int) -> Settings:
    key = "feed_forward_length"
    widths = keys.take_by_layer(key, Size)
    width = keys.the_same(key, widths[:num_unshared])
    later_width = keys.the_same(key, widths[num_unshared:], width)
    if later_width not in (width, 2 * width):
        raise keys.refusal(key)
    return {"intermediate_size": width, "use_double_wide_mlp": later_width != width}


def _read_ropes(keys: Keys, settings: Settings) -> Settings:
    """In global layers only the first pairs turn. The file divides their frequencies by 1, and the others by 1e30."""
    model, head_dim = keys.model, settings["global_head_dim"]
    keys.take_if("rope.dimension_count", head_dim)
    keys.take_if("rope.dimension_count_swa", settings["head_dim"])
    divisors = model.rope_factors.get("rope_freqs.weight", ())
    if len(divisors) != head_dim // 2 or len(model.rope_factors) > 1:
        raise damaged(model.name, f"its only rotary factors should be {head_dim // 2} in tensor rope_freqs.weight")
    num_turning = divisors.count(1)
    if not num_turning or not all(each > _STILL for each in divisors[num_turning:]):
        raise StartupError(f"unsupported values in GGUF tensor rope_freqs.weight in {model.name}; choose another model")
    return {
        "sliding_attention": {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", Theta, 10000.0)},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": keys.take("rope.freq_base", Theta),
            "partial_rotary_factor": rotated_share(2 * num_turning, head_dim),
        },
    }


def _place_four_norms(layer: Places, settings: Settings) -> None:
    place_norms(layer, settings, "post_attention_norm")
    layer.norm("pre_feedforward_layernorm", "ffn_norm", settings["hidden_size"])
    layer.norm("post_feedforward_layernorm", "post_ffw_norm", settings["hidden_size"])


def _place_attention(layer: Places, settings: Settings, is_global: bool, shares_kv: bool) -> None:
    if is_global:
        heads = {"head_dim": settings["global_head_dim"], "num_key_value_heads": settings["num_global_key_value_heads"]}
        settings = settings | heads
    qkv = qkv_projections(settings)
    if is_global and settings["attention_k_eq_v"]:
        qkv = qkv[:2]
    layer.norm("self_attn.q_norm", "attn_q_norm", settings["head_dim"])
    if shares_kv:  # Some checkpoints keep these all the same.
        layer.ignore("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
        if not layer.stores("attn_qkv.weight"):
            qkv = qkv[:1]
    else:
        layer.norm("self_attn.k_norm", "attn_k_norm", settings["head_dim"])
    place_attention(layer, settings, qkv)


def _place_experts(layer: Places, settings: Settings) -> None:
    hidden, count = settings["hidden_size"], settings["num_experts"]
    layer.linear("router.proj", "ffn_gate_inp", count, hidden)
    layer.whole("router.scale", "ffn_gate_inp.scale", hidden)
    layer.whole("router.per_expert_scale", "ffn_down_exps.scale", count)
    place_experts(layer, count, hidden, settings["moe_intermediate_size"], "experts")
    layer.norm("post_feedforward_layernorm_1", "post_ffw_norm_1", hidden)
    layer.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2", hidden)
    layer.norm("post_feedforward_layernorm_2", "post_ffw_norm_2", hidden)
