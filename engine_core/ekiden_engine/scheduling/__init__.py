"""What to compute in each step, and which KV blocks hold it. Plain objects with no tensors, sockets or clocks."""
