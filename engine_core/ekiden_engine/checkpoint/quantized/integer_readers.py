"""Reads matrices of integers. In each, a value is `scale * (code - zero)`.

N is a matrix's outputs and K its inputs. A reader checks its parts before it unpacks, as it may be the wrong one.
"""

import torch
from torch import Tensor

from ekiden_engine.checkpoint.quantized.schemes import Awq, ByteIntegers, Gptq, PackedIntegers
from ekiden_engine.checkpoint.quantized.stored_matrix import MisfitError, StoredMatrix
from ekiden_engine.checkpoint.quantized.unpacking import count_words, unpack, unpack_awq
from ekiden_engine.checkpoint.weights import DENSE_TYPES
from ekiden_engine.weight import Groups, Weight

_WORDS = (torch.int32,)


def read_gptq(matrix: StoredMatrix, scheme: Gptq) -> Weight:
    """`qweight` is [K in words, N], `qzeros` [groups, N in words] and `scales` [groups, N]."""
    bits, block = scheme.bits, scheme.block
    _, num_groups = matrix.count_blocks(block)
    words = matrix.read("qweight", _WORDS, count_words(matrix.num_inputs, bits), matrix.num_outputs)
    zero_words = matrix.read("qzeros", _WORDS, num_groups, count_words(matrix.num_outputs, bits))
    scales = _read_transposed_scales(matrix, scheme)
    matrix.check_groups_in_order("g_idx", block)
    # Where zeros are stored less 1, a zero of 0 has wrapped around to the largest code.
    zeros = (unpack(zero_words, bits, matrix.num_outputs) + scheme.zero_offset) & (2**bits - 1)
    return Weight(unpack(words.T, bits, matrix.num_inputs), (scales,), bits, zero=matrix.as_zero(zeros.T, block))


def read_awq(matrix: StoredMatrix, scheme: Awq) -> Weight:
    """`qweight` is [K, N in words], `qzeros` [groups, N in words] and `scales` [groups, N]."""
    _, num_groups = matrix.count_blocks(scheme.block)
    num_words = count_words(matrix.num_outputs, scheme.bits)
    words = matrix.read("qweight", _WORDS, matrix.num_inputs, num_words)
    zero_words = matrix.read("qzeros", _WORDS, num_groups, num_words)
    scales = _read_transposed_scales(matrix, scheme)
    zero = matrix.as_zero(unpack_awq(zero_words)[: matrix.num_outputs], scheme.block)
    return Weight(unpack_awq(words)[: matrix.num_outputs], (scales,), scheme.bits, zero=zero)


def read_packed_integers(matrix: StoredMatrix, scheme: PackedIntegers) -> Weight:
    """`weight_packed` is [N, K in words]. Its codes are signed numbers plus half of their range."""
    shape = [matrix.num_outputs, matrix.num_inputs]
    words = matrix.read("weight_packed", _WORDS, matrix.num_outputs, count_words(matrix.num_inputs, scheme.bits))
    scales = matrix.read_scales("weight_scale", scheme.block)
    declared = matrix.read("weight_shape", (torch.int64, torch.int32), 2).tolist()
    if declared != shape:
        raise MisfitError(f"tensor {matrix.module}.weight_shape holds {declared}, but config.json implies {shape}")
    zero = _read_zero_points(matrix, scheme)
    matrix.check_groups_in_order("weight_g_idx", scheme.block)
    return Weight(unpack(words, scheme.bits, matrix.num_inputs), (scales,), scheme.bits, zero=zero)


def read_byte_integers(matrix: StoredMatrix, scheme: ByteIntegers) -> Weight:
    """`weight` is [N, K] int8, even if its numbers need fewer bits."""
    numbers = matrix.read("weight", (torch.int8,), matrix.num_outputs, matrix.num_inputs)
    scales = matrix.read_scales("weight_scale", scheme.block)
    zero = _read_zero_points(matrix, scheme)
    matrix.check_groups_in_order("weight_g_idx", scheme.block)
    if scheme.bits == 8 and zero == 128:
        return Weight(numbers, (scales,))
    return Weight(_as_codes(matrix, "weight", numbers, scheme.bits), (scales,), scheme.bits, zero=zero)


def _read_transposed_scales(matrix: StoredMatrix, scheme: Gptq | Awq) -> Groups:
    _, num_groups = matrix.count_blocks(scheme.block)
    scales = matrix.read("scales", DENSE_TYPES, num_groups, matrix.num_outputs)
    matrix.check_finite("scales", scales)
    return matrix.as_groups(scales.T, scheme.block)


def _read_zero_points(matrix: StoredMatrix, scheme: PackedIntegers | ByteIntegers) -> int | Groups:
    """The zeros of compressed-tensors, as codes. They are int8, or packed into words along the outputs."""
    part, bits = "weight_zero_point", scheme.bits
    if not scheme.needs_zeros and not matrix.has(part):
        return 1 << (bits - 1)
    if matrix.type_of(part) == torch.int32:
        rows, columns = matrix.count_blocks(scheme.block)
        zeros = unpack(matrix.read(part, _WORDS, count_words(rows, bits), columns).T, bits, rows).T
    else:
        zeros = _as_codes(matrix, part, matrix.read_by_block(part, (torch.int8,), scheme.block), bits)
    return matrix.as_zero(zeros, scheme.block)


def _as_codes(matrix: StoredMatrix, part: str, numbers: Tensor, bits: int) -> Tensor:
    """Signed numbers of `bits` bits, plus half of their range."""
    codes = numbers.view(torch.uint8) + (1 << (bits - 1))  # This wraps around for the negative ones.
    if int(codes.max()) >= 1 << bits:
        raise MisfitError(f"tensor {matrix.module}.{part} holds numbers of more than the {bits} bits in config.json")
    return codes
