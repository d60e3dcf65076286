"""The CPU backend: numba kernels with explicit LLVM vectors, run by one team of threads.

Activations and sums are float32, and weights keep the checkpoint's type. `packing.Arithmetic` says what a matmul's
inputs are rounded to. Nothing is compiled with fast-math, so element-wise loops round alike in vector bodies and tails.
Every sum is written out with its order, which is the same for any width of vector.
"""
