"""The kernel before attention: it normalises and rotates a token's heads, and writes its keys and values to the cache.

A head is read in up to three pieces: the first dimension of each pair, the second, and those that are in no pair.
"""

import triton
import triton.language as tl

from ekiden_engine.backends.cuda.common import BLOCK_SIZE

_QUERY, _KEY, _VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _weighed(
    x: tl.tensor, index: tl.tensor, inside: tl.tensor, is_own: tl.tensor, scale: tl.tensor, norm: tl.tensor
) -> tl.tensor:
    if norm is not None:
        x = tl.where(is_own, x * (scale * tl.load(norm + index, inside & is_own, 0.0)), x)
    return x


@triton.jit
def _normalized(
    x: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    kinds: tl.tensor,
    scale: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
) -> tl.tensor:
    """Scale and weigh a piece of those heads whose kind has a norm."""
    x = _weighed(x, index, inside, kinds == _QUERY, scale, query_norm)
    x = _weighed(x, index, inside, kinds == _KEY, scale, key_norm)
    return _weighed(x, index, inside, kinds == _VALUE, scale, value_norm)


@triton.jit
def _store(targets: tl.tensor, x: tl.tensor, factors: tl.tensor, mask: tl.tensor, largest: tl.constexpr) -> None:
    """Clamp to the finite range. An infinity in the cache would reach even the rows that give it no weight."""
    tl.store(targets, tl.maximum(tl.minimum(x * factors, largest), -largest).to(targets.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["table_stride", "table_offset"])
def rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    kv_head_stride: tl.int64,
    kv_block_stride: tl.tensor,
    table_starts: tl.tensor,
    table_stride: tl.tensor,
    table_offset: tl.tensor,
    block_ids: tl.tensor,
    positions: tl.tensor,
    token_rows: tl.tensor,
    rope: tl.tensor,
    query_scales: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    eps: tl.tensor,
    num_query: tl.constexpr,
    num_keys: tl.constexpr,
    num_values: tl.constexpr,
    dim: tl.constexpr,
    num_pairs: tl.constexpr,
    first: tl.constexpr,
    gap: tl.constexpr,
    block_heads: tl.constexpr,
    block_pairs: tl.constexpr,
    block_dim: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    """Do what a `Rotation` says. Write the queries to `queries`, and any keys and values to the cache.

    A program takes `block_heads` of one token's heads, which run on from queries to keys to values.
    """
    num_heads: tl.constexpr = num_query + num_keys + num_values
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * block_heads + tl.arange(0, block_heads))[:, None]
    kinds = tl.where(head < num_query, _QUERY, tl.where(head < num_query + num_keys, _KEY, _VALUE))
    is_head, sources = head < num_heads, qkv + (token * num_heads + head) * dim
    position = tl.load(positions + token)
    is_real, position = position >= 0, tl.maximum(position, 0)

    targets, is_stored = queries + (token * num_query + head) * dim, is_head
    if kv is not None:
        place = tl.load(table_starts + tl.load(token_rows + token)) + position // BLOCK_SIZE * table_stride
        block = tl.load(block_ids + (place + table_offset), mask=is_real, other=0).to(tl.int64)
        slot = kv + block * kv_block_stride + position % BLOCK_SIZE * (2 * dim if num_values else dim)
        kv_head = tl.where(kinds == _VALUE, head - num_query - num_keys, head - num_query).to(tl.int64)
        targets = tl.where(kinds == _QUERY, targets, slot + kv_head * kv_head_stride + (kinds == _VALUE) * dim)
        is_stored &= (kinds == _QUERY) | is_real
    factors = 1.0 if query_scales is None else tl.where(kinds == _QUERY, tl.load(query_scales + position), 1.0)

    squares = tl.zeros((block_heads,), tl.float32)
    if num_pairs > 0:
        pairs = tl.arange(0, block_pairs)[None, :]
        is_pair, lows, highs = pairs < num_pairs, first + pairs, first + gap + pairs
        low = tl.load(sources + lows, is_head & is_pair, 0.0).to(tl.float32)
        high = tl.load(sources + highs, is_head & is_pair, 0.0).to(tl.float32)
        squares += tl.sum(low * low + high * high, 1)
    if 2 * num_pairs < dim:
        dims = tl.arange(0, block_dim)[None, :]
        is_low = (dims >= first) & (dims < first + num_pairs)
        is_high = (dims >= first + gap) & (dims < first + gap + num_pairs)
        is_rest = (dims < dim) & ~is_low & ~is_high
        rest = tl.load(sources + dims, is_head & is_rest, 0.0).to(tl.float32)
        squares += tl.sum(rest * rest, 1)
    scale = tl.rsqrt(squares / dim + eps)[:, None]

    if num_pairs > 0:
        low = _normalized(low, lows, is_pair, kinds, scale, query_norm, key_norm, value_norm)
        high = _normalized(high, highs, is_pair, kinds, scale, query_norm, key_norm, value_norm)
        angles = rope + position * (2 * num_pairs) + pairs
        cos, sin = tl.load(angles, is_pair, 0.0), tl.load(angles + num_pairs, is_pair, 0.0)
        new_low = tl.where(kinds == _VALUE, low, low * cos - high * sin)
        new_high = tl.where(kinds == _VALUE, high, high * cos + low * sin)
        _store(targets + lows, new_low, factors, is_stored & is_pair, largest)
        _store(targets + highs, new_high, factors, is_stored & is_pair, largest)
    if 2 * num_pairs < dim:
        rest = _normalized(rest, dims, is_rest, kinds, scale, query_norm, key_norm, value_norm)
        _store(targets + dims, rest, factors, is_stored & is_rest, largest)
