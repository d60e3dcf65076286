"""The kernel that adds up terms in order: those of a tensor-parallel sum, or of an adapter's Ax."""

import triton
import triton.language as tl


@triton.jit
def add_parts(
    parts: tl.tensor, total: tl.tensor, length: tl.tensor, num_parts: tl.constexpr, block: tl.constexpr
) -> None:
    """Add the rows of `parts` in float32, from the first to the last. A program takes `block` columns."""
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside, sources = index < length, parts + index
    sums = tl.load(sources, inside, 0.0).to(tl.float32)
    for _ in tl.static_range(num_parts - 1):
        sources += length
        sums += tl.load(sources, inside, 0.0).to(tl.float32)
    tl.store(total + index, sums.to(total.dtype.element_ty), inside)
