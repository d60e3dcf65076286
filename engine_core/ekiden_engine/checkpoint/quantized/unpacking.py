"""Gives each packed code a byte of its own, with no temporary larger than the result."""

import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.rounding import ceil_div

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # The output in each nibble of a word, from the lowest.


def count_words(num_codes: int, bits: int) -> int:
    """How many int32 hold that many codes."""
    return ceil_div(num_codes * bits, 32)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """[rows, count] uint8, from rows of bytes or words that are each one stream of codes, lowest bits first."""
    data = packed.contiguous().view(-1).view(torch.uint8).view(len(packed), -1)
    if bits == 8:
        codes = data
    elif bits == 4:
        pairs = data.to(torch.int16)
        pairs |= pairs << 4  # The high nibble moves into the upper byte.
        codes = pairs.bitwise_and_(0x0F0F).view(torch.uint8)
    else:
        codes = _unpack_any(data, bits)
    return codes[:, :count].contiguous()


def unpack_awq(words: Tensor) -> Tensor:
    """[8 * columns, rows] uint8, from AWQ's [rows, columns] int32, each of which holds eight outputs."""
    words = words.T.contiguous()
    codes = torch.empty(len(words), 8, words.shape[1], dtype=torch.uint8)
    for nibble, output in enumerate(_AWQ_ORDER):
        codes[:, output] = words >> 4 * nibble  # This keeps the lowest byte.
    return codes.bitwise_and_(15).flatten(0, 1)


def _unpack_any(data: Tensor, bits: int) -> Tensor:
    """Eight codes of any width fill `bits` bytes, and one code lies in at most two of them."""
    runs = functional.pad(data, (0, -data.shape[1] % bits)).view(len(data), -1, bits)
    codes = torch.empty(*runs.shape[:2], 8, dtype=torch.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        torch.bitwise_right_shift(runs[..., byte], shift, out=codes[..., index])
        if shift + bits > 8:
            codes[..., index] |= runs[..., byte + 1] << (8 - shift)
    return codes.bitwise_and_(2**bits - 1).flatten(1)
