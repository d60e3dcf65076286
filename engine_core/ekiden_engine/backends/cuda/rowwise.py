"""The kernels whose program is one token: residual with norm, sums and products, and row copies.

A sum's order is fixed by the model's widths, since they alone choose a kernel's block and warps.
"""

import triton
import triton.language as tl


@triton.jit
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    eps: tl.tensor,
    update_scale: tl.tensor,
    residual_scale: tl.tensor,
    replaces_residual: tl.constexpr,
    num_groups: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Add a token's update to its residual, and write the normalised sum to `y`.

    A program is one of a token's groups, which are `width` wide.
    """
    index = tl.arange(0, block)
    inside, offsets = index < width, tl.program_id(0).to(tl.int64) * width + index
    x = tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        x = (x + tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32) * update_scale) * residual_scale
        if not replaces_residual:
            tl.store(residual + offsets, x, mask=inside)
    if weight is not None:
        if bias is not None:
            x = tl.where(inside, x - tl.sum(x) / width, 0.0)
        weights = tl.load(weight + tl.program_id(0) % num_groups * width + index, mask=inside, other=0.0)
        x = x * tl.rsqrt(tl.sum(x * x) / width + eps) * weights
        if bias is not None:
            x += tl.load(bias + index, mask=inside, other=0.0)
    if replaces_residual:
        tl.store(residual + offsets, x, mask=inside)
    tl.store(y + offsets, x.to(y.dtype.element_ty), mask=inside)


@triton.jit
def add_or_multiply(
    left: tl.tensor,
    right: tl.tensor,
    y: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
    multiplies: tl.constexpr,
    is_right_a_column: tl.constexpr,
) -> None:
    """Add or multiply two matrices, number by number, in float32."""
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, offsets = index < width, row * width + index
    x = tl.load(left + offsets, inside, 0.0).to(tl.float32)
    other = (tl.load(right + row) if is_right_a_column else tl.load(right + offsets, inside, 0.0)).to(tl.float32)
    tl.store(y + offsets, (x * other if multiplies else x + other).to(y.dtype.element_ty), inside)


@triton.jit
def mix_rows(
    x: tl.tensor, rows: tl.tensor, y: tl.tensor, width: tl.tensor, block: tl.constexpr, replaces: tl.constexpr
) -> None:
    """Copy or add row `rows[r]` of `x` to row r of `y`. A negative entry changes nothing."""
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    source = tl.load(rows + row).to(tl.int64)
    inside = (index < width) & (source >= 0)
    values = tl.load(x + source * width + index, mask=inside).to(y.dtype.element_ty)
    if not replaces:
        values += tl.load(y + row * width + index, mask=inside)
    tl.store(y + row * width + index, values, mask=inside)
