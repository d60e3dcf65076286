"""Lays out a `Weight` for the matmul kernel, and reads it back for the checks. Neither changes a quantized value."""

import struct
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.activations import Activation
from ekiden_engine.backends.cuda.forms import BYTE_ZERO, WORD_BYTES, Field, Form
from ekiden_engine.backends.cuda.tiles import DENSE_LOADS, DEPTH, Loads, Tile
from ekiden_engine.backends.parts import Linear
from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import DOUBLED_FP4, WHOLE_ROW, Groups, Weight

_OUTPUT_MULTIPLE = 256  # Every tile's width divides it.


@dataclass(frozen=True)
class PackedLinear(Linear):
    """A layer for the Triton matmul. A plain `Linear` is one for cuBLAS.

    `weight` is [tiles of inputs, columns, a tile's values or bytes], so that each load is one contiguous run. The
    columns are each expert's outputs, padded with zeros. `scales` has what applies to a whole row, and so to its sum.
    """

    form: Form | None = None  # None if it is dense.
    groups: Tensor | None = None  # [words, columns] int32: the form's fields, if it has any.
    kind: str = ""  # Equal for layers whose matmuls take equally long.

    @property
    def num_columns(self) -> int:
        """Of one expert."""
        return self.weight.shape[1] // self.num_experts

    @property
    def loads(self) -> Loads:
        return self.form.loads if self.form else DENSE_LOADS

    def num_column_tiles(self, tile: Tile) -> int:
        """How many of these tiles cover one expert's columns, without the padding."""
        return ceil_div(self.num_outputs * (2 if self.gated else 1), tile.columns)


@dataclass(frozen=True)
class SplitLinear(Linear):
    """A layer whose outputs are those of each of `parts` in turn. It has no weight of its own."""

    parts: tuple[Linear, ...] = ()


def pack(weight: Weight, bias: Tensor | None, gated: bool, activation: Activation, dtype: torch.dtype) -> PackedLinear:
    """Pack a layer on its weight's device. Dense values become `dtype`. Gate and up rows must alternate."""
    scales = form = groups = None
    if weight.is_dense:
        stored = _by_tile(_pad_outputs(weight.codes).to(dtype))
    else:
        grouped, scales = _take_row_scales(weight)
        form = _form_of(grouped)
        stored = _pack_codes(weight.codes, form)
        if form.fields:
            groups = torch.cat([_pack_groups(each, weight.num_inputs) for each in grouped.groups])
    if bias is not None:
        bias = _pad_outputs(bias.to(stored.device, torch.float32, copy=True)[..., None]).flatten()
    sizes = weight.num_inputs, weight.num_outputs // 2 if gated else weight.num_outputs
    num_experts = weight.codes.shape[:-2].numel()
    kind = repr((*sizes, num_experts, gated, form))
    return PackedLinear(
        stored, bias, *sizes, gated, activation, scales, num_experts, form=form, groups=groups, kind=kind
    )


def unpack(layer: PackedLinear, columns: slice) -> Tensor:
    """The float32 values of some columns, as [columns, inputs], before `layer.scales`. torch works them out."""
    codes, form = layer.weight[:, columns].transpose(0, 1).flatten(1), layer.form
    if form is None:
        return codes[:, : layer.num_inputs].float()
    if form.bytes_per_tile < DEPTH:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    codes = codes[:, : layer.num_inputs]
    groups, first = [], 0
    for field in form.fields:
        assert layer.groups is not None
        end = first + field.num_words(layer.num_inputs)
        values = _view_as(layer.groups[first:end, columns].T, field.dtype)
        groups.append(Groups(values, WHOLE_ROW if field.is_whole_row else field.size))
        first = end
    ones = Groups(codes.new_ones(len(codes), 1), WHOLE_ROW)
    scales, rest = (*groups[: form.num_scales], ones), groups[form.num_scales :]
    zero = rest.pop(0) if form.zero is None else form.zero
    table = tuple(byte - BYTE_ZERO for byte in struct.pack("<2q", *form.table)) if form.table else None
    if form.is_float and form.bytes_per_tile < DEPTH:
        table = DOUBLED_FP4
    elif form.is_float:
        codes = codes.view(torch.float8_e4m3fn)
    return Weight(codes, scales, table=table, zero=zero, minimums=tuple(rest)).expand()


def _take_row_scales(weight: Weight) -> tuple[Weight, Tensor | None]:
    """The weight without the scales that can wait until a row has been summed, and their product for each column."""
    by_row = [each.values.float() for each in weight.scales if each.size == WHOLE_ROW]
    if not by_row or weight.minimums:
        return weight, None
    rest = tuple(each for each in weight.scales if each.size != WHOLE_ROW)
    return replace(weight, scales=rest), _pad_outputs(torch.stack(by_row).prod(0)).flatten()


def _form_of(weight: Weight) -> Form:
    is_float = not weight.is_integer or weight.table == DOUBLED_FP4
    table = None if is_float else weight.table
    is_signed = weight.codes.dtype == torch.int8 or table is not None
    return Form(
        bytes_per_tile=DEPTH // 2 if weight.codes.dtype == torch.uint8 and weight.bits <= 4 else DEPTH,
        part_size=min([DEPTH, *(each.size or DEPTH for each in weight.groups)]),
        is_float=is_float,
        table=struct.unpack("<2q", bytes(each + BYTE_ZERO for each in table)) if table else None,
        zero=BYTE_ZERO if is_signed else weight.zero if isinstance(weight.zero, int) else None,
        fields=tuple(map(Field.of, weight.groups)),
        num_scales=len(weight.scales),
    )


def _pack_codes(codes: Tensor, form: Form) -> Tensor:
    stored = _by_tile(_pad_outputs(codes.view(torch.uint8)))
    if codes.dtype == torch.int8:
        return stored ^ BYTE_ZERO  # In a byte, that adds it.
    return stored[..., ::2] | stored[..., 1::2] << 4 if form.bytes_per_tile < DEPTH else stored


def _pack_groups(groups: Groups, num_inputs: int) -> Tensor:
    """[words, columns] int32."""
    num_words = Field.of(groups).num_words(num_inputs)
    as_bytes = _view_as(groups.values, torch.uint8)
    padded = functional.pad(_pad_outputs(as_bytes), (0, num_words * WORD_BYTES - as_bytes.shape[-1]))
    return _view_as(padded, torch.int32).T.contiguous()


def _view_as(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's bytes, read as another type. Even a row of one number may have a stride that `view` refuses."""
    return rows.clone(memory_format=torch.contiguous_format).view(dtype)


def _pad_outputs(matrix: Tensor) -> Tensor:
    """Add rows of zeros to each expert's matrix, and put the experts one after another."""
    return _pad(matrix, (0, 0, 0, -matrix.shape[-2] % _OUTPUT_MULTIPLE)).flatten(0, -2)


def _by_tile(matrix: Tensor) -> Tensor:
    """[columns, inputs] becomes [tiles of inputs, columns, DEPTH], padded with zeros."""
    padded = _pad(matrix, (0, -matrix.shape[1] % DEPTH))
    return torch.unflatten(padded, 1, (-1, DEPTH)).transpose(0, 1).clone(memory_format=torch.contiguous_format)


def _pad(matrix: Tensor, padding: tuple[int, ...]) -> Tensor:
    """torch would copy a matrix that needs no padding, and a weight update has little room beside the KV pool."""
    return functional.pad(matrix, padding) if any(padding) else matrix
