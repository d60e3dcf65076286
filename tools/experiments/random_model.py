"""Write a model of random weights, with SmolLM2's tokenizer, to the folder named after its shape."""

import sys

import torch
import transformers

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _llama_1b() -> transformers.PreTrainedConfig:
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    config: transformers.PreTrainedConfig = transformers.AutoConfig.from_pretrained(_SMALL, **shape, **heads)
    config.rope_theta = config.rope_parameters["rope_theta"]  # Where to_gguf.py looks for it.
    return config


def _qwen3_5_small() -> transformers.PreTrainedConfig:
    """0.75B parameters, a third of them in the table of 248,320 tokens."""
    shape = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    rest = {"max_position_embeddings": 262144, "rope_parameters": rope, "eos_token_id": 2}
    return transformers.AutoConfig.for_model("qwen3_5_text", **shape, **heads, **rest)


if __name__ == "__main__":
    name = sys.argv[1]
    config = {"1B": _llama_1b, "qwen3.5": _qwen3_5_small}[name]()
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(name)
    transformers.AutoTokenizer.from_pretrained(_SMALL).save_pretrained(name)
