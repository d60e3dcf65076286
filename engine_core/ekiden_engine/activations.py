"""The activation functions that every backend implements.

Two of them take a limit. `soft_cap` is limit * tanh(x / limit). `clamped_silu` is only for gated layers: with the gate
g at most the limit, and the up-projection u within it on both sides, the result is g * sigmoid(1.702 g) * (u + 1).
"""

from typing import Literal

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "sigmoid", "relu2", "soft_cap", "clamped_silu"]

CLAMPED_SILU_SLOPE = 1.702
