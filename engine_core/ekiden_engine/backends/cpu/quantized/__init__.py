"""Quantized weights on the CPU. They stay packed, and each kernel is compiled for the `Layout` that it reads.

There are two kinds of arithmetic. In float32, weights are expanded a few at a time, and summed as dense ones are. In
int8, each token's inputs are rounded in runs of 32. A run's products are an exact integer, and the runs are added in
order by one formula, so the bits depend on neither the batch nor the CPU.
"""
