"""What the Triton kernels share."""

from typing import Any

import triton
import triton.language as tl

from ekiden_engine import config

BLOCK_SIZE = tl.constexpr(config.BLOCK_SIZE)
_IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED:  # It has no bfloat16 arithmetic.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    kernel[grid](*arguments, enable_fp_fusion=False, **options)
