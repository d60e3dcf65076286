"""GGUF, llama.cpp's format: one file, or a few, with a model's settings, tokenizer and tensors."""
