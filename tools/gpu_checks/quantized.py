"""Random weights in each form that the readers of quantized checkpoints give, and a checkpoint made of them."""

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import DOUBLED_FP4, WHOLE_ROW, Groups, Weight

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT8 = torch.float8_e4m3fn
Factors = tuple[tuple[torch.dtype, int], ...]  # The type and the size of each `Groups`.


class Recipe(NamedTuple):
    """A `Weight` without its tensors."""

    scales: Factors
    bits: int = 8
    codes: torch.dtype = torch.uint8
    zero: int | None = 0  # None if each group has its own.
    has_minimums: bool = False  # They are grouped as the scales are.
    table: tuple[int, ...] | None = None


def _two_levels(dtype: torch.dtype, size: int) -> Factors:
    return (dtype, size), (torch.float16, 256)


_BY_32: Factors = ((torch.float16, 32),)
FORMS = {
    "Q2_K": Recipe(_two_levels(torch.uint8, 16), 2, has_minimums=True),
    "Q3_K": Recipe(_two_levels(torch.int8, 16), 3, zero=4),
    "Q4_K": Recipe(_two_levels(torch.uint8, 32), 4, has_minimums=True),
    "Q5_K": Recipe(_two_levels(torch.uint8, 32), 5, has_minimums=True),
    "Q6_K": Recipe(_two_levels(torch.int8, 16), 6, zero=32),
    "Q4_0": Recipe(_BY_32, 4, zero=8),
    "Q4_1": Recipe(_BY_32, 4, has_minimums=True),
    "Q5_0": Recipe(_BY_32, 5, zero=16),
    "Q5_1": Recipe(_BY_32, 5, has_minimums=True),
    "Q8_0": Recipe(_BY_32, codes=torch.int8),
    "IQ4_NL": Recipe(_BY_32, 4, table=_IQ4),
    "IQ4_XS": Recipe(_two_levels(torch.int8, 32), 4, table=_IQ4),
    "MXFP4": Recipe(((torch.bfloat16, 32),), 4, table=DOUBLED_FP4),
    "NVFP4": Recipe(((_FLOAT8, 16), (torch.float32, WHOLE_ROW)), 4, table=DOUBLED_FP4),
    "AWQ": Recipe(((torch.float16, 128),), 4, zero=None),
    "GPTQ by row": Recipe(((torch.float16, WHOLE_ROW),), 8, zero=None),
    "W8A8": Recipe(((torch.float32, WHOLE_ROW),), codes=torch.int8),
    "FP8 by row": Recipe(((torch.bfloat16, WHOLE_ROW),), codes=_FLOAT8),
    "FP8 by block": Recipe(((torch.float32, 128),), codes=_FLOAT8),
    "widened": Recipe(((torch.float32, 16),), zero=128, has_minimums=True),  # As `join` leaves mixed forms.
}


def random_weight(form: str, num_outputs: int, num_inputs: int, seed: int = 0, has_values: bool = True) -> Weight:
    """A matrix whose outputs are about as large as its inputs. Without values, its tensors are meta tensors."""
    recipe, generator = FORMS[form], np.random.PCG64(seed)

    def random_bytes(size: int) -> Tensor:
        """One for each group of `size` inputs."""
        shape = num_outputs, 1 if size == WHOLE_ROW else ceil_div(num_inputs, size)
        if not has_values:
            return torch.empty(shape, dtype=torch.uint8, device="meta")
        words = generator.random_raw(ceil_div(math.prod(shape), 8))
        return torch.from_numpy(words.view(np.uint8)[: math.prod(shape)]).view(shape)

    def factors(product: float) -> tuple[Groups, ...]:
        """Each is within a quarter of its middle, which is 32 for all but the last."""
        middles = [32.0] * (len(recipe.scales) - 1)
        middles.append(product / math.prod(middles))
        return tuple(
            Groups(((0.75 + random_bytes(size) / 512) * middle).to(dtype), size)
            for (dtype, size), middle in zip(recipe.scales, middles, strict=True)
        )

    largest = (1 << recipe.bits) - 1
    codes = random_bytes(1).bitwise_and_(largest)
    if recipe.codes == _FLOAT8:
        codes.masked_fill_(codes & 127 == 127, 0)  # Those are NaN.
    spread = 100.0 if recipe.codes == _FLOAT8 else float(np.std(recipe.table or range(largest + 1)))
    scale = 1 / (spread * math.sqrt(num_inputs))
    zero: int | Groups = recipe.zero or 0
    if recipe.zero is None:
        size = recipe.scales[0][1]
        zero = Groups(largest // 2 - 1 + random_bytes(size) % 4, size)
    minimums = factors(scale * (largest / 2 - (recipe.zero or 0))) if recipe.has_minimums else ()
    return Weight(codes.view(recipe.codes), factors(scale), recipe.bits, recipe.table, zero, minimums)


class QuantizedCheckpoint(Checkpoint):
    """Makes up matrices in two forms, mixed as in a Q4_K_M file. All else, and any router, comes from `dense`."""

    def __init__(self, forms: Sequence[str], dense: Checkpoint, has_values: bool = True) -> None:
        super().__init__([])
        self._usual, self._finer = forms[0], forms[-1]
        self._dense = dense
        self._has_values = has_values

    def read(self, name: str, *shape: int) -> Tensor:
        return self._dense.read(name, *shape)

    def matrix(self, name: str, num_outputs: int, num_inputs: int) -> Weight:
        module = name.split(".")[-2]
        if module in ("gate", "router"):
            return self._dense.matrix(name, num_outputs, num_inputs)
        form = self._finer if module in ("v_proj", "down_proj", "lm_head") else self._usual
        return random_weight(form, num_outputs, num_inputs, zlib.crc32(name.encode()), self._has_values)
