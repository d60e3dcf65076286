"""Translates a GGUF model's header into the config.json, generation_config.json and tensor names that it stands for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ekiden_engine.checkpoint.gguf.architectures import deepseek, gemma, gpt_oss, llama, nemotron, qwen
from ekiden_engine.checkpoint.gguf.keys import Keys, Settings, as_written, unsupported_key
from ekiden_engine.checkpoint.gguf.model import GgufModel
from ekiden_engine.checkpoint.gguf.places import Places
from ekiden_transport.errors import StartupError


class _Architecture(NamedTuple):
    """How to read one value of `general.architecture`."""

    read: Callable[[Keys], tuple[str, Settings]]  # It gives the family's name in transformers, and its settings.
    place: Callable[[Places, Settings], None]


_ARCHITECTURES = {
    "llama": _Architecture(llama.read_llama, llama.place_llama),  # Also Mistral and Mixtral.
    "mistral3": _Architecture(llama.read_mistral3, llama.place_llama),
    "granite": _Architecture(llama.read_granite, llama.place_llama),
    "smollm3": _Architecture(llama.read_smollm3, llama.place_llama),
    "phi3": _Architecture(llama.read_phi3, llama.place_phi3),
    "qwen2": _Architecture(qwen.read_qwen2, qwen.place_qwen2),
    **dict.fromkeys(("qwen3", "qwen3vl"), _Architecture(qwen.read_qwen3, qwen.place_qwen3)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _Architecture(qwen.read_qwen3_moe, qwen.place_qwen3)),
    "qwen3next": _Architecture(qwen.read_qwen3_next, qwen.place_qwen3_next),
    "qwen35": _Architecture(qwen.read_qwen35, qwen.place_qwen35),
    "qwen35moe": _Architecture(qwen.read_qwen35_moe, qwen.place_qwen35),
    "gemma3": _Architecture(gemma.read_gemma3, gemma.place_gemma3),
    "gemma4": _Architecture(gemma.read_gemma4, gemma.place_gemma4),
    "gpt-oss": _Architecture(gpt_oss.read, gpt_oss.place),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _Architecture(nemotron.read, nemotron.place)),
    "deepseek2": _Architecture(deepseek.read_deepseek, deepseek.place_deepseek),  # Also Kimi K2 and GLM-4.7-Flash.
    "glm4moe": _Architecture(deepseek.read_glm, deepseek.place_glm),
    "minimax-m2": _Architecture(deepseek.read_minimax, deepseek.place_minimax),
}
_LAST_TOKEN_POOLING = 3
_ROTATED_WEIGHTS_KEY = "prism.hadamard.version"  # Such a file's matrices expect their inputs to be rotated first.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def architecture_of(model: GgufModel) -> str:
    """Its name in GGUF, cut to a length that a message can show."""
    return str(model.metadata.get("general.architecture", ""))[:64]


def translate_config(model: GgufModel) -> Settings:
    """The model's settings under their names in transformers. Raise `StartupError` for any that is not supported."""
    architecture = architecture_of(model)
    if architecture not in _ARCHITECTURES:
        raise StartupError(
            f"unsupported GGUF architecture {architecture!r}; the supported ones are {', '.join(_ARCHITECTURES)}"
        )
    if model.metadata.get("general.type") == "adapter":
        raise StartupError(f"{model.name} is an adapter, not a model; give the model's own file")
    if _ROTATED_WEIGHTS_KEY in model.metadata:
        raise unsupported_key(model, _ROTATED_WEIGHTS_KEY)
    keys = Keys(model, architecture)
    family, settings = _ARCHITECTURES[architecture].read(keys)
    head = "Model" if keys.take_if("pooling_type", _LAST_TOKEN_POOLING) else "ForCausalLM"
    keys.refuse_the_rest()
    return settings | {"architectures": [family + head]}


def translate_names(model: GgufModel, settings: Settings) -> Places:
    """Where the model should have each of its tensors. `settings` comes from `translate_config`."""
    places = Places(model)
    architecture = architecture_of(model)
    _ARCHITECTURES[architecture].place(places, settings)
    keys = Keys(model, architecture)
    mtp_blocks = tuple(f"blk.{index}." for index in range(keys.num_layers, keys.num_blocks))
    places.ignore(*(name for name in model.tensors if name.startswith(mtp_blocks)))
    return places


def translate_generation_config(model: GgufModel) -> dict[str, Any]:
    """The model's defaults for sampling, which newer files have."""
    generation = {}
    for key, name in _SAMPLING_KEYS.items():
        value = model.metadata.get(f"general.sampling.{key}")
        generation[name] = as_written(value) if isinstance(value, float) else value
    return generation
