"""Places the tensors of the parts that several architectures share."""

from ekiden_engine.checkpoint.gguf.keys import Settings
from ekiden_engine.checkpoint.gguf.places import Place, Places, Projection, Regrouping

# An expert's or an MLP's matrices: each one's name in transformers, by its name in GGUF.
GATED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
UNGATED = {"up": "up_proj", "down": "down_proj"}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}


def place_ends(places: Places, settings: Settings, embedding: str = "embed_tokens", norm: str = "norm") -> list[Places]:
    """Place what comes before and after the layers, and return a view of each layer."""
    vocab_size, hidden = settings["vocab_size"], settings["hidden_size"]
    places.linear(f"model.{embedding}", "token_embd", vocab_size, hidden)
    places.norm(f"model.{norm}", "output_norm", hidden)
    if not settings["tie_word_embeddings"]:
        places.linear("lm_head", "output", vocab_size, hidden)
    return [places.layer(index) for index in range(settings["num_hidden_layers"])]


def place_norms(layer: Places, settings: Settings, before_mlp: str = "ffn_norm") -> None:
    """The norms before attention and before the MLP. Architectures differ in what they call the second."""
    layer.norm("input_layernorm", "attn_norm", settings["hidden_size"])
    layer.norm("post_attention_layernorm", before_mlp, settings["hidden_size"])


def qkv_projections(settings: Settings, module: str = "self_attn", is_paired: bool = False) -> list[Projection]:
    """With `is_paired`, each two rows of a head that rotate together are neighbours, and not half a head apart."""
    head_dim = settings["head_dim"]
    queries, keys = settings["num_attention_heads"] * head_dim, settings["num_key_value_heads"] * head_dim
    rows = Regrouping(head_dim // 2, 2) if is_paired else None
    return [
        Projection(f"{module}.q_proj", "attn_q", queries, rows),
        Projection(f"{module}.k_proj", "attn_k", keys, rows),
        Projection(f"{module}.v_proj", "attn_v", keys),
    ]


def place_attention(
    layer: Places,
    settings: Settings,
    qkv: list[Projection] | None = None,
    qkv_bias: bool = False,
    output_bias: bool = False,
    module: str = "self_attn",
) -> None:
    hidden, queries = settings["hidden_size"], settings["num_attention_heads"] * settings["head_dim"]
    layer.projections("attn_qkv", qkv or qkv_projections(settings, module), hidden, qkv_bias)
    layer.linear(f"{module}.o_proj", "attn_output", hidden, queries, output_bias)


def place_qk_norms(layer: Places, query_width: int, key_width: int) -> None:
    layer.norm("self_attn.q_norm", "attn_q_norm", query_width)
    layer.norm("self_attn.k_norm", "attn_k_norm", key_width)


def place_mlp(
    layer: Places,
    hidden: int,
    width: int,
    module: str = "mlp",
    parts: dict[str, str] = GATED,
    is_shared_expert: bool = False,
    has_bias: bool = False,
) -> None:
    suffix = "_shexp" if is_shared_expert else ""
    for stored, name in parts.items():
        num_outputs, num_inputs = (hidden, width) if stored == "down" else (width, hidden)
        layer.linear(f"{module}.{name}", f"ffn_{stored}{suffix}", num_outputs, num_inputs, has_bias)


def place_experts(
    layer: Places,
    count: int,
    hidden: int,
    width: int,
    module: str = "mlp.experts",
    parts: dict[str, str] = GATED,
    has_bias: bool = False,
) -> None:
    """Each kind of matrix is stacked over the experts. Some files join each expert's gate and up as well."""
    is_joined = "gate" in parts and layer.stores("ffn_gate_up_exps.weight")
    for part, name in parts.items():
        stored, first_row = f"ffn_{part}_exps", 0
        num_rows, num_inputs = (hidden, width) if part == "down" else (width, hidden)
        if is_joined and part != "down":
            stored, first_row, num_rows = "ffn_gate_up_exps", width if part == "up" else 0, 2 * width
        weights = layer.expect(f"{stored}.weight", (count, num_rows, num_inputs))
        layer.put(f"{module}.*.{name}.weight", Place(weights, first_row, rows_per_expert=num_rows))
        if has_bias:
            biases = layer.expect(f"{stored}.bias", (count, num_rows))
            layer.put(f"{module}.*.{name}.bias", Place(biases, first_row, rows_per_expert=num_rows))


def place_sigmoid_router(layer: Places, settings: Settings, module: str) -> None:
    count = settings["n_routed_experts"]
    layer.linear(f"{module}.gate", "ffn_gate_inp", count, settings["hidden_size"])
    layer.whole(f"{module}.gate.e_score_correction_bias", "exp_probs_b.bias", count)
