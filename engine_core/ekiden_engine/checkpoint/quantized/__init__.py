"""Safetensors checkpoints whose matrices are quantized."""
