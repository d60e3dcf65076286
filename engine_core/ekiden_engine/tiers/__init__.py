"""Keeps KV beyond the pool: in host memory and on disk, where other engines and later ones find it."""
