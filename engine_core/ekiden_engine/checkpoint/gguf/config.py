"""Translates a GGUF model's metadata into the config.json and generation_config.json that it stands for."""

import reprlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ekiden_engine.checkpoint.gguf.header import damaged
from ekiden_engine.checkpoint.gguf.model import ROPE_TENSORS, GgufModel
from ekiden_transport.errors import StartupError

_FAMILIES = {
    "llama": "Llama",  # Also Mistral and Mixtral.
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3moe": "Qwen3Moe",
    "gemma3": "Gemma3",
    "phi3": "Phi3",
}
_MAX_SIZE = 1 << 24
_Size = Annotated[int, Meta(gt=0, le=_MAX_SIZE)]
_Count = Annotated[int, Meta(ge=0, le=_MAX_SIZE)]
_NumLayers = Annotated[int, Meta(gt=0, le=1024)]
_Positive = Annotated[float, Meta(gt=0, le=1e30)]
_REQUIRED = object()

# A key of the architecture that is not read here could change the result, so it is refused. But these never do...
_HARMLESS_KEYS = (
    "vocab_size",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "expert_shared_feed_forward_length",  # Shared experts are refused by their tensors.
    "vision.",
    "mm.",
)
# ...and these do not with these values.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # Softmax.
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.type": ("none", "linear"),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("reference",),
}
_LAST_TOKEN_POOLING = 3
_GEMMA_27B_LAYERS = 62
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class _Keys:
    """The metadata of one architecture, without its prefix. Each key is taken once, so what is left is not known."""

    def __init__(self, model: GgufModel, architecture: str) -> None:
        self._name, self._prefix = model.name, f"{architecture}."
        own = (key for key in model.metadata if key.startswith(self._prefix))
        self._left = {key.removeprefix(self._prefix): model.metadata[key] for key in own}

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        if key not in self._left:
            if default is _REQUIRED:
                raise damaged(self._name, f"it has no key {self._prefix}{key}")
            return default
        try:
            value = msgspec.convert(self._left[key], kind)
        except msgspec.ValidationError:
            raise self.refusal(key) from None
        del self._left[key]
        return value

    def take_if(self, key: str, value: Any) -> bool:
        """Take the key only if it has this value."""
        if self._left.get(key) != value:
            return False
        del self._left[key]
        return True

    def refusal(self, key: str) -> StartupError:
        shown = reprlib.repr(self._left[key])
        return StartupError(f"unsupported GGUF key: {self._prefix}{key} = {shown}; choose another model")

    def refuse_the_rest(self) -> None:
        for key, value in self._left.items():
            if not key.startswith(_HARMLESS_KEYS) and value not in _NEUTRAL_VALUES.get(key, ()):
                raise self.refusal(key)


def architecture_of(model: GgufModel) -> str:
    """Its name in GGUF, cut to a length that a message can show."""
    return str(model.metadata.get("general.architecture", ""))[:64]


def translate_config(model: GgufModel) -> dict[str, Any]:
    """The model's settings under their names in transformers. Raise `StartupError` for any that is not supported."""
    architecture = architecture_of(model)
    if architecture not in _FAMILIES:
        raise StartupError(
            f"unsupported GGUF architecture {architecture!r}; the supported ones are {', '.join(_FAMILIES)}"
        )
    if model.metadata.get("general.type") == "adapter":
        raise StartupError(f"{model.name} is an adapter, not a model; give the model's own file")
    keys = _Keys(model, architecture)
    config = _read_sizes(model, keys)
    config["rope_scaling"] = _read_rope_scaling(model, keys, config["max_position_embeddings"])
    family = _FAMILIES[architecture]
    if architecture in ("llama", "gemma3", "phi3"):
        config["sliding_window"] = keys.take("attention.sliding_window", _Count, 0) or None
    if architecture == "llama" and config["sliding_window"]:
        family = "Mistral"
    if architecture == "llama" and keys.peek("expert_count"):
        family = "Mixtral"
    if family in ("Mixtral", "Qwen3Moe"):
        config |= _read_experts(model, keys, config["num_hidden_layers"])
    if family == "Gemma3":
        config |= _read_gemma(keys, config)
    head = "Model" if keys.take_if("pooling_type", _LAST_TOKEN_POOLING) else "ForCausalLM"
    keys.refuse_the_rest()
    return config | {"architectures": [family + head]}


def translate_generation_config(model: GgufModel) -> dict[str, Any]:
    """The model's defaults for sampling, which newer files have."""
    generation = {}
    for key, name in _SAMPLING_KEYS.items():
        value = model.metadata.get(f"general.sampling.{key}")
        generation[name] = float(f"{value:.6g}") if isinstance(value, float) else value  # 0.6, not 0.60000002.
    return generation


def _read_sizes(model: GgufModel, keys: _Keys) -> dict[str, Any]:
    """The settings that every architecture has. Some are told only by which tensors there are."""
    if "token_embd.weight" not in model.tensors:
        raise damaged(model.name, "it has no tensor token_embd.weight")
    vocab_size = model.tensors["token_embd.weight"].shape[0]
    tokens = model.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) > vocab_size:
        raise damaged(model.name, f"it has {len(tokens)} tokens, but embeddings for {vocab_size}")
    hidden_size, num_heads = keys.take("embedding_length", _Size), keys.take("attention.head_count", _Size)
    head_dim = keys.take("attention.key_length", _Size, max(1, hidden_size // num_heads))
    keys.take_if("attention.value_length", head_dim)
    num_rotated = keys.take("rope.dimension_count", Annotated[int, Meta(gt=0, le=head_dim)], head_dim)
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": keys.take("feed_forward_length", _Size),
        "num_hidden_layers": keys.take("block_count", _NumLayers),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.take("attention.head_count_kv", _Size, num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.take("context_length", _Size),
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", _Positive),
        "rope_theta": keys.take("rope.freq_base", Annotated[float, Meta(gt=1, le=1e30)], 10000.0),
        # The half keeps the product with head_dim from being rounded down to one less.
        "partial_rotary_factor": min(1.0, (num_rotated + 0.5) / head_dim),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        "attention_bias": "blk.0.attn_output.bias" in model.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in model.tensors,
    }


def _read_rope_scaling(model: GgufModel, keys: _Keys, context_len: int) -> dict[str, Any]:
    if model.rope_factors:
        return _read_rope_divisors(model, keys, context_len)
    if keys.take_if("rope.scaling.type", "yarn"):
        original = keys.take("rope.scaling.original_context_length", _Size, context_len)
        return {
            "rope_type": "yarn",
            "factor": keys.take("rope.scaling.factor", Annotated[float, Meta(gt=0, le=_MAX_SIZE / original)]),
            "original_max_position_embeddings": original,
            "beta_fast": keys.take("rope.scaling.yarn_beta_fast", _Positive, None),
            "beta_slow": keys.take("rope.scaling.yarn_beta_slow", _Positive, None),
        }
    for key in ("rope.scaling.factor", "rope.scale_linear"):  # The second is the older name.
        if keys.peek(key) and keys.peek("rope.scaling.type") != "none":
            return {"rope_type": "linear", "factor": keys.take(key, _Positive)}
    return {}


def _read_rope_divisors(model: GgufModel, keys: _Keys, context_len: int) -> dict[str, Any]:
    """Scaling by a divisor for each frequency.

    LongRoPE has one list for short contexts and one for long. Llama 3's scaling is stored as a single list, which is
    LongRoPE with no context counted as long.
    """
    for name, factors in model.rope_factors.items():
        if not all(0 < factor < float("inf") for factor in factors):
            raise damaged(model.name, f"tensor {name} has a value that is not a positive number")
    always, short, long = (model.rope_factors.get(name) for name in ROPE_TENSORS)
    original = context_len
    if always and not (short or long):
        short = long = always
    elif short and long and not always:
        keys.take_if("rope.scaling.type", "longrope")
        original = keys.take("rope.scaling.original_context_length", _Size, context_len)
    else:
        raise damaged(model.name, f"its rotary factors are incomplete or clash: {', '.join(model.rope_factors)}")
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "attention_factor": keys.take("rope.scaling.attn_factor", _Positive, 1.0),
    }


def _read_experts(model: GgufModel, keys: _Keys, num_layers: int) -> dict[str, Any]:
    return {
        "num_experts": keys.take("expert_count", _Size),
        "num_experts_per_tok": keys.take("expert_used_count", _Size),
        "moe_intermediate_size": keys.take("expert_feed_forward_length", _Size, None),
        "norm_topk_prob": keys.take("expert_weights_norm", bool, True),
        "mlp_only_layers": [layer for layer in range(num_layers) if f"blk.{layer}.ffn_down.weight" in model.tensors],
    }


def _read_gemma(keys: _Keys, config: dict[str, Any]) -> dict[str, Any]:
    # No key has the scale of the queries. As in llama.cpp, the one model that differs is known by its depth.
    is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    settings = {
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": keys.take("rope.freq_base_swa", _Positive, 10000.0),
    }
    pattern = keys.take("attention.sliding_window_pattern", _Size | list[bool], 6)
    if isinstance(pattern, list):
        return settings | {"layer_types": ["sliding_attention" if each else "full_attention" for each in pattern]}
    return settings | {"sliding_window_pattern": pattern}
