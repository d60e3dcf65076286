"""How a quantized weight lies in memory, and the packing that puts it there.

A panel of outputs is a row of blocks, each for `block_inputs` inputs. A block has its fields, such as scales, each as
[groups, PANEL], and then the codes of each run of 32 inputs.

A run's codes are 16 vectors. Vector 2 * step + half has, in each lane, four consecutive inputs of one output, a byte
for each. Codes of under 8 bits are cut into planes of 4, 2 and 1 bits, and the vectors of a plane share their bytes:
with 4 bits, vector 0 is in the low nibbles and vector 1 in the high ones.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from numba import types
from numba.extending import models, register_model
from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.cpu.instructions import number_bias
from ekiden_engine.backends.cpu.target import LANES, PANEL
from ekiden_engine.backends.cpu.vectors import I8
from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import LARGEST_GROUP, WHOLE_ROW, Groups, Weight

RUN = 32
STEP = 4  # The inputs in a lane.
VECTOR_BYTES = STEP * LANES
VECTORS_PER_RUN = RUN * PANEL // VECTOR_BYTES
_CODES_PACKED_AT_ONCE = 1 << 21  # Their copies then stay in the cache.


class Field(NamedTuple):
    """An array in each block, with a number for each output and group."""

    role: str  # "scale", "zero" or "minimum", as in `Weight`.
    dtype: torch.dtype
    group: int


class Layout(NamedTuple):
    """All that a kernel needs to know of a packed weight, but its shape.

    A value is `scale * (number - zero) - minimum`. Its zero is `zero`, plus that field if there is one.
    """

    bits: int
    lowest: int  # The range of the numbers.
    highest: int
    zero: int
    fields: tuple[Field, ...]
    table: tuple[int, ...] | None = None  # The number of each code.
    is_fp8: bool = False

    @property
    def block_inputs(self) -> int:
        return max([RUN, *(field.group for field in self.fields)])

    @property
    def group(self) -> int:
        """The inputs within a run that share all of their fields."""
        return min([RUN, *(field.group for field in self.fields)])

    @property
    def planes(self) -> list[int]:
        """The width of each plane, from the code's lowest bits up."""
        return [width for width in (8, 4, 2, 1) if self.bits & width]

    @property
    def run_code_bytes(self) -> int:
        return RUN * PANEL * self.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.field_offset(len(self.fields)) + self.block_inputs // RUN * self.run_code_bytes

    @property
    def run_bytes(self) -> int:
        """A run's share of a block."""
        return self.block_bytes * RUN // self.block_inputs

    def field_offset(self, index: int) -> int:
        """Where a field starts in a block. The codes start where one more field would."""
        return sum(self.block_inputs // each.group * PANEL * each.dtype.itemsize for each in self.fields[:index])

    def unpacked(self) -> "Layout":
        """The layout that is quickest to read: a byte for each number, and one float32 field for each role."""
        roles = dict.fromkeys(field.role for field in self.fields)
        fields = tuple(Field(role, torch.float32, self.group) for role in roles)
        return self._replace(bits=8, table=None, fields=fields)


class Packed(types.Type):
    """What a kernel's weight pointer points to: bytes, with the layout that they are in."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        super().__init__(f"Packed{tuple(layout)}")


@register_model(Packed)
class _PackedModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: Packed) -> None:
        super().__init__(manager, numba_type, I8)


def split_row_scales(weight: Weight) -> tuple[Weight, Tensor | None]:
    """The weight without any group that is a whole row, and a factor for each output, to apply after its sum."""
    size = max(RUN, math.gcd(weight.num_inputs, LARGEST_GROUP))

    def in_blocks(groups: Groups) -> Groups:
        return groups.split(size, weight.num_inputs) if groups.size == WHOLE_ROW else groups

    scales, row_scales = weight.scales, None
    if scales[-1].size == WHOLE_ROW and not weight.minimums:
        scales, row_scales = scales[:-1], scales[-1].values.to(torch.float32, copy=True).flatten()
    zero = weight.zero if isinstance(weight.zero, int) else in_blocks(weight.zero)
    minimums = tuple(map(in_blocks, weight.minimums))
    return replace(weight, scales=tuple(map(in_blocks, scales)), zero=zero, minimums=minimums), row_scales


def describe(weight: Weight) -> Layout:
    """The layout for a result of `split_row_scales`."""
    roles = ["scale"] * len(weight.scales) + ["zero"] * isinstance(weight.zero, Groups)
    roles += ["minimum"] * len(weight.minimums)
    fields = tuple(Field(role, each.values.dtype, each.size) for role, each in zip(roles, weight.groups, strict=True))
    if not weight.is_integer:
        return Layout(8, 0, 0, 0, fields, is_fp8=True)
    lowest, highest = _number_range(weight)
    bias = number_bias(lowest, highest)
    zero = bias + (weight.zero if isinstance(weight.zero, int) else 0)
    table = tuple(number + bias for number in weight.table) if weight.table else None
    return Layout(weight.bits, lowest + bias, highest + bias, zero, fields, table)


def panel_bytes(layout: Layout, num_inputs: int) -> int:
    return ceil_div(num_inputs, layout.block_inputs) * layout.block_bytes


def pack(weight: Weight, layout: Layout, target: Tensor) -> None:
    """Fill `target`, which is [panels, panel_bytes], from a matrix of whole panels."""
    blocks = target.view(len(target), -1, layout.block_bytes)
    width = blocks.shape[1] * layout.block_inputs
    for index, (values, size) in enumerate(weight.groups):
        by_group = _pad(values, width // size).reshape(len(blocks), PANEL, blocks.shape[1], -1).permute(0, 2, 3, 1)
        field = blocks[:, :, layout.field_offset(index) : layout.field_offset(index + 1)].view(values.dtype)
        torch.unflatten(field, 2, (-1, PANEL)).copy_(by_group)
    runs = blocks[:, :, layout.field_offset(len(layout.fields)) :].view(torch.int32)
    runs = torch.unflatten(runs, 2, (layout.block_inputs // RUN, -1, LANES))
    is_shifted = weight.is_integer and layout.bits == 8 and layout.lowest != _number_range(weight)[0]
    count = ceil_div(_CODES_PACKED_AT_ONCE, PANEL * width)
    for start in range(0, len(blocks), count):
        codes = _pad(weight.codes[start * PANEL : (start + count) * PANEL].view(torch.uint8), width)
        _pack_codes(codes ^ 128 if is_shifted else codes, layout, runs[start : start + count])


def _number_range(weight: Weight) -> tuple[int, int]:
    if weight.table:
        return min(weight.table), max(weight.table)
    return (-128, 127) if weight.codes.dtype == torch.int8 else (0, 2**weight.bits - 1)


def _pad(values: Tensor, width: int) -> Tensor:
    return functional.pad(values, (0, width - values.shape[1])) if values.shape[1] < width else values


def _pack_codes(codes: Tensor, layout: Layout, target: Tensor) -> None:
    """`codes` is [panels * PANEL, inputs], and `target` [panels, blocks, runs, vectors, LANES] of 32-bit words."""
    words = codes.contiguous().view(torch.int32).view(len(target), 2, LANES, *target.shape[1:3], RUN // STEP)
    position = 0
    targets = torch.split(target, [2 * width for width in layout.planes], 3)
    for width, vectors in zip(layout.planes, targets, strict=True):
        plane = words if width == layout.bits else (words >> position) & (0x01010101 * (2**width - 1))
        position += width
        if width == 8:
            torch.unflatten(vectors, 3, (-1, 2)).copy_(plane.permute(0, 3, 4, 5, 1, 2))
            continue
        # Neighbours share their bytes: first the two halves of the panel, and then steps.
        plane = torch.add(plane[:, 0], plane[:, 1], alpha=1 << width)
        while (width := 2 * width) < 8:
            plane = torch.add(plane[..., 0::2], plane[..., 1::2], alpha=1 << width)
        vectors.copy_(plane.permute(0, 2, 3, 4, 1))
