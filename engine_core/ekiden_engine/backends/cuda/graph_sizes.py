"""Which steps with prefills get a CUDA graph."""

from ekiden_engine.backends.batch import StepSize
from ekiden_engine.backends.cuda.tiles import LEAST_ROWS

_DECODE_COUNTS = 16, 64, 128
_MOST_PREFILLS = 8  # Attention launches programs for an empty row too.
_MOST_TOKENS = 384  # A longer step keeps the GPU busy for as long as the host takes to launch it.


def mixed_sizes(max_rows: int, max_tokens: int) -> list[StepSize]:
    """Up to 15 sizes, the cheapest first. They are a matmul tile apart, so a step gets under 128 tokens of padding."""
    decode_counts = sorted({min(count, max_rows) for count in _DECODE_COUNTS})
    return [
        StepSize(num_decodes, num_decodes + _MOST_PREFILLS, num_tokens)
        for num_tokens in range(LEAST_ROWS, min(_MOST_TOKENS, max_tokens) + 1, LEAST_ROWS)
        for num_decodes in decode_counts
        if num_decodes + _MOST_PREFILLS <= num_tokens
    ]
