"""What the Triton kernels share."""

import triton
import triton.language as tl

from ekiden_engine.cache import layout

BLOCK_SIZE = tl.constexpr(layout.BLOCK_SIZE)
IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b, in a form that Triton's interpreter can run too."""
    if IS_INTERPRETED:  # The interpreter has no bfloat16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr, low_bits: tl.tensor) -> tl.tensor:
    """Round float32 results to `dtype`, or if `low_bits` is set, give the 16 bits that rounding drops.

    The self-test reads both, and so compares the float32 sums of the very binary that serves.
    """
    if dtype == tl.float32:
        results = x
    elif low_bits:
        results = x.to(tl.int32, bitcast=True).to(tl.int16).to(dtype, bitcast=True)
    else:
        results = x.to(dtype)
    return results


@triton.jit
def find_run(row_starts: tl.tensor, low: tl.tensor, high: tl.tensor, run_len: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Find this program's run: up to `run_len` consecutive tokens of one of the rows in [low, high).

    Return its row, first token and number of tokens, which is 0 or less for a spare program. Row r's runs are numbered
    from start // run_len + r.
    """
    # The last runs go first, since they have the most positions to read.
    run = tl.load(row_starts + low) // run_len + low + tl.num_programs(0) - 1 - tl.program_id(0)
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(row_starts + middle) // run_len + middle <= run
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    start = tl.load(row_starts + low)
    token = start + (run - start // run_len - low) * run_len
    return low, token, tl.minimum(tl.load(row_starts + low + 1) - token, run_len)
