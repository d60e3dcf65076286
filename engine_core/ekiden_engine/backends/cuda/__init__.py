"""The GPU backend: Triton kernels on 16-bit activations and KV, with float32 sums, residual and logits.

Weights have 16 bits too, or stay quantized: `packing.py` lays them out, and `expansion.py` reads them.

Kernels are compiled with no contraction of multiplies and adds, so that one expression rounds alike in every variant.
`self_test/` confirms that on the GPU at hand.
Integers that change from step to step are not specialised on, so that serving compiles nothing.
"""
