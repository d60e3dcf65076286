"""Lets a kernel start while the one before it is still running, which CUDA calls programmatic dependent launch.

A decode step is hundreds of short kernels. Started early, each hides its launch, and a matmul can fetch its first
weights while the bus would be idle. The rule that keeps this free of races: every program of such a kernel calls
`wait_for_inputs` before it loads or stores anything. Each kernel then ends only after all those before it have.

In a kernel that is launched without `launch_pdl`, the waiting does nothing.
"""

import triton
import triton.language as tl
from triton.language import target_info

from ekiden_engine.backends.cuda.common import IS_INTERPRETED


def is_available(capability: int) -> bool:
    """Later GPUs than Hopper have the instructions too, but have not been tried for races."""
    return capability == 90 and not IS_INTERPRETED.value


@triton.constexpr_function
def _is_supported() -> bool:
    return not IS_INTERPRETED.value and target_info.current_target().arch == 90


@triton.jit
def let_next_start() -> None:
    """Once each program has called this or ended, the next kernel may start, as far as its own `wait_for_inputs`."""
    if _is_supported():
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_inputs() -> None:
    """Wait until the kernel before has ended, and its results can be seen."""
    if _is_supported():
        tl.extra.cuda.gdc_wait()


@triton.jit
def begin() -> None:
    """The first line of a short kernel: the next one need not wait to start."""
    let_next_start()
    wait_for_inputs()


@triton.jit
def prefetch(first: tl.tensor, stride: tl.tensor, count: tl.tensor, num_bytes: tl.constexpr) -> None:
    """Ask for `count` runs of `num_bytes` to be brought into L2. It reads no value, so it may come before the wait."""
    if _is_supported():
        runs = tl.arange(0, tl.extra.cuda.num_threads())
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r,r",
            [first + runs * stride, tl.full(runs.shape, num_bytes, tl.int32), count - runs],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
