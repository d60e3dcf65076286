"""Computes models: each is its equations over `Ops`, with weights that `checkpoint/` has read."""
