"""Unpacks the blocks of each quantized GGUF type into codes, a byte each, and the scales that go with them.

Each type's function takes `blocks`, [blocks, bytes], and fills `codes`, [blocks, values]. It returns them as a `Weight`
with a row for each block. A block's float16 `d` is a factor of all its scales, and `m` of all its minimums.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ekiden_engine.weight import DOUBLED_FP4, Groups, Weight

Bytes = NDArray[np.uint8]

_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The bfloat16 bits of 2^(e - 128), which is half of MXFP4's scale since its table is doubled. Two are subnormal.
_HALVED_POWERS = np.array([0x20, 0x40, *((e - 1) << 7 for e in range(2, 256))], np.int16)


def _q8_0(blocks: Bytes, codes: Bytes) -> Weight:
    _as_items(codes)[:] = _as_items(blocks[:, 2:])
    return Weight(torch.from_numpy(codes.view(np.int8)), (_half(blocks, 0, 32),))


def _q4_0(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 2:], bits=4, run=16, out=codes)
    return Weight(torch.from_numpy(codes), (_half(blocks, 0, 32),), bits=4, zero=8)


def _q4_1(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 4:], bits=4, run=16, out=codes)
    return Weight(torch.from_numpy(codes), (_half(blocks, 0, 32),), bits=4, minimums=(_negated_m(blocks),))


def _q5_0(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 6:], bits=4, run=16, out=codes)
    _put_above(codes, 4, _bits_in_order(blocks[:, 2:6]))
    return Weight(torch.from_numpy(codes), (_half(blocks, 0, 32),), bits=5, zero=16)


def _q5_1(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 8:], bits=4, run=16, out=codes)
    _put_above(codes, 4, _bits_in_order(blocks[:, 4:8]))
    return Weight(torch.from_numpy(codes), (_half(blocks, 0, 32),), bits=5, minimums=(_negated_m(blocks),))


def _q2_k(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 16:80], bits=2, run=32, out=codes)
    nibbles = _packed(blocks[:, :16])
    scales = Groups(torch.from_numpy(nibbles & 15), 16), _half(blocks, 80, 256)
    minimums = Groups(torch.from_numpy(nibbles >> 4), 16), _half(blocks, 82, 256)
    return Weight(torch.from_numpy(codes), scales, bits=2, minimums=minimums)


def _q3_k(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 32:96], bits=2, run=32, out=codes)
    _put_above(codes, 2, _unpack(blocks[:, :32], bits=1, run=32))
    scales = _signed_scales(_unpack(blocks[:, 96:104], bits=4, run=8), _unpack(blocks[:, 104:108], bits=2, run=4), 16)
    return Weight(torch.from_numpy(codes), (scales, _half(blocks, 108, 256)), bits=3, zero=4)


def _q4_k(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 16:], bits=4, run=32, out=codes)
    return _with_six_bit_scales(blocks, codes, bits=4)


def _q5_k(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 48:], bits=4, run=32, out=codes)
    _put_above(codes, 4, _unpack(blocks[:, 16:48], bits=1, run=32))
    return _with_six_bit_scales(blocks, codes, bits=5)


def _q6_k(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, :128], bits=4, run=64, out=codes)
    _put_above(codes, 4, _unpack(blocks[:, 128:192], bits=2, run=32))
    scales = Groups(torch.from_numpy(_packed(blocks[:, 192:208]).view(np.int8)), 16)
    return Weight(torch.from_numpy(codes), (scales, _half(blocks, 208, 256)), bits=6, zero=32)


def _iq4_nl(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 2:], bits=4, run=16, out=codes)
    return Weight(torch.from_numpy(codes), (_half(blocks, 0, 32),), bits=4, table=_IQ4_TABLE)


def _iq4_xs(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 8:], bits=4, run=16, out=codes)
    scales = _signed_scales(_unpack(blocks[:, 4:8], bits=4, run=1), _unpack(blocks[:, 2:4], bits=2, run=1), 32)
    return Weight(torch.from_numpy(codes), (scales, _half(blocks, 0, 256)), bits=4, table=_IQ4_TABLE)


def _mxfp4(blocks: Bytes, codes: Bytes) -> Weight:
    _unpack(blocks[:, 1:], bits=4, run=16, out=codes)
    scales = torch.from_numpy(_HALVED_POWERS[blocks[:, :1]]).view(torch.bfloat16)
    return Weight(torch.from_numpy(codes), (Groups(scales, 32),), bits=4, table=DOUBLED_FP4)


UNPACKERS: dict[str, Callable[[Bytes, Bytes], Weight]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}


def _half(blocks: Bytes, at: int, block_len: int) -> Groups:
    """The float16 that each block has at byte `at`."""
    return Groups(torch.from_numpy(_packed(blocks[:, at : at + 2]).view(np.float16)), block_len)


def _negated_m(blocks: Bytes) -> Groups:
    """Q4_1 and Q5_1 add their `m`, and a `Weight` subtracts its minimum."""
    return Groups(torch.from_numpy(-_packed(blocks[:, 2:4]).view(np.float16)), 32)


def _signed_scales(low_nibbles: Bytes, top_pairs: Bytes, size: int) -> Groups:
    """Scales of 6 bits, which are stored 32 too high."""
    _put_above(low_nibbles, 4, top_pairs)
    return Groups(torch.from_numpy(low_nibbles.view(np.int8) - 32), size)


def _with_six_bit_scales(blocks: Bytes, codes: Bytes, bits: int) -> Weight:
    """Q4_K and Q5_K start with `d`, `m`, and three words that hold 8 scales and 8 minimums of 6 bits.

    The first four scales are the low 6 bits of the first word's bytes, and the first four minimums those of the second.
    The last four of each have their top pairs in what is left of those bytes, and their low nibbles in the third word.
    """
    scales_word, minimums_word, nibbles = _packed(blocks[:, 4:16]).view(np.uint32).T

    def gather(word: NDArray[np.uint32], low_nibbles: NDArray[np.uint32]) -> Groups:
        first, last = word & 0x3F3F3F3F, (word >> 2 & 0x30303030) | (low_nibbles & 0x0F0F0F0F)
        return Groups(torch.from_numpy(np.stack([first, last], 1).view(np.uint8)), 32)

    scales = gather(scales_word, nibbles), _half(blocks, 0, 256)
    minimums = gather(minimums_word, nibbles >> 4), _half(blocks, 2, 256)
    return Weight(torch.from_numpy(codes), scales, bits=bits, minimums=minimums)


def _unpack(field: Bytes, bits: int, run: int, out: Bytes | None = None) -> Bytes:
    """Give each number of `bits` bits in `field` a byte of its own.

    Each `run` bytes hold that many numbers in their lowest bits, the next that many in the bits above, and so on.
    """
    per_byte = 8 // bits
    if out is None:
        out = np.empty((len(field), field.shape[1] * per_byte), np.uint8)
    packed = _packed(field).reshape(-1, run)
    numbers = np.empty_like(packed)
    places = out.reshape(-1, per_byte, run)
    for index in range(per_byte):
        np.right_shift(_as_words(packed), index * bits, out=_as_words(numbers))
        numbers &= (1 << bits) - 1  # This also drops what the shift brought in from the next byte.
        _as_items(places[:, index])[:] = _as_items(numbers)
    return out


def _bits_in_order(field: Bytes) -> Bytes:
    return np.unpackbits(_packed(field), bitorder="little")


def _put_above(low: Bytes, num_low_bits: int, high: Bytes) -> None:
    """Add each number's high bits to its low ones, in place. `high` is used up."""
    words = _as_words(high)
    words <<= num_low_bits
    low |= high.reshape(low.shape)


def _packed(field: Bytes) -> Bytes:
    """A contiguous copy of some columns of the blocks."""
    return _as_items(field).copy().view(np.uint8)


def _as_items(rows: Bytes) -> NDArray[np.void]:
    """Each row as one item. numpy copies these in one loop, where it would start a loop for each short row."""
    return rows.view(f"V{rows.shape[1]}")


def _as_words(contiguous: Bytes) -> NDArray[np.uint16]:
    """Pairs of bytes, since x86 has no vector shift of single ones."""
    return contiguous.reshape(-1).view(np.uint16)
