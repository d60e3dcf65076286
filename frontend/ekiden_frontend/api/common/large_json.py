"""Writes JSON that may be too large to build at once, such as a reply with logprobs.

In the value to be written, an iterator stands for a list. Its items are made one at a time, as the reader takes them.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import orjson
from starlette.responses import Response, StreamingResponse

from ekiden_frontend.generation.pacing import Pacer

T = TypeVar("T")

_SHORT_LIST = 32
_BLOCK_BYTES = 64 << 10
_PIECES_PER_PAUSE = 1024  # A block of tiny items takes a long time to fill.
_WHOLE_REPLY_BYTES = 1 << 20  # A longer reply is sent in chunks, with no Content-Length.
_GAP = b"\0"  # JSON has this byte nowhere: within a string it is escaped.


def map_lazily(function: Callable[[T], Any], items: Sequence[T]) -> Iterable[Any]:
    """A list for a reply, with an item for each of `items`. A short one is made at once, which is quicker."""
    return list(map(function, items)) if len(items) <= _SHORT_LIST else map(function, items)


async def json_reply(value: Any, headers: Mapping[str, str] | None = None) -> Response:
    """A reply that holds little more than its first megabyte, however long it is."""
    blocks, start = json_blocks(value), bytearray()
    async for block in blocks:
        start += block
        if len(start) > _WHOLE_REPLY_BYTES:
            return StreamingResponse(_prefixed(bytes(start), blocks), headers=headers, media_type="application/json")
    return Response(bytes(start), headers=headers, media_type="application/json")


async def json_blocks(value: Any) -> AsyncIterator[bytes]:
    """The value's JSON, in blocks. Other tasks run in between."""
    pacer, block = Pacer(), bytearray()
    for count, piece in enumerate(_pieces(value), 1):
        block += piece
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
            await pacer.pause()
        elif count % _PIECES_PER_PAUSE == 0:
            await pacer.pause()
    yield bytes(block)


async def _prefixed(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for block in rest:
        yield block


def _pieces(value: Any) -> Iterator[bytes]:
    """orjson writes the value with a gap for each iterator, and then their items are written into the gaps."""
    postponed: list[Iterator[Any]] = []

    def leave_gap(items: Iterator[Any]) -> orjson.Fragment:
        postponed.append(items)
        return orjson.Fragment(_GAP)

    first, *rest = orjson.dumps(value, default=leave_gap).split(_GAP)
    yield from _cut(first)
    for items, after in zip(postponed, rest, strict=True):
        yield b"["
        for index, item in enumerate(items):
            if index:
                yield b","
            yield from _pieces(item)
        yield b"]"
        yield from _cut(after)


def _cut(text: bytes) -> Iterable[bytes]:
    """Pieces of at most a block. A long string would otherwise be copied whole at each step to the socket."""
    if len(text) <= _BLOCK_BYTES:
        return (text,)
    return (text[start : start + _BLOCK_BYTES] for start in range(0, len(text), _BLOCK_BYTES))
