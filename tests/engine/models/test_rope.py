"""The table of rotary angles."""

from decimal import Decimal

import numpy as np
import pytest

from ekiden_engine.checkpoint.rope_config import RopeConfig
from ekiden_engine.models.rope import rope_table


@pytest.mark.parametrize(("theta", "dim"), [(10_000, 48), (10_000, 96), (1_000_000, 128)])
def test_the_powers_are_rounded_correctly_so_that_every_cpu_has_the_same_angles(theta, dim):
    """For each of these, torch's float32 power has another last bit on some CPU."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    powers = np.float32([Decimal(theta) ** Decimal(each) for each in exponents.tolist()])
    angles = np.outer(np.arange(50, dtype=np.float32), 1 / powers).astype(np.float64)
    table = rope_table(RopeConfig("default", 50, rope_theta=theta), dim, 50)
    assert np.array_equal(table[:, dim // 2 :], np.sin(angles).astype(np.float32))
