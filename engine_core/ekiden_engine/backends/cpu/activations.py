"""The activation functions, on vectors."""

import math

from ekiden_engine.backends.cpu.compiler import helper
from ekiden_engine.backends.cpu.vectors import Vector, exp_nonpositive, fma, maximum, splat, where_at_least

NONE, SILU, GELU, GELU_TANH = range(4)
CODES = {"none": NONE, "silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH}

_TANH_SCALE = 2 * math.sqrt(2 / math.pi)


@helper
def _times_sigmoid(x: Vector, z: Vector) -> Vector:
    """x * sigmoid(z), computed from e**-|z| so that nothing overflows."""
    zero, one = splat(0), splat(1)
    decay = exp_nonpositive(zero - maximum(z, zero - z))
    return x * where_at_least(z, zero, one, decay) / (one + decay)


@helper
def _gelu(x: Vector) -> Vector:
    """GELU without the tanh approximation.

    The normal distribution's tail is Abramowitz and Stegun's formula 7.1.26, which is within 1e-7.
    """
    zero, one = splat(0), splat(1)
    t = one / fma(maximum(x, zero - x), splat(0.3275911 / math.sqrt(2)), one)
    series = fma(fma(t, splat(1.061405429), splat(-1.453152027)), t, splat(1.421413741))
    series = fma(fma(series, t, splat(-0.284496736)), t, splat(0.254829592))
    tail = series * t * splat(0.5) * exp_nonpositive(x * x * splat(-0.5))
    return x * where_at_least(x, zero, one - tail, tail)


@helper
def activate(x: Vector, code: int) -> Vector:
    """Apply the activation that `code` names. It must not be NONE, which would be taken for SILU."""
    if code == GELU:
        return _gelu(x)
    if code == GELU_TANH:
        return _times_sigmoid(x, x * fma(x * x, splat(0.044715 * _TANH_SCALE), splat(_TANH_SCALE)))
    return _times_sigmoid(x, x)
