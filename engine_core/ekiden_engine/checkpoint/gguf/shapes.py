"""Checks, from its headers alone, that a GGUF model has the tensors that its settings call for, and no others."""

from collections.abc import Iterator
from typing import Any

from ekiden_engine.checkpoint.families import Family
from ekiden_engine.checkpoint.gguf.header import damaged
from ekiden_engine.checkpoint.gguf.model import ROPE_TENSORS, GgufModel
from ekiden_transport.errors import StartupError

_VISION_PREFIXES = ("v.", "mm.")  # Some files carry a vision tower, which text does not pass through.
_Shapes = Iterator[tuple[str, tuple[int, ...]]]


def check_tensors(model: GgufModel, config: dict[str, Any], family: Family) -> None:
    """`config` comes from `translate_config`. A tensor that nothing would read is refused: it has some effect."""
    unread = {name for name in model.tensors if name not in ROPE_TENSORS and not name.startswith(_VISION_PREFIXES)}
    for name, shape in _expected(model, config, family):
        if name not in model.tensors:
            raise damaged(model.name, f"it has no tensor {name}, which its settings call for")
        if (stored := model.tensors[name].shape) != shape:
            raise damaged(model.name, f"tensor {name} has shape {stored}, but its settings imply {shape}")
        unread.remove(name)
    if unread:
        raise StartupError(f"unsupported GGUF tensor {min(unread)} in {model.name}; choose another model")


def _expected(model: GgufModel, config: dict[str, Any], family: Family) -> _Shapes:
    hidden = config["hidden_size"]
    yield "token_embd.weight", (config["vocab_size"], hidden)
    yield "output_norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "output.weight", (config["vocab_size"], hidden)
    norms = ["attn_norm", "ffn_norm"]
    if family.has_output_norms:
        norms += ["post_attention_norm", "post_ffw_norm"]
    for layer in range(config["num_hidden_layers"]):
        block = f"blk.{layer}"
        for norm in norms:
            yield f"{block}.{norm}.weight", (hidden,)
        yield from _attention(model, block, config, family)
        if family.experts and layer not in config["mlp_only_layers"]:
            yield from _experts(model, block, config)
        else:
            yield from _mlp(block, config, family)


def _attention(model: GgufModel, block: str, config: dict[str, Any], family: Family) -> _Shapes:
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    has_biases = config["attention_bias"] and "attention_bias" in family.bias_options
    widths = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    if family.fuses_projections or f"{block}.attn_qkv.weight" in model.tensors:
        widths = {"attn_qkv": sum(widths.values())}
    for name, width in widths.items():
        yield from _linear(f"{block}.{name}", width, hidden, has_biases or family.qkv_bias)
    yield from _linear(f"{block}.attn_output", hidden, queries, has_biases)
    if family.qk_norm:
        yield f"{block}.attn_q_norm.weight", (head_dim,)
        yield f"{block}.attn_k_norm.weight", (head_dim,)


def _mlp(block: str, config: dict[str, Any], family: Family) -> _Shapes:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    has_biases = config["mlp_bias"] and "mlp_bias" in family.bias_options
    widths = {"ffn_up": 2 * width} if family.fuses_projections else {"ffn_gate": width, "ffn_up": width}
    for name, num_outputs in widths.items():
        yield from _linear(f"{block}.{name}", num_outputs, hidden, has_biases)
    yield from _linear(f"{block}.ffn_down", hidden, width, has_biases)


def _experts(model: GgufModel, block: str, config: dict[str, Any]) -> _Shapes:
    count, hidden = config["num_experts"], config["hidden_size"]
    width = config["moe_intermediate_size"] or config["intermediate_size"]
    yield f"{block}.ffn_gate_inp.weight", (count, hidden)
    if f"{block}.ffn_gate_up_exps.weight" in model.tensors:
        yield f"{block}.ffn_gate_up_exps.weight", (count, 2 * width, hidden)
    else:
        yield f"{block}.ffn_gate_exps.weight", (count, width, hidden)
        yield f"{block}.ffn_up_exps.weight", (count, width, hidden)
    yield f"{block}.ffn_down_exps.weight", (count, hidden, width)


def _linear(name: str, num_outputs: int, num_inputs: int, has_bias: bool) -> _Shapes:
    yield f"{name}.weight", (num_outputs, num_inputs)
    if has_bias:
        yield f"{name}.bias", (num_outputs,)
