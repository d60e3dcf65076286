"""The CPU backend: numba kernels with explicit LLVM vectors, run by one team of threads.

Activations are float32, weights keep the checkpoint's type and KV is float16. Nothing is compiled with fast-math, so
element-wise loops round alike in vector bodies and tails. Every sum is written out with its order.
"""
