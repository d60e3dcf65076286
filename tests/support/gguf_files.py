"""GGUF files, written by the `gguf` package: of random blocks, and converted from transformers checkpoints."""

import json
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# Where each type's blocks have a float16.
_HALVES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
QUANTIZED_TYPES = list(_HALVES)
_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_EXPERT_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass
class Contents:
    """What a file will hold. Each tensor is a float32 array, or the bytes of its rows with the name of their type."""

    architecture: str
    metadata: dict
    tensors: dict

    def write(self, path, max_tensors=0, alignment=None):
        """Return the path of the first file."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=max_tensors)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, "F32")
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=Type[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

    def quantize(self, type_of):
        """Store each matrix as the type that `type_of` gives for its name. K and IQ types get random values."""
        for seed, (name, values) in enumerate(self.tensors.items()):
            if values.ndim > 1:
                kind = type_of(name)
                if kind.endswith("_K") or kind.startswith("IQ"):
                    self.tensors[name] = random_blocks(kind, values.shape, seed, spread=values.std()), kind
                else:
                    self.tensors[name] = gguf.quants.quantize(values, Type[kind]), kind
        return self

    def expanded(self):
        """The same values in float32, by the package's own expansion."""
        tensors = {
            name: gguf.quants.dequantize(each[0], Type[each[1]]) if isinstance(each, tuple) else each
            for name, each in self.tensors.items()
        }
        return Contents(self.architecture, self.metadata, tensors)


def random_blocks(kind, shape, seed, spread=None):
    """Random bytes whose scales are any finite numbers, or else give values of about this root mean square."""
    generator = np.random.default_rng(seed)
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = generator.integers(0, 256, (np.prod(shape) // block_len, block_bytes), np.uint8)
    halves = [blocks[:, at : at + 2].view(np.float16) for at in _HALVES.get(kind, ())]
    for half in halves:
        half[~np.isfinite(half)] = 0
        if spread:
            half[:] = generator.uniform(-1, 1, (len(blocks), 1))
    if spread:
        factor = spread / gguf.quants.dequantize(blocks, Type[kind]).std()
        for half in halves:
            half[:] = half.astype(np.float32) * factor
    return blocks.reshape(*shape[:-1], -1)


def convert(folder):
    """The contents that llama.cpp's converter would give for a checkpoint, in float32."""
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys, tensors = _settings(config, architecture, head_dim)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    metadata |= _tokenizer(folder) or {"tokenizer.ggml.model": "none", "tokenizer.ggml.eos_token_id": 2}
    return Contents(architecture, metadata, tensors | _tensors(folder, config, architecture, head_dim))


def _settings(config, architecture, head_dim):
    ropes = config.rope_parameters
    rope = ropes.get("full_attention", ropes)
    keys = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": ropes.get("sliding_attention", {}).get("rope_theta"),
        "expert_count": getattr(config, "num_local_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }
    if architecture == "gemma3" and config.num_hidden_layers < 6:  # Real ones leave the pattern unsaid.
        keys["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in config.layer_types]
    tensors = {}
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        keys["rope.scaling.yarn_beta_fast"] = rope.get("beta_fast")
    elif rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = (unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()
    elif rope["rope_type"] == "longrope":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.attn_factor"] = ROPE_INIT_FUNCTIONS["longrope"](config)[1]
        tensors = {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("long", "short")}
    return keys, tensors


def _tensors(folder, config, architecture, head_dim):
    like = {"qwen3moe": "qwen3"}.get(architecture, architecture)  # The package's table for it has no dense layers.
    (model_arch,) = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    names = gguf.get_tensor_name_map(model_arch, config.num_hidden_layers)
    tensors, experts = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            values = values.reshape(-1, 2, head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if ".experts." in name:
            _, _, layer, _, _, index, part, _ = name.split(".")
            kind = _EXPERT_PARTS.get(part, part).removesuffix("_proj")
            experts.setdefault(f"blk.{layer}.ffn_{kind}_exps.weight", {})[int(index)] = values
        elif name.endswith("mlp.gate.weight"):
            tensors[f"blk.{name.split('.')[2]}.ffn_gate_inp.weight"] = values
        else:
            tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    return tensors | {name: np.stack([each[index] for index in sorted(each)]) for name, each in experts.items()}


def _tokenizer(folder):
    """SmolLM2's, if the folder has one."""
    if not (folder / "tokenizer.json").exists():
        return {}
    tokenizer, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    vocab, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocab, key=vocab.get),
        "tokenizer.ggml.token_type": [3 if index in special else 1 for index in range(len(vocab))],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.eos_token_id": vocab[settings["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": settings["chat_template"],
    }
