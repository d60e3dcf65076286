"""The accounting of the KV cache, in block ids. It holds no tensors."""
