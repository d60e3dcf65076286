"""Write a Llama of 1.07B random weights, with SmolLM2's tokenizer, to the given folder."""

import sys

import torch
import transformers

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}

if __name__ == "__main__":
    config = transformers.AutoConfig.from_pretrained(_SMALL, **_SHAPE, **_HEADS)
    config.rope_theta = config.rope_parameters["rope_theta"]  # Where to_gguf.py looks for it.
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
    transformers.AutoTokenizer.from_pretrained(_SMALL).save_pretrained(sys.argv[1])
