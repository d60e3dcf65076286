"""Reads the keys that several architectures share."""

from typing import Annotated, Literal

from msgspec import Meta

from ekiden_engine.checkpoint.gguf.architectures.rope import read_rope
from ekiden_engine.checkpoint.gguf.header import damaged
from ekiden_engine.checkpoint.gguf.keys import MAX_SIZE, Count, Keys, NonNegative, Positive, Settings, Size, as_written

_SIGMOID = 2  # As a value of `expert_gating_func`.


def read_body(keys: Keys) -> Settings:
    """The settings that every architecture has. Some are told only by which tensors there are."""
    model = keys.model
    if "token_embd.weight" not in model.tensors:
        raise damaged(model.name, "it has no tensor token_embd.weight")
    vocab_size = model.tensors["token_embd.weight"].shape[0]
    tokens = model.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) > vocab_size:
        raise damaged(model.name, f"it has {len(tokens)} tokens, but embeddings for {vocab_size}")
    return {
        "vocab_size": vocab_size,
        "hidden_size": keys.take("embedding_length", Size),
        "num_hidden_layers": keys.num_layers,
        "num_attention_heads": keys.take("attention.head_count", Size),
        "max_position_embeddings": keys.take("context_length", Size),
        "tie_word_embeddings": "output.weight" not in model.tensors,
    }


def read_head_dim(keys: Keys, body: Settings, suffix: str = "") -> int:
    """The width of an attention head. Values of another width than keys are left to be refused."""
    usual = max(1, body["hidden_size"] // body["num_attention_heads"])
    head_dim: int = keys.take(f"attention.key_length{suffix}", Size, usual)
    keys.take_if(f"attention.value_length{suffix}", head_dim)
    return head_dim


def read_decoder(keys: Keys, default_mlp_width: int | None = None) -> Settings:
    """The settings of a model whose layers all have the same attention heads, rotary embeddings and width of MLP."""
    body = read_body(keys)
    head_dim = read_head_dim(keys, body)
    num_kv_heads = body["num_attention_heads"]
    if keys.peek("attention.head_count_kv") is not None:
        num_kv_heads = keys.the_same("attention.head_count_kv", keys.take_by_layer("attention.head_count_kv", Size))
    if default_mlp_width is None:
        mlp_width = keys.take("feed_forward_length", Size)
    else:
        mlp_width = keys.take("feed_forward_length", Count, 0) or default_mlp_width
    return {
        **body,
        **read_rope(keys, head_dim, body["max_position_embeddings"]),
        "head_dim": head_dim,
        "num_key_value_heads": num_kv_heads,
        "intermediate_size": mlp_width,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", Positive),
    }


def read_window(keys: Keys) -> Settings:
    return {"sliding_window": keys.take("attention.sliding_window", Count, 0) or None}


def read_sliding_layers(keys: Keys, usual_period: int) -> Settings:
    """Which layers have a window. Either the file lists them, or the last of each period has none."""
    key = "attention.sliding_window_pattern"
    if isinstance(keys.peek(key), list):
        sliding = keys.take_by_layer(key, bool)
    else:
        sliding = all_but_every(keys.take(key, Size, usual_period), keys.num_layers)
    return {"layer_types": ["sliding_attention" if each else "full_attention" for each in sliding]}


def all_but_every(period: int, num_layers: int) -> list[bool]:
    """For each layer, whether it is not the last of a period."""
    return [(index + 1) % period != 0 for index in range(num_layers)]


def read_recurrence(keys: Keys) -> Settings:
    """The sizes of Mamba-2 or of gated DeltaNet. GGUF gives both under Mamba's names."""
    key_heads = keys.take("ssm.group_count", Size)
    value_heads = keys.take("ssm.time_step_rank", Annotated[int, Meta(gt=0, le=MAX_SIZE, multiple_of=key_heads)])
    values_width = keys.take("ssm.inner_size", Annotated[int, Meta(gt=0, le=MAX_SIZE, multiple_of=value_heads)])
    return {
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel", Size),
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": keys.take("ssm.state_size", Size),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": values_width // value_heads,
    }


def read_softmax_experts(keys: Keys, width: int | None) -> Settings:
    """A mixture of experts that is routed as Mixtral's is. `width` is an expert's."""
    layers = range(keys.num_layers)
    return {
        "num_experts": keys.take("expert_count", Size),
        "num_experts_per_tok": keys.take("expert_used_count", Size),
        "moe_intermediate_size": keys.take("expert_feed_forward_length", Size, width),
        "norm_topk_prob": keys.take("expert_weights_norm", bool, True),
        "mlp_only_layers": [index for index in layers if f"blk.{index}.ffn_down.weight" in keys.model.tensors],
    }


def read_sigmoid_experts(keys: Keys) -> Settings:
    """A mixture of experts that is routed as DeepSeek V3's is, and has shared experts."""
    require_sigmoid(keys)
    num_groups = keys.take("expert_group_count", Count, 0) or 1
    return {
        "n_routed_experts": keys.take("expert_count", Size),
        "num_experts_per_tok": keys.take("expert_used_count", Size),
        "moe_intermediate_size": keys.take("expert_feed_forward_length", Size),
        "n_shared_experts": keys.take("expert_shared_count", Count, 0),
        "n_group": num_groups,
        "topk_group": keys.take("expert_group_used_count", Annotated[int, Meta(ge=0, le=num_groups)], 0) or num_groups,
        "norm_topk_prob": keys.take("expert_weights_norm", bool, False),
        "routed_scaling_factor": as_written(keys.take("expert_weights_scale", NonNegative, 0)) or 1.0,
    }


def require_sigmoid(keys: Keys) -> None:
    """Refuse a router that has any other function. Not all files name theirs."""
    keys.take("expert_gating_func", Literal[_SIGMOID], None)
