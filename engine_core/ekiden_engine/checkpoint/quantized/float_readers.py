"""Reads matrices of 8-bit and 4-bit floats.

N is a matrix's outputs and K its inputs. A reader checks its parts before it unpacks, as it may be the wrong one.
"""

import torch
from torch import Tensor

from ekiden_engine.checkpoint.quantized.schemes import TENSOR, Fp8, Mxfp4, Nvfp4
from ekiden_engine.checkpoint.quantized.stored_matrix import EXPONENT_TYPES, StoredMatrix
from ekiden_engine.checkpoint.quantized.unpacking import unpack
from ekiden_engine.checkpoint.weights import DENSE_TYPES
from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import DOUBLED_FP4, Groups, Weight

_E4M3 = (torch.float8_e4m3fn,)


def read_fp8(matrix: StoredMatrix, scheme: Fp8) -> Weight:
    """`weight` is [N, K]. Its scales multiply it, even under the name `weight_scale_inv`."""
    codes = matrix.read("weight", _E4M3, matrix.num_outputs, matrix.num_inputs)
    part = "weight_scale_inv" if matrix.has("weight_scale_inv") else "weight_scale"
    scales = matrix.read_scales(
        part, scheme.block, DENSE_TYPES + (EXPONENT_TYPES if scheme.has_exponent_scales else ())
    )
    matrix.check_finite("weight", codes)
    return Weight(codes, (scales,))


def read_nvfp4(matrix: StoredMatrix, scheme: Nvfp4) -> Weight:
    """A value is its E2M1 number, times its group's `weight_scale`, times or over the tensor's scale."""
    pairs = _read_pairs(matrix, "weight" if scheme.is_modelopt else "weight_packed")
    scales = matrix.read_scales("weight_scale", scheme.block, _E4M3)
    part = "weight_scale_2" if scheme.is_modelopt else "weight_global_scale"
    stored = matrix.read_by_block(part, DENSE_TYPES, TENSOR).float()
    factor = stored if scheme.is_modelopt else 1 / stored
    matrix.check_finite(part, factor)
    return _doubled_fp4(matrix, pairs, scales, matrix.as_groups(factor / 2, TENSOR))


def read_mxfp4(matrix: StoredMatrix, scheme: Mxfp4) -> Weight:
    """A value is its E2M1 number, times the power of two whose exponent is its group's `weight_scale`."""
    pairs = _read_pairs(matrix, "weight_packed")
    scales = matrix.read_scales("weight_scale", scheme.block, EXPONENT_TYPES)
    return _doubled_fp4(matrix, pairs, Groups(scales.values / 2, scales.size))


def _read_pairs(matrix: StoredMatrix, part: str) -> Tensor:
    """[N, K / 2] bytes, each with two neighbouring inputs, the first in its low nibble."""
    return matrix.read(part, (torch.uint8,), matrix.num_outputs, ceil_div(matrix.num_inputs, 2))


def _doubled_fp4(matrix: StoredMatrix, pairs: Tensor, *scales: Groups) -> Weight:
    """The table doubles E2M1's numbers to make them integers, so one of `scales` must have been halved."""
    return Weight(unpack(pairs, 4, matrix.num_inputs), scales, bits=4, table=DOUBLED_FP4)
