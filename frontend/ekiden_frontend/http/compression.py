"""Decompresses a request's body as it arrives, in pieces whose size does not depend on how well it was compressed."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from starlette.exceptions import HTTPException
from starlette.requests import Request

_PIECE_BYTES = 256 << 10
_MAX_MEMBERS = 1024  # gzip files may be joined end to end.
# Anything else is ignored: clients also put a charset or a media type in this header.
_CODINGS = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress", "dcb", "dcz", "aes128gcm", "exi"}


def read_coding(request: Request) -> str | None:
    """How a request's body is compressed, if it is."""
    listed = ",".join(request.headers.getlist("content-encoding")).lower().split(",")
    match [coding for each in listed if (coding := each.strip()) in _CODINGS]:
        case []:
            return None
        case ["gzip" | "x-gzip"]:
            return "gzip"
        case ["deflate"]:
            return "deflate"
    raise HTTPException(415, "Content-Encoding must be gzip or deflate", {"accept-encoding": "gzip, deflate"})


async def decompress(chunks: AsyncIterator[bytes], coding: str) -> AsyncIterator[bytes]:
    """The body's pieces. Other tasks run in between."""
    member, num_members = None, 0
    try:
        async for data in chunks:
            while data:
                if member is None or member.eof:
                    member, num_members = zlib.decompressobj(_window_bits(coding, data[0])), num_members + 1
                if num_members > _MAX_MEMBERS:
                    raise zlib.error(f"it has more than {_MAX_MEMBERS:,} members")
                yield member.decompress(data, _PIECE_BYTES)
                data = member.unused_data if member.eof else member.unconsumed_tail
                await asyncio.sleep(0)
        if member is not None:
            yield member.flush()
            if not member.eof:
                raise zlib.error("it is cut short")
    except zlib.error as error:
        raise HTTPException(400, f"the body is not valid {coding}, as Content-Encoding says: {error}") from None


def _window_bits(coding: str, first_byte: int) -> int:
    """zlib's way to name a container. `deflate` means zlib's own, which some clients leave out."""
    if coding == "gzip":
        return 16 + zlib.MAX_WBITS
    return zlib.MAX_WBITS if first_byte & 0x0F == zlib.DEFLATED else -zlib.MAX_WBITS
