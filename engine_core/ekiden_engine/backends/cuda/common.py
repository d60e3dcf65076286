"""What the Triton kernels share."""

import triton
import triton.language as tl

from ekiden_engine.cache import layout

BLOCK_SIZE = tl.constexpr(layout.BLOCK_SIZE)
_IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b, in a form that Triton's interpreter can run too."""
    if _IS_INTERPRETED:  # The interpreter has no bfloat16 arithmetic.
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
