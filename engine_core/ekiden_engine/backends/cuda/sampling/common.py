"""What the plain and the split sampler share."""

import triton
import triton.language as tl

from ekiden_engine.backends import ops

LEAST_COLDNESS = tl.constexpr(1e-30)  # At 0, a token that is ruled out would weigh NaN.
_NO_TOKEN = tl.constexpr(2**31 - 1)
_STRIDE = tl.constexpr(ops.NOISE_STRIDE)
(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2), (_SHIFT_3, _) = (map(tl.constexpr, each) for each in ops.NOISE_ROUNDS)


@triton.jit
def load_logits(row: tl.tensor, index: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    return tl.load(row + index, index < vocab_size, -float("inf"))


@triton.jit
def first_largest(values: tl.tensor, token_ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the lowest token id that has it."""
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, token_ids, _NO_TOKEN))


@triton.jit
def exponential_noise(key: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    """-log(1 - u) for each token, where `u` is the hash that `Sampling` describes."""
    bits = key.to(tl.uint64, bitcast=True) + token_ids.to(tl.uint64) * tl.full((), _STRIDE, tl.uint64)
    bits = (bits ^ (bits >> _SHIFT_1)) * tl.full((), _FACTOR_1, tl.uint64)
    bits = (bits ^ (bits >> _SHIFT_2)) * tl.full((), _FACTOR_2, tl.uint64)
    uniform = (((bits ^ (bits >> _SHIFT_3)) >> 12).to(tl.float32) + 0.5) * 2.0**-52
    # Winners have small noise, where the logarithm would lose its digits and the series does not.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(tl.maximum(1 - uniform, 2.0**-25)))


@triton.jit
def nan_as_infinity(logits: tl.tensor) -> tl.tensor:
    """A maximum would skip a NaN, which must instead make the draw fail."""
    return tl.where(logits == logits, logits, float("inf"))
