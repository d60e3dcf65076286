"""A weight matrix on its way from a checkpoint to a backend, whatever format it was stored in.

A format's reader makes a `Weight`, a model's loader slices and joins it, and a backend packs it. None of them changes a
value. N is a matrix's outputs and K its inputs. Experts add a dimension in front.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ekiden_engine.rounding import ceil_div
from ekiden_transport.errors import StartupError

WHOLE_ROW = 0  # The size of a group that has all of a row's inputs.
SMALLEST_GROUP, LARGEST_GROUP = 16, 256
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # The table of E2M1, in integers.
_ROWS_ROUNDED_AT_ONCE = 1024


class Groups(NamedTuple):
    """One number for each group of consecutive inputs, in each row. A row's last group may be short."""

    values: Tensor  # [N, groups]: int8, uint8, float8_e4m3fn, float16, bfloat16 or float32.
    size: int  # A power of two from SMALLEST_GROUP to LARGEST_GROUP, or WHOLE_ROW.

    @classmethod
    def of(cls, values: Tensor, size: int, num_inputs: int) -> "Groups":
        """Groups of any multiple of SMALLEST_GROUP, or of a whole row, in a size that backends take."""
        if values.shape[-1] == 1:
            return cls(values, WHOLE_ROW)
        assert size % SMALLEST_GROUP == 0
        return cls(values, size).split(math.gcd(size, LARGEST_GROUP), num_inputs)

    def split(self, size: int, num_inputs: int) -> "Groups":
        """The same numbers, repeated for smaller groups."""
        if size == self.size:
            return self
        count = ceil_div(num_inputs, size)
        repeats = count if self.size == WHOLE_ROW else self.size // size
        return Groups(self.values.repeat_interleave(repeats, -1)[..., :count], size)


class Origin(NamedTuple):
    """Which rows and columns of a module's matrix a weight has. An adapter of that module is cut in the same way."""

    module: str
    shape: tuple[int, int]  # Of the whole matrix.
    rows: Tensor
    columns: slice = slice(None)


@dataclass(frozen=True)
class Weight:
    """A matrix in which each value is `scale * (number - zero) - minimum`, with its code giving the number.

    The type of `codes` is the layout:

    - float32, float16 or bfloat16: dense. The codes are the values, and no other field is set.
    - float8_e4m3fn or int8: a code is its own number. There are scales, but no zero or minimum.
    - uint8: a code of 2, 3, 4, 5, 6 or 8 bits is its own number, or one of 4 bits picks its number from `table`.

    A code has a byte to itself here, so that rows and columns can be cut anywhere. Backends pack them again.
    """

    codes: Tensor  # [N, K]
    scales: tuple[Groups, ...] = ()  # The scale is their product. Smaller groups come first.
    bits: int = 8  # Of uint8 codes.
    table: tuple[int, ...] | None = None  # 16 numbers in the range of int8. With it, there is no zero.
    zero: int | Groups = 0  # Its groups are uint8.
    minimums: tuple[Groups, ...] = ()  # The minimum is their product, or 0 if there are none.
    origin: Origin | None = None  # `rows` and `columns` keep track of it. Whatever else moves values drops it.

    @property
    def num_outputs(self) -> int:
        return self.codes.shape[-2]

    @property
    def num_inputs(self) -> int:
        return self.codes.shape[-1]

    @property
    def is_dense(self) -> bool:
        return not self.scales

    @property
    def is_integer(self) -> bool:
        return not self.codes.is_floating_point()

    @property
    def is_int8_by_row(self) -> bool:
        """Whether it has the form that `round_to_int8` gives."""
        return self.codes.dtype == torch.int8 and [each.size for each in self.scales] == [WHOLE_ROW]

    @property
    def groups(self) -> list[Groups]:
        """The scales, the zeros if they vary, and the minimums."""
        return [*self.scales, *([self.zero] if isinstance(self.zero, Groups) else []), *self.minimums]

    @property
    def form(self) -> tuple[object, ...]:
        """All but the values and the shape. Weights of one form are joined as they are."""
        zero = self.zero if isinstance(self.zero, int) else None
        groups = tuple((each.values.dtype, each.size) for each in self.groups)
        return self.codes.dtype, self.bits, self.table, zero, len(self.scales), groups

    def rearrange(self, move: Callable[[Tensor], Tensor]) -> "Weight":
        """Apply `move` to each tensor. It may pick, reorder or copy whole rows, add rows of zeros, or change device."""
        return self._with(move(self.codes), [Groups(move(each.values), each.size) for each in self.groups])

    def rows(self, rows: slice | Tensor) -> "Weight":
        origin = self.origin and self.origin._replace(rows=self.origin.rows[rows])
        return replace(self.rearrange(lambda tensor: tensor[..., rows, :]), origin=origin)

    def columns(self, columns: slice) -> "Weight":
        """A run of the inputs. A group that it cuts is split into smaller ones first."""
        start, stop, _ = columns.indices(self.num_inputs)

        def cut(groups: Groups) -> Groups:
            if groups.size == WHOLE_ROW:
                return groups
            size = math.gcd(groups.size, start, stop % self.num_inputs)
            if size < SMALLEST_GROUP:
                raise StartupError(
                    f"a share of {stop - start} inputs cuts through the weights' groups of {groups.size}; "
                    "choose another --tensor-parallel-size"
                )
            return Groups(groups.split(size, self.num_inputs).values[..., start // size : ceil_div(stop, size)], size)

        origin = None
        if self.origin is not None:
            own = range(self.origin.shape[1])[self.origin.columns][start:stop]
            origin = self.origin._replace(columns=slice(own.start, own.stop))
        return replace(self._with(self.codes[..., start:stop], [cut(each) for each in self.groups]), origin=origin)

    def expand(self) -> Tensor:
        """The values, in float32."""
        if self.is_dense:
            return self.codes.float()
        values = self._numbers().float() * self._product(self.scales, 1)
        return values - self._product(self.minimums, 1) if self.minimums else values

    def round_to_int8(self) -> "Weight":
        """Dense values as int8 with a scale for each row. Any device or thread count gives the same."""
        if not self.is_dense:
            return self
        rows = self.codes.flatten(0, -2)
        codes = torch.empty_like(rows, dtype=torch.int8)
        scales = rows.new_empty(len(rows), 1, dtype=torch.float32)
        largest = scales.new_full((), 127)  # Given a Python number, CUDA would multiply by its rounded reciprocal.
        for start in range(0, len(rows), _ROWS_ROUNDED_AT_ONCE):
            part = slice(start, start + _ROWS_ROUNDED_AT_ONCE)
            values = rows[part].float()
            scales[part] = values.abs().amax(1, keepdim=True).clamp(min=1e-30) / largest
            codes[part] = (values / scales[part]).round_()
        return Weight(codes.view(self.codes.shape), (Groups(scales.view(*self.codes.shape[:-1], 1), WHOLE_ROW),))

    def _with(self, codes: Tensor, groups: list[Groups]) -> "Weight":
        """The same form with other tensors. `groups` is in the order of the property."""
        scales, rest = groups[: len(self.scales)], groups[len(self.scales) :]
        zero = rest.pop(0) if isinstance(self.zero, Groups) else self.zero
        return replace(self, codes=codes, scales=tuple(scales), zero=zero, minimums=tuple(rest), origin=None)

    def _numbers(self) -> Tensor:
        """Each code's number less its zero."""
        if self.codes.dtype != torch.uint8:
            return self.codes
        if self.table:
            return torch.tensor(self.table, dtype=torch.int8, device=self.codes.device)[self.codes.int()]
        zero = self.zero if isinstance(self.zero, int) else self.zero.split(1, self.num_inputs).values
        return self.codes.short() - zero

    def _product(self, factors: tuple[Groups, ...], size: int) -> Tensor:
        """The float32 product of `factors`, for groups of `size`."""
        return functools.reduce(torch.mul, (each.split(size, self.num_inputs).values.float() for each in factors))

    def _fits_int8(self) -> bool:
        """Whether each number less its zero does."""
        if self.codes.dtype != torch.uint8:
            return self.codes.dtype == torch.int8
        return self.bits < 8 or (isinstance(self.zero, int) and self.zero == 128)

    def _widened(self, size: int, has_minimums: bool) -> "Weight":
        """The same values in the one integer form that holds any other, with groups of `size`."""
        scales = self._product(self.scales, size)
        minimums = self._product(self.minimums, size) if self.minimums else torch.zeros_like(scales)
        codes = (self._numbers().short() + 128).to(torch.uint8)
        return Weight(codes, (Groups(scales, size),), zero=128, minimums=(Groups(minimums, size),) * has_minimums)


def join(weights: Sequence[Weight], merge: Callable[[list[Tensor]], Tensor] = torch.cat) -> Weight:
    """One weight with the rows of several. `merge` arranges whole rows, as `torch.cat` and `torch.stack` do.

    Those of different forms are first widened to one that holds them all.
    """
    if len({each.form for each in weights}) > 1:
        weights = _widen(weights)
    by_kind = zip(*(each.groups for each in weights), strict=True)
    groups = [Groups(merge([each.values for each in kind]), kind[0].size) for kind in by_kind]
    return weights[0]._with(merge([each.codes for each in weights]), groups)


def _widen(weights: Sequence[Weight]) -> list[Weight]:
    size = min((groups.size or LARGEST_GROUP for each in weights for groups in each.groups), default=LARGEST_GROUP)
    if all(each._fits_int8() for each in weights):
        has_minimums = any(each.minimums for each in weights)
        return [each._widened(size, has_minimums) for each in weights]
    if all(each.codes.dtype == torch.float8_e4m3fn for each in weights):
        return [Weight(each.codes, (Groups(each._product(each.scales, size), size),)) for each in weights]
    return [Weight(each.expand()) for each in weights]
