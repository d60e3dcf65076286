"""How the KV cache is laid out, which the scheduler and the kernels must agree on."""

BLOCK_SIZE = 16  # In tokens.
