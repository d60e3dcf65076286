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


@triton.jit
def find_run(row_starts: tl.tensor, low: tl.tensor, high: tl.tensor, run_len: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row, first token and number of tokens. Row r's runs are numbered from start // run_len + r."""
    # The last runs go first, since they have the most positions to read.
    run = tl.load(row_starts + low) // run_len + low + tl.num_programs(0) - 1 - tl.program_id(0)
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(row_starts + middle) // run_len + middle <= run
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    start = tl.load(row_starts + low)
    token = start + (run - start // run_len - low) * run_len
    return low, token, tl.minimum(tl.load(row_starts + low + 1) - token, run_len)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    kernel[grid](*arguments, enable_fp_fusion=False, **options)
