"""Tensor parallelism. Rank 0 is the engine; the other ranks only compute their shares with it, and move their KV."""
