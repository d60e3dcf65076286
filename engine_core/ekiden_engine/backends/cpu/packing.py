"""Packs weights into panels of outputs, and chooses the arithmetic and the kernels that will read them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from numba import types
from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.cpu import matmul, target
from ekiden_engine.backends.cpu.bfloat16 import BFLOAT16
from ekiden_engine.backends.cpu.memory import WeightArena
from ekiden_engine.backends.cpu.quantized import kernels, layout
from ekiden_engine.backends.cpu.target import LANES, PANEL
from ekiden_engine.backends.cpu.tiles import PLANES
from ekiden_engine.backends.parts import Linear
from ekiden_engine.weight import Weight

# What a dense kernel's weight pointer points to, which tells the tile how to widen it.
_WIDENED_TYPES = {
    torch.bfloat16: types.uint32,
    torch.float16: types.uint16,
    torch.float32: types.float32,
    torch.int8: types.int8,
}


class Arithmetic(NamedTuple):
    """What inputs are rounded to. With neither, they stay in float32."""

    int8: bool  # For integer weights.
    bfloat16: bool  # For bfloat16 weights, and in attention.

    @classmethod
    def choose(cls, dtype: str) -> Self:
        """The fastest that this CPU has, among those that `--dtype` allows."""
        int8 = dtype == "auto" and target.INT8_DOT is not None
        return cls(int8, dtype in ("auto", "bfloat16") and target.HAS_BFLOAT16_DOT)

    @property
    def name(self) -> str:
        """Engines with the same name give the same bits. Arm's and x86's bfloat16 dot products round differently."""
        names = ["int8"] * self.int8 + [f"bfloat16-{target.INSTRUCTION_SET}"] * self.bfloat16
        return "+".join(names) or "float32"


@dataclass(frozen=True, kw_only=True)
class PackedLinear(Linear):
    """A layer whose weight is [planes, panels, ...], with the kernels that read it."""

    input_type: torch.dtype
    element_type: Any  # What those kernels are compiled for.
    matmul: Callable[..., None]
    embed: Callable[..., None]


@dataclass(frozen=True, kw_only=True)
class JoinedLinear(Linear):
    """A layer whose outputs come from weights of several forms, one after another. Its own weight is empty."""

    parts: tuple[PackedLinear, ...]


def pack(weight: Weight, arithmetic: Arithmetic, arena: WeightArena) -> PackedLinear:
    """Pack a weight whose outputs fill whole panels."""
    num_experts, num_outputs = weight.codes.shape[:-2].numel(), weight.num_outputs
    weight = weight.rearrange(lambda tensor: tensor.flatten(0, -2))
    if weight.is_dense:
        fields = _pack_dense(weight.codes, arithmetic, arena)
    elif weight.is_int8_by_row and not arithmetic.int8:  # The dense tile widens these as it reads them.
        fields = _pack_dense(weight.codes, arithmetic, arena) | {"scales": layout.split_row_scales(weight)[1]}
    else:
        fields = _pack_quantized(weight, arithmetic, arena)
    return PackedLinear(
        bias=None, num_inputs=weight.num_inputs, num_outputs=num_outputs, num_experts=num_experts, **fields
    )


def pad_rows(tensor: Tensor, multiple: int = PANEL) -> Tensor:
    missing = -tensor.shape[-2] % multiple
    return functional.pad(tensor, (0, 0, 0, missing)) if missing else tensor


def interleave(pair: list[Tensor]) -> Tensor:
    """Merge a gate and its up-projection into one matrix: LANES rows of one, the same rows of the other, and so on."""
    return torch.stack([torch.unflatten(pad_rows(each, LANES), -2, (-1, LANES)) for each in pair], -3).flatten(-4, -2)


def _pack_dense(values: Tensor, arithmetic: Arithmetic, arena: WeightArena) -> dict[str, Any]:
    """[panels * PANEL, depth * PLANES] becomes [PLANES, panels, depth, PANEL], as the register tiles read it."""
    input_type, element_type = torch.float32, _WIDENED_TYPES[values.dtype]
    if arithmetic.bfloat16 and is_exact_in_bfloat16(values):
        input_type, element_type = torch.bfloat16, BFLOAT16
        values = _pad_columns(values.bfloat16(), 2).view(torch.int32)
    values = _pad_columns(values, PLANES)
    num_panels, depth = len(values) // PANEL, values.shape[1] // PLANES
    panels = arena.take((PLANES, num_panels, depth, PANEL), values.dtype)
    source = values.view(num_panels, 2, LANES, depth, PLANES)
    if values.dtype == torch.bfloat16:
        for half in range(2):  # One copy of both would have an innermost loop of two, and be far slower.
            panels.view(PLANES, num_panels, depth, LANES, 2)[..., half].copy_(source[:, half].permute(3, 0, 2, 1))
    else:
        panels.view(PLANES, num_panels, depth, 2, LANES).copy_(source.permute(4, 0, 3, 1, 2))
    return {
        "weight": panels,
        "input_type": input_type,
        "element_type": element_type,
        "matmul": matmul.matmul,
        "embed": matmul.embed,
    }


def _pack_quantized(weight: Weight, arithmetic: Arithmetic, arena: WeightArena) -> dict[str, Any]:
    in_int8 = arithmetic.int8 and weight.is_integer
    weight, row_scales = layout.split_row_scales(weight)
    form = layout.describe(weight)
    panels = arena.take((1, weight.num_outputs // PANEL, layout.panel_bytes(form, weight.num_inputs)), torch.uint8)
    layout.pack(weight, form, panels[0])
    return {
        "weight": panels,
        "scales": row_scales,
        "input_type": torch.int8 if in_int8 else torch.float32,
        "element_type": layout.Packed(form),
        "matmul": kernels.matmul_in_int8 if in_int8 else kernels.matmul_in_float32,
        "embed": kernels.embed,
    }


def is_exact_in_bfloat16(values: Tensor) -> bool:
    """A float16 file made from a bfloat16 model is."""
    if values.dtype == torch.float16:
        return torch.equal(values.bfloat16().half(), values)
    return values.dtype == torch.bfloat16


def _pad_columns(values: Tensor, multiple: int) -> Tensor:
    missing = -values.shape[1] % multiple
    return functional.pad(values, (0, missing)) if missing else values.contiguous()
