"""gpt-oss."""

from ekiden_engine.checkpoint.gguf.architectures.layers import place_attention, place_ends, place_experts, place_norms
from ekiden_engine.checkpoint.gguf.architectures.settings import read_decoder, read_sliding_layers
from ekiden_engine.checkpoint.gguf.keys import Keys, Settings, Size
from ekiden_engine.checkpoint.gguf.places import Places

_WINDOW_PERIOD = 2


def read(keys: Keys) -> tuple[str, Settings]:
    settings = read_decoder(keys) | read_sliding_layers(keys, _WINDOW_PERIOD)
    keys.take_if("rope.freq_base_swa", settings["rope_theta"])
    scaling = settings["rope_scaling"]
    if scaling.get("rope_type") == "yarn" and scaling["truncate"] is None:
        scaling["truncate"] = False  # As both models have it. Files from their release have no key for it.
    return "GptOss", settings | {
        "attention_bias": True,
        "sliding_window": keys.take("attention.sliding_window", Size),
        "num_local_experts": keys.take("expert_count", Size),
        "num_experts_per_tok": keys.take("expert_used_count", Size),
        "intermediate_size": keys.take("expert_feed_forward_length", Size),
    }


def place(places: Places, settings: Settings) -> None:
    """transformers interleaves the experts' gate and up. The converter parts them, and stores each as [out, in]."""
    hidden, count = settings["hidden_size"], settings["num_local_experts"]
    for layer in place_ends(places, settings):
        place_norms(layer, settings, "post_attention_norm")
        place_attention(layer, settings, qkv_bias=True, output_bias=True)
        layer.whole("self_attn.sinks", "attn_sinks.weight", settings["num_attention_heads"])
        layer.linear("mlp.router", "ffn_gate_inp", count, hidden, has_bias=True)
        place_experts(layer, count, hidden, settings["intermediate_size"], has_bias=True)
