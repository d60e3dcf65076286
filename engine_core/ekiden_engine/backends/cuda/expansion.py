"""Turns a tile of packed codes into float32 values, in registers. The matmul and the embedding lookup share it.

Nothing here needs an instruction that sm_80 lacks, so every GPU runs the same code.
"""

import triton
import triton.language as tl

from ekiden_engine.backends.cuda import tiles

DEPTH = tl.constexpr(tiles.DEPTH)
# A float32 with these bits, and a small integer in its lowest ones, is 2**23 plus that integer. Making it costs less
# than a conversion does.
_BITS_OF_2_23, _2_23 = tl.constexpr(0x4B000000), tl.constexpr(float(1 << 23))
_SIGN_BIT = tl.constexpr(-1 << 31)


@triton.jit
def expand(
    codes: tl.tensor,
    groups: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    num_inputs: tl.tensor,
    stride: tl.tensor,
    form: tl.constexpr,
) -> tl.tensor:
    """The values of [columns, form.bytes_per_tile] `codes`, as [columns, DEPTH].

    `groups` is a `PackedLinear`'s, and has `stride` columns in all. `start` is the first input of the tile, or as
    [columns, 1], that of each column's own tile.
    """
    num_outputs: tl.constexpr = codes.shape[0]
    num_parts: tl.constexpr = DEPTH // form.part_size
    codes = codes.to(tl.int32)
    if form.bytes_per_tile < DEPTH:
        codes = tl.join(codes & 15, codes >> 4)
    codes = tl.reshape(codes, (num_outputs, num_parts, form.part_size))
    parts = tl.arange(0, num_parts)[None, :] * form.part_size
    if groups is not None:
        words = groups + columns[:, None]

    first_minimum: tl.constexpr = form.num_scales + (form.zero is None)
    if form.num_scales > 0:
        scale, words = _product(words, start, parts, num_inputs, stride, form, 0, form.num_scales)
    if form.is_float:
        values = _from_doubled_float4(codes) if form.bytes_per_tile < DEPTH else _from_float8(codes)
    else:
        if form.table is not None:
            codes = _look_up(codes, form.table[0], form.table[1])
        values = (codes | _BITS_OF_2_23).to(tl.float32, bitcast=True)
        if form.zero is None:
            zero, words = _read(words, start, parts, num_inputs, stride, form, form.num_scales)
            values -= (zero + _2_23)[:, :, None]
        else:
            values -= _2_23 + form.zero
    if len(form.fields) > first_minimum:
        minimum, words = _product(words, start, parts, num_inputs, stride, form, first_minimum, len(form.fields))
        scale = tl.broadcast_to(scale[:, :, None], values.shape)
        values = tl.fma(values, scale, tl.broadcast_to(-minimum[:, :, None], values.shape))
    elif form.num_scales > 0:
        values *= scale[:, :, None]
    return tl.reshape(values, (num_outputs, DEPTH))


@triton.jit
def _product(
    words: tl.tensor,
    start: tl.tensor,
    parts: tl.tensor,
    num_inputs: tl.tensor,
    stride: tl.tensor,
    form: tl.constexpr,
    first: tl.constexpr,
    end: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`_read`, for the product of the form's fields from `first` to `end`."""
    product, words = _read(words, start, parts, num_inputs, stride, form, first)
    for index in tl.static_range(first + 1, end):
        factor, words = _read(words, start, parts, num_inputs, stride, form, index)
        product *= factor
    return product, words


@triton.jit
def _read(
    words: tl.tensor,
    start: tl.tensor,
    parts: tl.tensor,
    num_inputs: tl.tensor,
    stride: tl.tensor,
    form: tl.constexpr,
    place: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A field's float32 number for each output and each part of the tile, and where the next field's words begin."""
    field: tl.constexpr = form.fields[place]  # Triton 3.6 could not take it as an argument.
    inputs_per_word: tl.constexpr = field.size * field.groups_per_word
    first = words + tl.cast(start // inputs_per_word, tl.int64) * stride
    word = tl.load(first)
    for index in tl.static_range(1, tl.constexpr(field.words_per_tile)):
        word = tl.where(parts // inputs_per_word == index, tl.load(first + index * stride), word)
    bits = word >> ((start + parts) // field.size % field.groups_per_word * (32 // field.groups_per_word))
    if field.type_name == "uint8":
        number = (bits & 255).to(tl.float32)
    elif field.type_name == "int8":
        number = (bits << 24 >> 24).to(tl.float32)
    elif field.type_name == "float8_e4m3fn":
        number = _from_float8(bits)
    elif field.type_name == "float16":
        number = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif field.type_name == "bfloat16":
        number = (bits << 16).to(tl.float32, bitcast=True)
    else:
        number = bits.to(tl.float32, bitcast=True)
    num_words = tl.cdiv(num_inputs, inputs_per_word * field.words_per_tile) * field.words_per_tile
    return number, words + tl.cast(num_words, tl.int64) * stride


@triton.jit
def _from_float8(bits: tl.tensor) -> tl.tensor:
    """The E4M3 number in the lowest byte.

    With its sign, exponent and fraction moved to a float32's places, only the exponent's bias is wrong: 127 for 7.
    A multiply mends that, for subnormal numbers too.
    """
    moved = (bits << 24 >> 4) & (_SIGN_BIT | 0x7F << 20)
    return moved.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _from_doubled_float4(bits: tl.tensor) -> tl.tensor:
    """Twice the E2M1 number in the lowest nibble, in the same way. Its bias is 1."""
    moved = (bits << 28 >> 6) & (_SIGN_BIT | 0x7 << 22)
    return moved.to(tl.float32, bitcast=True) * 2.0**127


@triton.jit
def _look_up(codes: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Byte `codes` of the 16 in two int64. They are constants, so no memory is read."""
    half = tl.where(codes < 8, tl.full((1,), low, tl.int64), tl.full((1,), high, tl.int64))
    return (half >> (codes & 7) * 8).to(tl.int32) & 255
