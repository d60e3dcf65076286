"""The recurrence of DeltaNet and Mamba-2: one program takes one head through one run, with its matrix in registers.

Replayed and fresh tokens go through the same loop body of the same binary, and the matrix is stored in float32. So a
token's bits do not depend on where its run starts.

A page is the [key_dim, value_dim] matrix, the log as a ring of LOG_LEN entries, and the matrix's position. An entry is
the query and the key interleaved, the value, and the two gates.
"""

import triton
import triton.language as tl

from ekiden_engine.backends.cuda.common import narrow
from ekiden_engine.cache import specs
from ekiden_engine.rounding import round_up

LARGEST_MATRIX = 1 << 14  # With each side padded to a power of two. A larger one would not stay in registers.
_LOG_LEN, _MAX_LAG = tl.constexpr(specs.LOG_LEN), tl.constexpr(specs.MAX_LAG)
assert specs.MAX_TAPS == 4, "the kernel has a variable for each tap"


def page_bytes(spec: specs.StateSpec) -> int:
    return round_up(spec.page_bytes, 64)


@triton.jit
def _input(at: tl.tensor, run: tl.tuple, channels: tl.tuple) -> tl.tensor:
    """Some channels of the input at a position: the log's before the run, and 0 before the sequence or after the run.

    `channels` has their places in a row of `x`, their places in an entry of the log, and their mask.
    """
    x, x_width, log, log_width, start, end = run
    in_x, in_log, inside = channels
    logged, fresh = (
        log + tl.cast(at, tl.int32) % _LOG_LEN * log_width + in_log,
        x + tl.cast(at - start, tl.int64) * x_width + in_x,
    )
    return tl.load(tl.where(at < start, logged, fresh), inside & (at >= 0) & (at < end), 0.0)


@triton.jit
def _recall(first: tl.tensor, run: tl.tuple, channels: tl.tuple) -> tuple[tl.tensor, ...]:
    """The inputs that the convolution sees at position `first`, oldest first."""
    return (
        _input(first - 3, run, channels),
        _input(first - 2, run, channels),
        _input(first - 1, run, channels),
        _input(first, run, channels),
    )


@triton.jit
def _load_taps(
    taps: tl.tensor, tap_bias: tl.tensor, num_channels: tl.constexpr, channels: tl.tuple
) -> tuple[tl.tensor, ...]:
    """The convolution's four weights for some channels, and then its bias."""
    index, _, inside = channels
    return (
        tl.load(taps + index, inside, 0.0),
        tl.load(taps + num_channels + index, inside, 0.0),
        tl.load(taps + 2 * num_channels + index, inside, 0.0),
        tl.load(taps + 3 * num_channels + index, inside, 0.0),
        tl.load(tap_bias + index, inside, 0.0),
    )


@triton.jit
def _convolve(seen: tl.tuple, taps: tl.tuple) -> tl.tensor:
    """The convolution, from its bias and oldest position on, and then SiLU."""
    total = taps[4]
    for tap in tl.static_range(4):
        total = tl.fma(seen[tap].to(tl.float32), taps[tap], total)
    return total * tl.sigmoid(total)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding 1 would drop most of a tiny number's bits, so the logarithm's series takes over.
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - 0.5 * small), tl.log(1 + small))


@triton.jit
def _add_outer(matrix: tl.tensor, key: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.fma(tl.broadcast_to(key[:, None], matrix.shape), tl.broadcast_to(value[None, :], matrix.shape), matrix)


@triton.jit
def _write_log(at: tl.tensor, run: tl.tuple, channels: tl.tuple) -> None:
    _, _, log, log_width, _, _ = run
    _, in_log, inside = channels
    tl.store(log + tl.cast(at, tl.int32) % _LOG_LEN * log_width + in_log, _input(at, run, channels), inside)


@triton.jit(do_not_specialize=["pages_per_block", "first_page", "low_bits"])
def recur(
    x: tl.tensor,
    y: tl.tensor,
    pages: tl.tensor,
    block_stride: tl.tensor,
    pages_per_block: tl.tensor,
    first_page: tl.tensor,
    block_ids: tl.tensor,
    state_starts: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    run_ends: tl.tensor,
    settled: tl.tensor,
    taps: tl.tensor,
    tap_bias: tl.tensor,
    decay_rates: tl.tensor,
    step_bias: tl.tensor,
    skips: tl.tensor,
    low_bits: tl.tensor,
    x_width: tl.constexpr,
    page_words: tl.constexpr,
    num_heads: tl.constexpr,
    num_key_heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    block_keys: tl.constexpr,
    block_values: tl.constexpr,
) -> None:
    """Do what `Ops.recur` says. The grid is (rows, heads), and `pages` is float32."""
    row, head = tl.program_id(0), tl.program_id(1)
    key_dims, value_dims = tl.arange(0, block_keys), tl.arange(0, block_values)
    is_key, is_value = key_dims < key_dim, value_dims < value_dim
    token = tl.load(row_starts + row)
    start, length = tl.load(positions + token), tl.load(run_ends + row) - token
    outputs = y + (token.to(tl.int64) * num_heads + head) * value_dim + value_dims
    if length <= 0:
        tl.store(outputs, tl.zeros((block_values,), tl.float32).to(y.dtype.element_ty), is_value & (start < 0))
        return

    number = first_page + head
    block = tl.load(block_ids + tl.load(state_starts + row) + number // pages_per_block)
    page = pages + block.to(tl.int64) * block_stride + number % pages_per_block * page_words
    log_width: tl.constexpr = 2 * key_dim + value_dim + 2
    log = (page + key_dim * value_dim).to(tl.pointer_type(x.dtype.element_ty))
    header = (page + key_dim * value_dim + _LOG_LEN * log_width // 2).to(tl.pointer_type(tl.int32))
    end = start + length
    run = x + token.to(tl.int64) * x_width, x_width, log, log_width, start, end

    keys_width: tl.constexpr = num_key_heads * key_dim
    num_channels: tl.constexpr = 2 * keys_width + num_heads * value_dim
    two, first_key = tl.arange(0, 2)[None, :], head // (num_heads // num_key_heads) * key_dim
    qk = two * keys_width + first_key + key_dims[:, None], 2 * key_dims[:, None] + two, is_key[:, None]
    values = 2 * keys_width + head * value_dim + value_dims, 2 * key_dim + value_dims, is_value
    steps = num_channels + head, log_width - 2, True
    strengths = num_channels + num_heads + head, log_width - 1, skips is None
    qk_taps, value_taps = _load_taps(taps, tap_bias, num_channels, qk), _load_taps(taps, tap_bias, num_channels, values)
    decay_rate, own_step_bias = tl.load(decay_rates + head), tl.load(step_bias + head)
    skip = 0.0 if skips is None else tl.load(skips + head)

    first = tl.minimum(start, tl.maximum(tl.load(header), tl.maximum(start - _MAX_LAG, 0)))
    stored_at = tl.maximum(first, tl.load(settled + row))
    cells, is_cell = page + key_dims[:, None] * value_dim + value_dims[None, :], is_key[:, None] & is_value[None, :]
    matrix = tl.where(first > 0, tl.load(cells, is_cell, 0.0), 0.0)  # The load need not wait for the position.
    seen_qk, seen_values = _recall(first, run, qk), _recall(first, run, values)
    gates = _input(first, run, steps), _input(first, run, strengths)
    tl.debug_barrier()  # Several threads may read one cell, and the first to finish would overwrite it.

    for at in range(first, end):
        # The next inputs are on their way while this token is worked out.
        next_qk, next_values = _input(at + 1, run, qk), _input(at + 1, run, values)
        next_gates = _input(at + 1, run, steps), _input(at + 1, run, strengths)
        if at == stored_at:
            tl.store(cells, matrix, is_cell)
            tl.store(header, at)
        both, value = _convolve(seen_qk, qk_taps), _convolve(seen_values, value_taps)
        step = _softplus(gates[0].to(tl.float32) + own_step_bias)
        matrix *= tl.exp(-decay_rate * step)
        if skips is None:
            query, key = tl.split(both * tl.rsqrt(tl.sum(both * both, 0) + 1e-6)[None, :])
            strength = tl.sigmoid(gates[1].to(tl.float32))
            matrix = _add_outer(matrix, key, strength * (value - tl.sum(key[:, None] * matrix, 0)))
            output = tl.sum(query[:, None] * matrix, 0) * key_dim**-0.5
        else:
            query, key = tl.split(both)
            matrix = _add_outer(matrix, key, step * value)
            output = tl.sum(query[:, None] * matrix, 0) + skip * value
        own = outputs + tl.cast(at - start, tl.int64) * (num_heads * value_dim)
        tl.store(own, narrow(output, y.dtype.element_ty, low_bits), is_value & (at >= start))
        seen_qk = seen_qk[1], seen_qk[2], seen_qk[3], next_qk
        seen_values = seen_values[1], seen_values[2], seen_values[3], next_values
        gates = next_gates

    tl.debug_barrier()  # Every thread has read the entries that are now overwritten.
    for at in range(tl.maximum(start, end - _LOG_LEN), end):
        _write_log(at, run, qk)
        _write_log(at, run, values)
        _write_log(at, run, steps)
        _write_log(at, run, strengths)
