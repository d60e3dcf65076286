"""Paged grouped-query flash attention, with the same bits in a prefill, a verification and a decode.

A query's softmax runs over tiles of absolute positions, and starts afresh at each SEGMENT. The segments are folded from
left to right: by `prefill.py` as it goes, or by `decode.py` in a second pass, after many programs have shared them out.
Both do their arithmetic with `softmax.py`. A tile or segment that a query cannot see leaves its sums exactly as they
were, so its neighbours change nothing.

The cache is [KV heads, blocks, BLOCK_SIZE, keys then values], or has only keys if the values are latent in them. Only
positions that some query of the program can see are read, since the others may have no block, or hold NaN.
"""
