"""The kernels that choose tokens and report logprobs. `cuda/sampler.py` launches them.

The split sampler takes two launches. In the first, many programs read the vocabulary once, and summarise each group of
consecutive tokens. In the second, one program for each choice reads the summaries, and goes back to the logits only for
the groups that can still matter. No program reads what another of the same launch writes, so there are no atomics.

The plain sampler is its fallback. There, one program reads a choice's whole vocabulary, many times over.
"""
