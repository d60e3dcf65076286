"""Gets an image's file from its URL, charging the request for the bytes as they come."""

import asyncio
import base64
import contextlib
import io
import string
from collections.abc import AsyncGenerator, Collection
from urllib.parse import unquote_to_bytes

from ekiden_frontend import budget
from ekiden_transport.errors import InvalidRequestError

MAX_FILE_BYTES = 24 << 20
MAX_ADDRESS_CHARS = 16_384
_FETCH_TIMEOUT_S = 10
_CHARS_IN_A_TURN = 65_536  # Undoing percent escapes takes some 60 bytes for each, so a URL is read in slices.
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/".encode()))


async def read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    """The file in a `data:` URL, or at an address on one of the allowed hosts."""
    file = io.BytesIO()
    pieces = _data_in(url) if url[:5].lower() == "data:" else _download(url, allowed_hosts)
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            if file.tell() + len(piece) > MAX_FILE_BYTES:
                raise InvalidRequestError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
            budget.charge(len(piece), "its images")
            file.write(piece)
    return file.getvalue()


async def _data_in(url: str) -> AsyncGenerator[bytes]:
    """The data of a `data:` URL, in pieces. Base64 may be broken into lines, and need not be padded."""
    start = url.find(",") + 1 or len(url)
    is_base64 = url.endswith(";base64,", 0, start)
    letters = b""  # Base64 that is not decoded yet, because it comes in groups of four.
    while start < len(url):
        end = start + _CHARS_IN_A_TURN
        if end < len(url) and (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        piece = unquote_to_bytes(url[start:end])
        start = end
        if is_base64:
            piece, padding, _ = piece.partition(b"=")
            letters += piece.translate(None, _NOT_BASE64)
            num_whole = len(letters) - len(letters) % 4
            piece, letters = base64.b64decode(letters[:num_whole]), letters[num_whole:]
            if padding:
                start = len(url)
        yield piece
        await asyncio.sleep(0)
    if len(letters) == 1:
        raise InvalidRequestError("its data is not base64")
    yield base64.b64decode(letters + b"==")


async def _download(address: str, allowed_hosts: Collection[str]) -> AsyncGenerator[bytes]:
    import aiohttp
    from yarl import URL

    if len(address) > MAX_ADDRESS_CHARS:
        raise InvalidRequestError(f"its URL is not data:, and has more than {MAX_ADDRESS_CHARS} characters")
    try:
        url = URL(address)  # The same parse is checked and then used.
        if url.scheme not in ("http", "https") or url.host not in allowed_hosts:
            raise InvalidRequestError("its URL is neither data: nor on a host in --allowed-media-domains")
        timeout = aiohttp.ClientTimeout(total=_FETCH_TIMEOUT_S)
        async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as response:
            if response.status != 200:
                raise InvalidRequestError(f"its host answered {response.status}, and redirects are not followed")
            async for piece in response.content.iter_any():
                yield piece
    except InvalidRequestError:
        raise
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise InvalidRequestError(f"it could not be fetched ({type(error).__name__})") from None
