"""The activation functions that a config may name and that every backend implements."""

from typing import Literal

Activation = Literal["none", "silu", "gelu", "gelu_tanh"]
