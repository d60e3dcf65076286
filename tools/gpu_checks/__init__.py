"""The groups of `tools/gpu_check.py`, and what they share. The tests run them in Triton's interpreter."""
