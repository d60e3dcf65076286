"""The kernels whose program is one token: residual with norm, rotary with the KV write, and row copies.

A sum's order is fixed by the model's widths, since they alone choose a kernel's block and warps.
"""

import triton
import triton.language as tl

from ekiden_engine.backends.cuda.common import BLOCK_SIZE


@triton.jit
def add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    eps: tl.tensor,
    replaces_residual: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Add a token's update to its residual, and write the normalised sum to `y`."""
    index = tl.arange(0, block)
    inside, offsets = index < width, tl.program_id(0).to(tl.int64) * width + index
    x = tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
        if not replaces_residual:
            tl.store(residual + offsets, x, mask=inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(weight + index, mask=inside, other=0.0)
    if bias is not None:
        normed += tl.load(bias + index, mask=inside, other=0.0)
    if replaces_residual:
        tl.store(residual + offsets, normed, mask=inside)
    tl.store(y + offsets, normed.to(y.dtype.element_ty), mask=inside)


@triton.jit
def _saturated(x: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """Clamp to the finite range. An infinity in the cache would reach even the rows that give it no weight."""
    return tl.maximum(tl.minimum(x, largest), -largest)


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    kv_head_stride: tl.int64,
    rope: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    token_rows: tl.tensor,
    table_starts: tl.tensor,
    block_ids: tl.tensor,
    num_query: tl.constexpr,
    num_kv: tl.constexpr,
    dim: tl.constexpr,
    block_heads: tl.constexpr,
    block_half: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    """Normalise and rotate queries and keys. Write the queries to `queries`, and the keys and values to the cache.

    A program takes `block_heads` of one token's heads, which run on from queries to keys to values.
    """
    token, half = tl.program_id(0).to(tl.int64), dim // 2
    head, index = (
        (tl.program_id(1) * block_heads + tl.arange(0, block_heads))[:, None],
        tl.arange(0, block_half)[None, :],
    )
    in_half, is_query, is_value = index < half, head < num_query, head >= num_query + num_kv
    inside = in_half & (head < num_query + 2 * num_kv)
    sources = qkv + (token * (num_query + 2 * num_kv) + head) * dim + index
    given_low = tl.load(sources, mask=inside, other=0.0).to(tl.float32)
    given_high = tl.load(sources + half, mask=inside, other=0.0).to(tl.float32)

    low, high = given_low, given_high
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / dim + eps)[:, None]
        for_queries, for_keys = query_norm + index, key_norm + index
        low *= scale * tl.where(is_query, tl.load(for_queries, in_half, 0.0), tl.load(for_keys, in_half, 0.0))
        high *= scale * tl.where(
            is_query, tl.load(for_queries + half, in_half, 0.0), tl.load(for_keys + half, in_half, 0.0)
        )
    position = tl.load(positions + token)
    is_real, position = position >= 0, tl.maximum(position, 0)
    cos = tl.load(rope + position * dim + index, mask=in_half, other=0.0)
    sin = tl.load(rope + position * dim + half + index, mask=in_half, other=0.0)
    new_low = _saturated(tl.where(is_value, given_low, low * cos - high * sin), largest).to(kv.dtype.element_ty)
    new_high = _saturated(tl.where(is_value, given_high, high * cos + low * sin), largest).to(kv.dtype.element_ty)

    targets = queries + (token * num_query + head) * dim + index
    tl.store(targets, new_low, mask=inside & is_query)
    tl.store(targets + half, new_high, mask=inside & is_query)
    table = block_ids + tl.load(table_starts + tl.load(token_rows + token))
    slot = (
        tl.load(table + position // BLOCK_SIZE, mask=is_real, other=0).to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
    )
    kv_head = tl.where(is_value, head - num_query - num_kv, head - num_query).to(tl.int64)
    slots = kv + kv_head * kv_head_stride + slot * 2 * dim + is_value.to(tl.int32) * dim + index
    is_cached = inside & (head >= num_query) & is_real
    tl.store(slots, new_low, mask=is_cached)
    tl.store(slots + half, new_high, mask=is_cached)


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
