"""Finds the tensors that model loaders ask for, by their names in transformers, among those of a GGUF model."""

import re
from typing import Any, NamedTuple

from ekiden_engine.checkpoint.gguf.config import architecture_of
from ekiden_engine.checkpoint.gguf.model import GgufModel

_OUTSIDE_LAYERS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_LAYERS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
}
_IN_GEMMA_LAYERS = _IN_LAYERS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_IN_EXPERTS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"\w+\.experts\.(\d+)\.(\w+)")


class Place(NamedTuple):
    """Where a loader's tensor starts, in a stored one that may hold several projections or experts.

    A row is one of a matrix, counted through all experts, or one value of a vector.
    """

    tensor: str
    first_row: int = 0
    # In `llama` files, the two rows that a head of Q or K rotates together are neighbours. This is that head's size.
    interleaved_head_dim: int | None = None


class Names:
    """The places of one model's tensors. `config` comes from `translate_config`."""

    def __init__(self, model: GgufModel, config: dict[str, Any]) -> None:
        self._stored = set(model.tensors)
        self._config = config
        self._architecture = architecture_of(model)

    def find(self, name: str) -> Place | None:
        module, _, kind = name.rpartition(".")  # The kind is weight or bias.
        place = None
        if module in _OUTSIDE_LAYERS:
            place = Place(f"{_OUTSIDE_LAYERS[module]}.{kind}")
        elif layer := _LAYER.fullmatch(module):
            if expert := _EXPERT.fullmatch(layer[2]):
                place = self._in_expert(f"blk.{layer[1]}", int(expert[1]), _IN_EXPERTS[expert[2]])
            else:
                place = self._in_layer(f"blk.{layer[1]}", layer[2], kind)
        return place if place and place.tensor in self._stored else None

    def _in_layer(self, block: str, module: str, kind: str) -> Place:
        part = (_IN_GEMMA_LAYERS if self._architecture == "gemma3" else _IN_LAYERS)[module]
        head_dim = self._config["head_dim"]
        interleaved = head_dim if self._architecture == "llama" and part in ("attn_q", "attn_k") else None
        queries, keys = self._config["num_attention_heads"], self._config["num_key_value_heads"]
        first_heads = {"attn_q": 0, "attn_k": queries, "attn_v": queries + keys}
        if part in first_heads and (joined := f"{block}.attn_qkv.{kind}") in self._stored:
            return Place(joined, first_heads[part] * head_dim, interleaved)
        return Place(f"{block}.{part}.{kind}", 0, interleaved)

    def _in_expert(self, block: str, expert: int, part: str) -> Place:
        if part == "down":
            return Place(f"{block}.ffn_down_exps.weight", expert * self._config["hidden_size"])
        width = self._config["moe_intermediate_size"] or self._config["intermediate_size"]
        if (joined := f"{block}.ffn_gate_up_exps.weight") in self._stored:
            return Place(joined, (2 * expert + (part == "up")) * width)
        return Place(f"{block}.ffn_{part}_exps.weight", expert * width)
