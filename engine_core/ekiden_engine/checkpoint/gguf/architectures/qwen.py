"""Qwen2 and Qwen3, the text model of Qwen3-VL, and the hybrids with gated DeltaNet: Qwen3-Next and Qwen3.5."""

from ekiden_engine.checkpoint.gguf.architectures.layers import (
    place_attention,
    place_ends,
    place_experts,
    place_mlp,
    place_norms,
    place_qk_norms,
    qkv_projections,
)
from ekiden_engine.checkpoint.gguf.architectures.rope import ignore_image_axes
from ekiden_engine.checkpoint.gguf.architectures.settings import (
    all_but_every,
    read_decoder,
    read_recurrence,
    read_softmax_experts,
)
from ekiden_engine.checkpoint.gguf.keys import Keys, Settings, Size
from ekiden_engine.checkpoint.gguf.places import Place, Places, Projection, Regrouping


def read_qwen2(keys: Keys) -> tuple[str, Settings]:
    return "Qwen2", read_decoder(keys)


def place_qwen2(places: Places, settings: Settings) -> None:
    for layer in place_ends(places, settings):
        place_norms(layer, settings)
        place_attention(layer, settings, qkv_bias=True)
        place_mlp(layer, settings["hidden_size"], settings["intermediate_size"])


def read_qwen3(keys: Keys) -> tuple[str, Settings]:
    ignore_image_axes(keys)
    keys.ignore("n_deepstack_layers")  # How many layers take features from an image.
    return "Qwen3", read_decoder(keys) | {"attention_bias": "blk.0.attn_output.bias" in keys.model.tensors}


def read_qwen3_moe(keys: Keys) -> tuple[str, Settings]:
    _, settings = read_qwen3(keys)
    return "Qwen3Moe", settings | read_softmax_experts(keys, settings["intermediate_size"])


def place_qwen3(places: Places, settings: Settings) -> None:
    for index, layer in enumerate(place_ends(places, settings)):
        place_norms(layer, settings)
        place_attention(layer, settings, qkv_bias=settings["attention_bias"], output_bias=settings["attention_bias"])
        place_qk_norms(layer, settings["head_dim"], settings["head_dim"])
        _place_mlp_or_experts(layer, index, settings)


def read_qwen35(keys: Keys) -> tuple[str, Settings]:
    return "Qwen3_5", read_decoder(keys) | _read_hybrid(keys)


def read_qwen35_moe(keys: Keys) -> tuple[str, Settings]:
    width = keys.take("expert_feed_forward_length", Size)
    settings = read_decoder(keys, default_mlp_width=width) | _read_hybrid(keys) | read_softmax_experts(keys, width)
    shared_width = keys.take("expert_shared_feed_forward_length", Size, settings["intermediate_size"])
    return "Qwen3_5Moe", settings | {"shared_expert_intermediate_size": shared_width}


def read_qwen3_next(keys: Keys) -> tuple[str, Settings]:
    return "Qwen3Next", read_qwen35_moe(keys)[1]


def place_qwen35(places: Places, settings: Settings) -> None:
    _place_hybrid(places, settings, is_tiled=True)


def place_qwen3_next(places: Places, settings: Settings) -> None:
    _place_hybrid(places, settings, is_tiled=False)


def _read_hybrid(keys: Keys) -> Settings:
    """Which layers have gated DeltaNet, and its sizes."""
    ignore_image_axes(keys)
    is_recurrent = all_but_every(keys.take("full_attention_interval", Size, 4), keys.num_layers)
    if keys.peek("attention.recurrent_layers") is not None:
        is_recurrent = keys.take_by_layer("attention.recurrent_layers", bool)
    layer_types = ["linear_attention" if each else "full_attention" for each in is_recurrent]
    return {"layer_types": layer_types} | read_recurrence(keys)


def _place_hybrid(places: Places, settings: Settings, is_tiled: bool) -> None:
    query, key, value = qkv_projections(settings)
    gated_query = query._replace(num_outputs=2 * query.num_outputs)
    for index, layer in enumerate(place_ends(places, settings)):
        place_norms(layer, settings, "post_attention_norm")
        if settings["layer_types"][index] == "linear_attention":
            _place_delta_net(layer, settings, is_tiled)
        else:
            place_attention(layer, settings, [gated_query, key, value])
            place_qk_norms(layer, settings["head_dim"], settings["head_dim"])
        _place_mlp_or_experts(layer, index, settings)


def _place_delta_net(layer: Places, settings: Settings, is_tiled: bool) -> None:
    """In transformers, the value heads of one key head are neighbours.

    With `is_tiled`, the file has the first value head of every key head, then the second of every one, and so on.
    """
    hidden, head_dim = settings["hidden_size"], settings["linear_value_head_dim"]
    key_heads, value_heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    qk_width, values_width = 2 * key_heads * settings["linear_key_head_dim"], value_heads * head_dim
    heads = values = qkv = None
    if is_tiled and value_heads > key_heads:
        heads = Regrouping(value_heads // key_heads, key_heads)
        values = heads._replace(unit=head_dim)
        qkv = values._replace(start=qk_width)

    # Qwen3-Next's own fused matrices stay as they are: in_proj_ba in all of its files, and in_proj_qkvz in early ones.
    if not is_tiled and layer.stores("ssm_in.weight"):
        layer.linear("linear_attn.in_proj_qkvz", "ssm_in", qk_width + 2 * values_width, hidden)
    else:
        inputs = Projection("linear_attn.in_proj_qkv", "attn_qkv", qk_width + values_width, qkv)
        gate = Projection("linear_attn.in_proj_z", "attn_gate", values_width, values)
        layer.projections("attn_qkv_gate", [inputs, gate], hidden)
    if not is_tiled:
        layer.linear("linear_attn.in_proj_ba", "ssm_ba", 2 * value_heads, hidden)
    else:
        beta = Projection("linear_attn.in_proj_b", "ssm_beta", value_heads, heads)
        alpha = Projection("linear_attn.in_proj_a", "ssm_alpha", value_heads, heads)
        layer.projections("ssm_beta_alpha", [beta, alpha], hidden)

    num_taps = settings["linear_conv_kernel_dim"]
    layer.whole("linear_attn.conv1d.weight", "ssm_conv1d.weight", qk_width + values_width, num_taps, rows=qkv)
    layer.whole("linear_attn.dt_bias", "ssm_dt.bias", value_heads, rows=heads)
    layer.put("linear_attn.A_log", Place(layer.expect("ssm_a", (value_heads,)), rows=heads, is_decay=True))
    layer.norm("linear_attn.norm", "ssm_norm", head_dim)
    output = layer.expect("ssm_out.weight", (hidden, values_width))
    layer.put("linear_attn.out_proj.weight", Place(output, columns=values))


def _place_mlp_or_experts(layer: Places, index: int, settings: Settings) -> None:
    hidden = settings["hidden_size"]
    if "num_experts" not in settings or index in settings["mlp_only_layers"]:
        place_mlp(layer, hidden, settings["intermediate_size"])
        return
    layer.linear("mlp.gate", "ffn_gate_inp", settings["num_experts"], hidden)
    place_experts(layer, settings["num_experts"], hidden, settings["moe_intermediate_size"])
    if shared_width := settings.get("shared_expert_intermediate_size"):
        place_mlp(layer, hidden, shared_width, "mlp.shared_expert", is_shared_expert=True)
        layer.linear("mlp.shared_expert_gate", "ffn_gate_inp_shexp", 1, hidden)
