"""Finds and reads a model's files. Only `weights.py` and `dummy.py`, which yield tensors, need torch."""
