"""DeepSeek V3, with Kimi K2 and GLM-4.7-Flash, and two families that share its router: GLM-4.5 and MiniMax-M2."""

from typing import Annotated

from msgspec import Meta

from ekiden_engine.checkpoint.gguf.architectures.layers import (
    NUMBERED,
    place_attention,
    place_ends,
    place_experts,
    place_mlp,
    place_norms,
    place_qk_norms,
    place_sigmoid_router,
    qkv_projections,
)
from ekiden_engine.checkpoint.gguf.architectures.rope import Theta, ignore_image_axes, read_scaling
from ekiden_engine.checkpoint.gguf.architectures.settings import (
    read_body,
    read_decoder,
    read_sigmoid_experts,
    require_sigmoid,
)
from ekiden_engine.checkpoint.gguf.keys import MAX_SIZE, Count, Keys, NonNegative, Positive, Settings, Size, as_written
from ekiden_engine.checkpoint.gguf.places import Place, Places
from ekiden_transport.errors import StartupError


def read_deepseek(keys: Keys) -> tuple[str, Settings]:
    # Neither DeepSeek V2's files nor GLM-4.7-Flash's name their router's function. Only the sigmoid one has a bias.
    has_router_bias = any(name.endswith(".exp_probs_b.bias") for name in keys.model.tensors)
    if keys.peek("expert_gating_func") is None and not has_router_bias:
        raise StartupError(
            f"unsupported GGUF model: {keys.model.name} is deepseek2 without the sigmoid router, as DeepSeek V2 is; "
            "choose another model"
        )
    settings = read_body(keys)
    scaling = read_scaling(keys, settings["max_position_embeddings"])
    if scaling.get("rope_type") == "yarn":
        # The key has a tenth of `mscale_all_dim`. None has `mscale`, which every published model sets to the same.
        mscale = as_written(10 * keys.take("rope.scaling.yarn_log_multiplier", NonNegative, 0))
        scaling |= {"mscale": mscale or None, "mscale_all_dim": mscale or None}
    return "DeepseekV3", {
        **settings,
        **_read_latent_attention(keys),
        **read_sigmoid_experts(keys),
        "num_key_value_heads": settings["num_attention_heads"],
        "rope_theta": keys.take("rope.freq_base", Theta, 10000.0),
        "rope_scaling": scaling,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", Positive),
        "intermediate_size": keys.take("feed_forward_length", Size),
        "first_k_dense_replace": keys.take("leading_dense_block_count", Count, 0),
    }


def place_deepseek(places: Places, settings: Settings) -> None:
    for index, layer in enumerate(place_ends(places, settings)):
        place_norms(layer, settings)
        _place_latent_attention(layer, settings)
        _place_mlp_or_experts(layer, index, settings)


def read_glm(keys: Keys) -> tuple[str, Settings]:
    ignore_image_axes(keys)  # GLM-4.5V's text model has them.
    tensors = keys.model.tensors
    return "Glm4Moe", {
        **read_decoder(keys),
        **read_sigmoid_experts(keys),
        "first_k_dense_replace": keys.take("leading_dense_block_count", Count, 0),
        "attention_bias": "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }


def place_glm(places: Places, settings: Settings) -> None:
    for index, layer in enumerate(place_ends(places, settings)):
        place_norms(layer, settings, "post_attention_norm")
        place_attention(layer, settings, qkv_bias=settings["attention_bias"])
        if settings["use_qk_norm"]:
            place_qk_norms(layer, settings["head_dim"], settings["head_dim"])
        _place_mlp_or_experts(layer, index, settings)


def read_minimax(keys: Keys) -> tuple[str, Settings]:
    require_sigmoid(keys)
    return "MiniMaxM2", read_decoder(keys) | {
        "num_local_experts": keys.take("expert_count", Size),
        "num_experts_per_tok": keys.take("expert_used_count", Size),
        "intermediate_size": keys.take("expert_feed_forward_length", Size),
    }


def place_minimax(places: Places, settings: Settings) -> None:
    hidden, count = settings["hidden_size"], settings["num_local_experts"]
    query, key, _ = qkv_projections(settings)
    for layer in place_ends(places, settings):
        place_norms(layer, settings)
        place_attention(layer, settings)
        place_qk_norms(layer, query.num_outputs, key.num_outputs)
        layer.linear("block_sparse_moe.gate", "ffn_gate_inp", count, hidden)
        layer.whole("block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias", count)
        place_experts(layer, count, hidden, settings["intermediate_size"], "block_sparse_moe.experts", NUMBERED)


def _read_latent_attention(keys: Keys) -> Settings:
    """Early files give a head's sizes in the usual keys. Later ones give the cache's there, and a head's in others."""
    suffix = "" if keys.peek("attention.key_length_mla") is None else "_mla"
    num_rotated = keys.take("rope.dimension_count", Size)
    key_width = keys.take(f"attention.key_length{suffix}", Annotated[int, Meta(gt=num_rotated, le=2 * MAX_SIZE)])
    value_width = keys.take(f"attention.value_length{suffix}", Size)
    for implied in ("attention.head_count_kv", "attention.key_length", "attention.value_length"):
        keys.take(implied, Size, None)
    return {
        "q_lora_rank": keys.take("attention.q_lora_rank", Count, 0) or None,
        "kv_lora_rank": keys.take("attention.kv_lora_rank", Size),
        "qk_rope_head_dim": num_rotated,
        "qk_nope_head_dim": key_width - num_rotated,
        "v_head_dim": value_width,
    }


def _place_latent_attention(layer: Places, settings: Settings) -> None:
    hidden, num_heads = settings["hidden_size"], settings["num_attention_heads"]
    query_rank, rank = settings["q_lora_rank"], settings["kv_lora_rank"]
    rotated, plain, values = settings["qk_rope_head_dim"], settings["qk_nope_head_dim"], settings["v_head_dim"]
    if query_rank:
        layer.linear("self_attn.q_a_proj", "attn_q_a", query_rank, hidden)
        layer.norm("self_attn.q_a_layernorm", "attn_q_a_norm", query_rank)
        layer.linear("self_attn.q_b_proj", "attn_q_b", num_heads * (plain + rotated), query_rank)
    else:
        layer.linear("self_attn.q_proj", "attn_q", num_heads * (plain + rotated), hidden)
    layer.linear("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", rank + rotated, hidden)
    layer.norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", rank)
    if layer.stores("attn_kv_b.weight"):  # Early files have it whole, and some others have it both ways.
        layer.linear("self_attn.kv_b_proj", "attn_kv_b", num_heads * (plain + values), rank)
        layer.ignore("attn_k_b.weight", "attn_v_b.weight")
    else:
        keys_tensor = layer.expect("attn_k_b.weight", (num_heads, rank, plain))
        values_tensor = layer.expect("attn_v_b.weight", (num_heads, values, rank))
        layer.put("self_attn.kv_b_proj.weight", Place(keys_tensor, values_tensor=values_tensor))
    layer.linear("self_attn.o_proj", "attn_output", hidden, num_heads * values)


def _place_mlp_or_experts(layer: Places, index: int, settings: Settings) -> None:
    hidden, width = settings["hidden_size"], settings["moe_intermediate_size"]
    if index < settings["first_k_dense_replace"]:
        place_mlp(layer, hidden, settings["intermediate_size"])
        return
    place_sigmoid_router(layer, settings, "mlp")
    place_experts(layer, settings["n_routed_experts"], hidden, width)
    if num_shared := settings["n_shared_experts"]:
        place_mlp(layer, hidden, num_shared * width, "mlp.shared_experts", is_shared_expert=True)
