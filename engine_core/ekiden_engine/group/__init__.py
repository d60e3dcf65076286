"""Tensor parallelism. Rank 0 is the engine; the other ranks only repeat its forward passes and move their KV."""
