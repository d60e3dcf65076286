"""What changes while the server runs: the weights, from a folder or a trainer, and the adapters."""
