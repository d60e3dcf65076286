"""Reads a request's pictures, within limits, without holding up the event loop."""

import asyncio
import base64
import gc
import weakref
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError
from ekiden_transport.protocol.messages import EngineInfo, Image, ImageFormat
from ekiden_transport.protocol.validation import prompt_too_long
from ekiden_transport.support.extras import install_command

IMAGE_MARK = "<image>"  # What a chat template writes for a picture, and the token that its embeddings replace.
MAX_FILE_BYTES = 24 << 20
MAX_REQUEST_BYTES = 200 << 20
MAX_HELD_BYTES = 2 << 30  # A file of a few bytes becomes megabytes of tiles.
_FETCH_TIMEOUT_S = 10
_DECODED_AT_ONCE = 2


class Picture(NamedTuple):
    """One image of a request, cut into tiles, with the text that stands for it in the prompt."""

    image: Image
    text: str


class ImageReader:
    """Fetches and decodes the images of requests, and bounds the memory that open requests hold in them.

    `allowed_hosts` lists the hosts that may be fetched from, separated by commas.
    """

    def __init__(self, info: EngineInfo, allowed_hosts: str | None = None) -> None:
        self._info = info
        self._hosts = {host.strip().lower().strip("[]") for host in (allowed_hosts or "").split(",")} - {""}
        self._decoders = asyncio.Semaphore(_DECODED_AT_ONCE)
        self._held = weakref.WeakValueDictionary[int, Image]()

    async def read_all(self, sources: Sequence[tuple[str | bytes, bool]], field: str) -> list[Picture]:
        """Read a request's images in order. `field` is the request's field to blame in an error.

        Each source is a URL or a file's bytes, paired with whether the image may be cut into tiles.
        """
        if not sources:
            return []
        format = self._info.image_format
        if format is None:
            raise InvalidRequestError(f"{field} has an image, and this model takes only text", field)
        limit = self._info.max_model_len
        pictures = []
        num_tokens = num_bytes = 0
        for number, (source, splits) in enumerate(sources, 1):
            try:
                picture = await self._read(source, format, splits)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{field}: cannot use image {number}: {error}", field) from None
            pictures.append(picture)
            num_tokens += len(picture.image.tiles) * format.tokens_per_tile
            num_bytes += _size_of(picture.image)
            if num_tokens >= limit:
                raise prompt_too_long(f"{number} images take {num_tokens} tokens, and the context is {limit}", field)
            if num_bytes > MAX_REQUEST_BYTES:
                raise InvalidRequestError(
                    f"{field}: the images take more than {MAX_REQUEST_BYTES >> 20} MiB as tiles", field
                )
        return pictures

    async def _read(self, source: str | bytes, format: ImageFormat, splits: bool) -> Picture:
        try:
            from ekiden_frontend.images.tiling import cut_into_tiles
        except ImportError:
            raise InvalidRequestError(pillow_advice()) from None
        if isinstance(source, str):
            source = _decode_data_url(source) if source[:5].lower() == "data:" else await self._fetch(source)
        async with self._decoders:
            self._check_room()
            image, num_columns = await asyncio.to_thread(cut_into_tiles, source, format, splits)
            self._held[id(image)] = image
        return Picture(image, _placeholder_text(len(image.tiles) - 1, num_columns, format))

    def _check_room(self) -> None:
        def is_full() -> bool:
            return sum(map(_size_of, self._held.values())) > MAX_HELD_BYTES

        if is_full():
            gc.collect()  # A finished request may still be in a cycle.
            if is_full():
                raise EngineUnavailableError(f"open requests hold more than {MAX_HELD_BYTES >> 20} MiB of images")

    async def _fetch(self, address: str) -> bytes:
        import aiohttp
        from yarl import URL

        try:
            url = URL(address)  # The same parse is checked and then used.
            if url.scheme not in ("http", "https") or url.host not in self._hosts:
                raise InvalidRequestError("its URL is neither data: nor on a host in --allowed-media-domains")
            timeout = aiohttp.ClientTimeout(total=_FETCH_TIMEOUT_S)
            data = bytearray()
            async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as response:
                if response.status != 200:
                    raise InvalidRequestError(f"its host answered {response.status}, and redirects are not followed")
                async for piece in response.content.iter_any():
                    data += piece
                    if len(data) > MAX_FILE_BYTES:
                        raise InvalidRequestError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
            return bytes(data)
        except InvalidRequestError:
            raise
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise InvalidRequestError(f"it could not be fetched ({type(error).__name__})") from None


def pillow_advice() -> str:
    return f"images need Pillow, from the vision extra; run `{install_command('vision')}`"


def _size_of(image: Image) -> int:
    return sum(map(len, image.tiles)) + len(image.source)


def _decode_data_url(url: str) -> bytes:
    head, _, data = url.partition(",")
    try:
        return base64.b64decode(unquote_to_bytes(data) + b"==") if head.endswith(";base64") else unquote_to_bytes(data)
    except ValueError:
        raise InvalidRequestError("its data is not base64") from None


def _placeholder_text(num_parts: int, num_columns: int, format: ImageFormat) -> str:
    """The text that stands for an image in Idefics3's prompts: any grid of tiles, and then the whole picture."""
    fence = "<fake_token_around_image>"
    tile = IMAGE_MARK * format.tokens_per_tile
    whole = f"{fence}<global-img>{tile}{fence}"
    if num_columns == 0:
        return whole
    rows = [
        "".join(f"{fence}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(num_columns)) + "\n"
        for row in range(num_parts // num_columns)
    ]
    return "".join(rows) + "\n" + whole


def expand_marks(text: str, pictures: list[Picture], field: str) -> str:
    """Replace each `IMAGE_MARK` in a prompt with the text of the next picture."""
    if not pictures:
        return text
    pieces = text.split(IMAGE_MARK)
    if len(pieces) != len(pictures) + 1:
        raise InvalidRequestError(f"{field} has {len(pictures)} images, but {len(pieces) - 1} of {IMAGE_MARK}", field)
    return pieces[0] + "".join(picture.text + piece for picture, piece in zip(pictures, pieces[1:], strict=True))
