"""Finds what a body would cost to parse, without building any of its values.

Three bytes of JSON can become a list that takes 64, so a bound on a body's size is no bound on its memory. The
values are counted first, a piece at a time, with a turn for the event loop after each piece.
"""

import asyncio
import re
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ekiden_frontend.budget import RequestTooLargeError

# A body's weight is its number of values, where the kinds that take longer to build count for more.
MAX_WEIGHT = 2_500_000
STRING_WEIGHT = 5  # Keys too.
CONTAINER_WEIGHT = 10
MAX_NESTING = 100
_BYTES_PER_WEIGHT = 48  # A number, and its places in a list and in that list's checked copy.

_PIECE_BYTES = 128 << 10


def _check_weight(weight: int) -> None:
    if weight > MAX_WEIGHT:
        raise RequestTooLargeError(
            f"the body has more than {MAX_WEIGHT:,} values, counting a string or a key as {STRING_WEIGHT} and a list "
            f"or an object as {CONTAINER_WEIGHT}"
        )


# JSON.


def _table(values: dict[bytes, int]) -> npt.NDArray[np.int8]:
    """A value for each byte: that of the key that has it, or else 0."""
    table = np.zeros(256, np.int8)
    for characters, value in values.items():
        table[list(characters)] = value
    return table


_IS_MARK = _table({b'"[]{}:,': 1}).tobytes()
_DEPTH_CHANGES = _table({b"[{": 1, b"]}": -1})
# Every value follows a comma, a colon or a bracket, which counts 1 for it. A string's or container's own mark adds
# the rest.
_WEIGHTS = _table({b",:": 1, b'"': STRING_WEIGHT - 1, b"[{": CONTAINER_WEIGHT})
# Python stores a whole string at the width of its widest character, which the highest byte of its UTF-8 tells.
_WIDTHS = _table({bytes(range(0xC4)): 1, bytes(range(0xC4, 0xF0)): 2, bytes(range(0xF0, 0x100)): 4})
# Each escape that matters becomes as many bytes that are no mark, and that show the character's width.
_ESCAPES = {b"\\\\": b"__", b'\\"': b"__", b"\\u": b"\xc4_", b"\xc4_d": b"\xf0__", b"\xc4_D": b"\xf0__"}


class Outline(NamedTuple):
    """The marks of a JSON text: its brackets, colons and commas outside strings, and each string's closing quote."""

    marks: npt.NDArray[np.uint8]
    places: npt.NDArray[np.int32]  # Of each mark, in bytes.
    depths: npt.NDArray[np.int8]  # How many lists and objects are open after each.
    num_parsed_bytes: int  # Roughly the memory that its values will take.

    def count_bytes_between(self, first: int, last: int) -> int:
        """The part of `num_parsed_bytes` that the values between two marks make up, apart from their text."""
        weight = _WEIGHTS[self.marks[first:last]].sum()
        return int(weight) * _BYTES_PER_WEIGHT


async def weigh_json(body: bytearray) -> Outline:
    """A body's outline, or an error if it has too many values. It stops early where the nesting is out of bounds."""
    scan = _JsonScan(body)
    pieces = [scan.read_piece()]
    while not scan.is_done:
        await asyncio.sleep(0)
        pieces.append(scan.read_piece())
    marks, places, depths = map(np.concatenate, zip(*pieces, strict=True))
    return Outline(marks, places, depths, scan.weight * _BYTES_PER_WEIGHT + scan.num_text_bytes)


class _JsonScan:
    """Finds the marks of a body, and carries what they need from one piece to the next."""

    def __init__(self, body: bytearray) -> None:
        self.is_done = False
        self.weight = 0
        self.num_text_bytes = 0
        self._body = body
        self._offset = 0
        self._depth = 0
        self._is_in_string = False
        self._last_quote = 0
        self._highest_byte = 0  # Since that quote.

    def read_piece(self) -> tuple[npt.NDArray[np.uint8], npt.NDArray[np.int32], npt.NDArray[np.int8]]:
        """The next piece's marks, places and depths."""
        piece, offset = self._next_piece(), self._offset
        data = np.frombuffer(piece, np.uint8)
        if self._is_in_string and b'"' not in piece:  # The middle of a long text, or of a picture.
            places = np.zeros(0, np.intp)
        else:
            places = np.flatnonzero(np.frombuffer(piece.translate(_IS_MARK), np.bool_))
        is_quote = data[places] == ord('"')
        quotes = places[is_quote]
        self._measure_text(data, quotes)
        places = places[np.logical_xor.accumulate(is_quote) == self._is_in_string]  # Those that leave no string open.
        self._is_in_string ^= len(quotes) % 2 == 1

        marks = data[places]
        changes = _DEPTH_CHANGES[marks]
        depths = self._depth + np.cumsum(changes)
        self._depth += int(changes.sum())
        self.weight += int(_WEIGHTS[marks].sum())
        self._offset += len(piece)
        clipped = np.minimum(np.maximum(depths, -1), MAX_NESTING + 2).astype(np.int8)
        is_out_of_bounds = -1 in clipped or MAX_NESTING + 2 in clipped
        if not is_out_of_bounds:
            _check_weight(self.weight)
        self.is_done = is_out_of_bounds or self._offset == len(self._body)
        return marks, (offset + places).astype(np.int32), clipped

    def _next_piece(self) -> bytearray:
        piece = self._body[self._offset : self._offset + _PIECE_BYTES]
        if b"\\" in piece:
            for escape, plain in _ESCAPES.items():
                piece = piece.replace(escape, plain)
            if self._offset + len(piece) < len(self._body):  # An escape that is cut short goes to the next piece.
                piece = piece.removesuffix(b"\\").removesuffix(b"\xc4_")
        return piece

    def _measure_text(self, data: npt.NDArray[np.uint8], quotes: npt.NDArray[np.intp]) -> None:
        """Add the memory of each stretch of text that one of these quotes ends."""
        highest = np.maximum.reduceat(data, np.concatenate(([0], quotes)))
        highest[0] = max(highest[0], self._highest_byte)
        ends = np.concatenate(([self._last_quote], self._offset + quotes))
        self.num_text_bytes += int((ends[1:] - ends[:-1]) @ _WIDTHS[highest[:-1]])
        self._last_quote, self._highest_byte = int(ends[-1]), int(highest[-1])


# msgpack.

_SCALARS = re.compile(
    rb"(?:[\x00-\x7f\xe0-\xff\xc0-\xc3]|[\xcc\xd0].|[\xcd\xd1]..|[\xca\xce\xd2].{4}|[\xcb\xcf\xd3].{8}){1,64}",
    re.DOTALL,
)
# By a value's first byte: its kind, how many bytes then give its length, and what to add to that length.
_HEADERS = {
    **{0x80 + length: ("map", 0, length) for length in range(16)},
    **{0x90 + length: ("array", 0, length) for length in range(16)},
    **{0xA0 + length: ("string", 0, length) for length in range(32)},
    **{0xC4 + power: ("bytes", 1 << power, 0) for power in range(3)},
    **{0xC7 + power: ("bytes", 1 << power, 1) for power in range(3)},
    **{0xD4 + power: ("bytes", 0, 1 + (1 << power)) for power in range(5)},
    **{0xD9 + power: ("string", 1 << power, 0) for power in range(3)},
    **{0xDC + power: ("array", 2 << power, 0) for power in range(2)},
    **{0xDE + power: ("map", 2 << power, 0) for power in range(2)},
}
_STEPS_PER_TURN = 2048


async def weigh_msgpack(body: bytearray) -> int:
    """Roughly the memory that a body will take, or an error if it has too many values."""
    place = weight = num_text_bytes = num_steps = 0
    while place < len(body):
        num_steps += 1
        if num_steps % _STEPS_PER_TURN == 0:
            await asyncio.sleep(0)
        if scalars := _SCALARS.match(body, place):  # Their container has counted them.
            place = scalars.end()
            if place > num_text_bytes + 9 * weight + 9:  # More than it can have held, so the parser will stop.
                break
            continue
        if body[place] not in _HEADERS:  # A number that is cut short, which the parser will report.
            break
        kind, num_length_bytes, length = _HEADERS[body[place]]
        length += int.from_bytes(body[place + 1 : place + 1 + num_length_bytes])
        place += 1 + num_length_bytes
        if kind in ("array", "map"):
            # A map's keys may be numbers, which cost as much as strings once they are hashed.
            weight += CONTAINER_WEIGHT + length * (1 if kind == "array" else STRING_WEIGHT + 1)
        else:
            weight += STRING_WEIGHT - 1
            num_text_bytes += min(length, len(body)) * (4 if kind == "string" else 1)
            place += length
        _check_weight(weight)
    return weight * _BYTES_PER_WEIGHT + num_text_bytes
