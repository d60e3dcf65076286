"""What the keys and tensors of each GGUF architecture stand for in transformers."""
