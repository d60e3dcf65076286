"""The activation functions, on vectors."""

import math
from typing import get_args

from ekiden_engine.activations import CLAMPED_SILU_SLOPE, Activation
from ekiden_engine.backends.cpu.compiler import helper
from ekiden_engine.backends.cpu.vectors import Vector, exp_nonpositive, fma, maximum, splat, where_at_least

CODES = {name: code for code, name in enumerate(get_args(Activation))}
NONE, CLAMPED_SILU = CODES["none"], CODES["clamped_silu"]
_GELU, _GELU_TANH, _SIGMOID = CODES["gelu"], CODES["gelu_tanh"], CODES["sigmoid"]
_RELU2, _SOFT_CAP = CODES["relu2"], CODES["soft_cap"]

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
def sigmoid(x: Vector) -> Vector:
    return _times_sigmoid(splat(1), x)


@helper
def silu(x: Vector) -> Vector:
    return _times_sigmoid(x, x)


@helper
def clamp(x: Vector, low: float, high: float) -> Vector:
    return where_at_least(x, splat(high), splat(high), maximum(splat(low), x))


@helper
def activate(x: Vector, code: int, limit: float) -> Vector:
    """Apply the activation that `code` names. It must not be NONE, which would be taken for SILU."""
    if code == _GELU:
        return _gelu(x)
    if code == _RELU2:
        return maximum(splat(0), x) * x
    factor, z = x, x
    if code == _GELU_TANH:
        z = x * fma(x * x, splat(0.044715 * _TANH_SCALE), splat(_TANH_SCALE))
    elif code == _SIGMOID:
        factor = splat(1)
    elif code == _SOFT_CAP:  # tanh(t) is 2 sigmoid(2t) - 1.
        factor, z = splat(2 * limit), x * splat(2 / limit)
    elif code == CLAMPED_SILU:
        factor = clamp(x, -math.inf, limit)
        z = factor * splat(CLAMPED_SILU_SLOPE)
    y = _times_sigmoid(factor, z)
    return y - splat(limit) if code == _SOFT_CAP else y
