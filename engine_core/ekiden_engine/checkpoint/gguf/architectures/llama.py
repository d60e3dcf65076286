"""Llama and its near relatives: Mistral, Mixtral, Ministral 3, Granite, SmolLM3 and Phi-3."""

from typing import Literal

from ekiden_engine.checkpoint.gguf.architectures.layers import (
    NUMBERED,
    place_attention,
    place_ends,
    place_experts,
    place_mlp,
    place_norms,
    qkv_projections,
)
from ekiden_engine.checkpoint.gguf.architectures.settings import (
    all_but_every,
    read_decoder,
    read_softmax_experts,
    read_window,
)
from ekiden_engine.checkpoint.gguf.keys import Keys, NonNegative, Positive, Settings, as_written
from ekiden_engine.checkpoint.gguf.places import Places, Projection

_SMOLLM3_ROPE_PERIOD = 4


def read_llama(keys: Keys) -> tuple[str, Settings]:
    settings = read_decoder(keys) | read_window(keys)
    if keys.peek("expert_count"):
        return "Mixtral", settings | read_softmax_experts(keys, settings["intermediate_size"])
    if settings["sliding_window"]:
        return "Mistral", settings
    return "Llama", settings | _read_biases(keys)


def read_mistral3(keys: Keys) -> tuple[str, Settings]:
    """Ministral 3, whose queries grow with their position, or else the Mistral inside Mistral Small 3."""
    settings = read_decoder(keys) | read_window(keys)
    scaling = settings["rope_scaling"]
    if scaling.get("rope_type") != "yarn":
        return "Mistral", settings
    if mscale_all_dim := keys.take("rope.scaling.yarn_log_multiplier", NonNegative, 0):
        scaling |= {"mscale": 1.0, "mscale_all_dim": as_written(mscale_all_dim)}  # No key has `mscale`.
    if beta := keys.take("attention.temperature_scale", NonNegative, 0):
        scaling["llama_4_scaling_beta"] = as_written(beta)
        return "Ministral3", settings
    return "Mistral", settings


def read_granite(keys: Keys) -> tuple[str, Settings]:
    # Granite 4.0's dense models come through the converter for its hybrids, which leaves the keys of Mamba behind.
    keys.ignore("ssm.")
    keys.take("rope.scaling.finetuned", Literal[True], None)  # Here it says whether there is any RoPE.
    settings = read_decoder(keys) | _read_biases(keys)
    return "Granite", settings | {
        "attention_multiplier": keys.take("attention.scale", Positive, settings["head_dim"] ** -0.5),
        "embedding_multiplier": keys.take("embedding_scale", Positive, 1.0),
        "residual_multiplier": keys.take("residual_scale", Positive, 1.0),
        "logits_scaling": keys.take("logit_scale", Positive, 1.0),
    }


def read_smollm3(keys: Keys) -> tuple[str, Settings]:
    has_rope = all_but_every(_SMOLLM3_ROPE_PERIOD, keys.num_layers)
    if keys.peek("attention.rope_pattern") is not None:
        has_rope = keys.take_by_layer("attention.rope_pattern", bool)
    # Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
    return "SmolLM3", read_decoder(keys) | _read_biases(keys) | {"no_rope_layers": list(map(int, has_rope))}


def place_llama(places: Places, settings: Settings) -> None:
    hidden, has_bias = settings["hidden_size"], settings.get("attention_bias", False)
    for index, layer in enumerate(place_ends(places, settings)):
        place_norms(layer, settings)
        place_attention(layer, settings, qkv_projections(settings, is_paired=True), has_bias, has_bias)
        if "num_experts" in settings and index not in settings["mlp_only_layers"]:
            count, width = settings["num_experts"], settings["moe_intermediate_size"]
            layer.linear("block_sparse_moe.gate", "ffn_gate_inp", count, hidden)
            place_experts(layer, count, hidden, width, "block_sparse_moe.experts", NUMBERED)
        else:
            place_mlp(layer, hidden, settings["intermediate_size"], has_bias=settings.get("mlp_bias", False))


def read_phi3(keys: Keys) -> tuple[str, Settings]:
    return "Phi3", read_decoder(keys) | read_window(keys)


def place_phi3(places: Places, settings: Settings) -> None:
    hidden, width = settings["hidden_size"], settings["intermediate_size"]
    qkv = Projection("self_attn.qkv_proj", "attn_qkv", sum(each.num_outputs for each in qkv_projections(settings)))
    for layer in place_ends(places, settings):
        place_norms(layer, settings)
        place_attention(layer, settings, [qkv])
        layer.linear("mlp.gate_up_proj", "ffn_up", 2 * width, hidden)
        layer.linear("mlp.down_proj", "ffn_down", hidden, width)


def _read_biases(keys: Keys) -> Settings:
    tensors = keys.model.tensors
    return {"attention_bias": "blk.0.attn_output.bias" in tensors, "mlp_bias": "blk.0.ffn_down.bias" in tensors}
