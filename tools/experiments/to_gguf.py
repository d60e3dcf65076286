"""Write a SmolLM2 checkpoint as GGUF, so llama.cpp can serve the same weights.

    to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct out.gguf

Needs gguf, torch, safetensors and huggingface_hub. The output is F16;
`llama-quantize out.gguf q8.gguf Q8_0` makes the 8-bit peer.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file


def interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Reorder rows from split-half to adjacent-pair rotary layout."""
    rows, cols = weight.shape
    return weight.view(heads, 2, rows // heads // 2, cols).transpose(1, 2).reshape(rows, cols)


def add_tokenizer(out: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocab, key=vocab.get))
    kinds = gguf.TokenType
    out.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(vocab))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(out)
    out.add_add_bos_token(False)


def main(model: str, path: str) -> None:
    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns))
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_vocab_size(config["vocab_size"])
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    add_tokenizer(out, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name:
            weight = interleave_rotary(weight, heads)
        if "k_proj" in name:
            weight = interleave_rotary(weight, kv_heads)
        dtype = torch.float16 if weight.dim() == 2 else torch.float32
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.to(dtype).numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
