"""The parts of `tools/gpu_check.py`. The tests run the same checks in Triton's interpreter."""
