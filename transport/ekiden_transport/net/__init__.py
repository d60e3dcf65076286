"""Where engines listen, and the keys by which they know who may connect."""
