"""How a quantized matrix lies in a GPU's memory. Kernels are compiled for each `Form`, whatever the matrix's shape.

Triton's cache knows a form by its `repr`, so whatever a kernel reads is stored in it, and is not a property.
"""

from dataclasses import dataclass
from typing import Self

import torch

from ekiden_engine.backends.cuda.tiles import DEPTH, Loads
from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import WHOLE_ROW, Groups

WORD_BYTES = 4
BYTE_ZERO = 128  # Signed numbers are stored with this added, so that all integer codes are read alike.
_LONGER_THAN_ANY_ROW = 1 << 28


@dataclass(frozen=True)
class Field:
    """One number for each group of `size` inputs: a scale, a zero or a minimum.

    The numbers of consecutive groups share a 32-bit word, since Triton loads nothing narrower ahead of its use.
    """

    type_name: str  # torch's. Triton would take an attribute called `type` for its own.
    size: int
    groups_per_word: int
    words_per_tile: int  # That one output needs for one tile of inputs. A row has a multiple of this.

    @classmethod
    def of(cls, groups: Groups) -> Self:
        size = _LONGER_THAN_ANY_ROW if groups.size == WHOLE_ROW else groups.size
        groups_per_word = WORD_BYTES // groups.values.itemsize
        words_per_tile = max(1, DEPTH // (size * groups_per_word))
        return cls(str(groups.values.dtype).removeprefix("torch."), size, groups_per_word, words_per_tile)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.type_name)

    @property
    def is_whole_row(self) -> bool:
        return self.size == _LONGER_THAN_ANY_ROW

    def num_words(self, num_inputs: int) -> int:
        """In a row of this length."""
        return ceil_div(num_inputs, self.size * self.groups_per_word * self.words_per_tile) * self.words_per_tile


@dataclass(frozen=True)
class Form:
    """What a kernel must know to turn codes into `scale * (number - zero) - minimum`.

    The scale is the product of the first `num_scales` fields, or 1. The zeros come next, if they vary. The minimum is
    the product of any other fields, or 0.
    """

    bytes_per_tile: int  # Of one output's codes. Where a byte has two, the earlier input has the low nibble.
    part_size: int  # The most consecutive inputs of a tile that share all their groups.
    is_float: bool = False  # Whether a byte is E4M3, or a nibble is E2M1 and stands for twice its value.
    table: tuple[int, int] | None = None  # Its 16 numbers plus BYTE_ZERO, as two little-endian int64.
    zero: int | None = 0  # None if it varies.
    fields: tuple[Field, ...] = ()  # They are stored one after another.
    num_scales: int = 0

    @property
    def loads(self) -> Loads:
        num_words = sum(field.words_per_tile for field in self.fields)
        return Loads(self.bytes_per_tile + WORD_BYTES * num_words, is_expanded=True)
