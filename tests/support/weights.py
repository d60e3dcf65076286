"""Random weights in each form that a format's reader can give."""

from dataclasses import dataclass

import torch

from ekiden_engine.weight import DOUBLED_FP4, WHOLE_ROW, Groups, Weight

FP8 = torch.float8_e4m3fn
UNEVEN_TABLE = (-127, -99, -80, -64, -45, -31, -20, -9, 2, 12, 27, 39, 55, 70, 91, 120)
TWO_LEVELS = ((torch.uint8, 32), (torch.float16, 256))
HALF_BY_32 = ((torch.float16, 32),)


@dataclass
class Form:
    bits: int
    scales: tuple  # Of (type, group size).
    zero: int = 0
    zero_group: int | None = None
    minimums: tuple = ()
    table: tuple | None = None
    code_type: torch.dtype = torch.uint8


FORMS = {
    "q4_k": Form(4, TWO_LEVELS, minimums=TWO_LEVELS),
    "q5_1": Form(5, HALF_BY_32, minimums=HALF_BY_32),
    "q6_k": Form(6, ((torch.int8, 16), (torch.float16, 256)), zero=32),
    "q2_k": Form(2, ((torch.uint8, 16), (torch.float16, 256)), minimums=((torch.uint8, 16), (torch.float16, 256))),
    "q8_0": Form(8, HALF_BY_32, code_type=torch.int8),
    "iq4": Form(4, HALF_BY_32, table=UNEVEN_TABLE),
    "mxfp4": Form(4, ((torch.bfloat16, 32),), table=DOUBLED_FP4),
    "nvfp4": Form(4, ((FP8, 16), (torch.float32, WHOLE_ROW)), table=DOUBLED_FP4),
    "gptq3": Form(3, ((torch.float16, 128),), zero_group=128),
    "gptq8_by_row": Form(8, ((torch.float16, WHOLE_ROW),), zero_group=WHOLE_ROW),
    "int8_by_row": Form(8, ((torch.float32, WHOLE_ROW),), code_type=torch.int8),
    "fp8_by_row": Form(8, ((torch.float32, WHOLE_ROW),), code_type=FP8),
    "fp8_by_block": Form(8, ((torch.float32, 128),), code_type=FP8),
}


def random_values(dtype, *shape):
    """Any value of a byte's type but NaN, or else numbers around 1 of either sign."""
    if dtype.itemsize > 1:
        return torch.randn(shape).to(dtype)
    values = torch.randint(256, shape, dtype=torch.uint8)
    return (values.masked_fill(values & 127 == 127, 0) if dtype == FP8 else values).view(dtype)


def random_weight(name, *shape):
    """A weight of one of `FORMS`, whose values are about 1 / sqrt(inputs). `shape` is ([experts,] outputs, inputs)."""
    form = FORMS[name]

    def groups(dtype, size):
        return Groups(random_values(dtype, *shape[:-1], -(-shape[-1] // size) if size else 1), size)

    def product(kinds, typical):
        """The last factor sets the size of the values."""
        if not kinds:
            return ()
        *first, (values, size) = (groups(*kind) for kind in kinds)
        return *first, Groups(values / (typical * 100 ** len(first) * shape[-1] ** 0.5), size)

    def below_largest_code(values):
        return values >> (8 - form.bits) if values.dtype == torch.uint8 else values

    zero = form.zero
    if form.zero_group is not None:
        zero = Groups(below_largest_code(groups(torch.uint8, form.zero_group).values), form.zero_group)
    codes = below_largest_code(random_values(form.code_type, *shape))
    scales = product(form.scales, max(form.table or [2**form.bits]) / 2)
    return Weight(codes, scales, form.bits, form.table, zero, product(form.minimums, 1))
