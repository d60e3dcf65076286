"""Reads a request's pictures, within limits, without holding up the event loop."""

import asyncio
import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ekiden_frontend import budget
from ekiden_frontend.helpers.pool import NUM_HELPERS, CrashError, HelperPool, OutOfTimeError
from ekiden_frontend.images.jobs import DECODE_CPU_S, Job, Outcome
from ekiden_frontend.images.sources import read_url
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import EngineInfo, Image, ImageFormat
from ekiden_transport.protocol.validation import prompt_too_long
from ekiden_transport.support.extras import install_command

IMAGE_MARK = "<image>"  # What a chat template writes for a picture, and the token that its embeddings replace.
MAX_IMAGES_BYTES = 104 << 20  # Of one request's files and tiles. An engine holds another copy of the tiles.
_ROOM_BYTES = budget.MAX_REQUEST_BYTES - (8 << 20)  # The rest is for the request's text.
# The client library spends its own caller's memory, and so takes far more.
_OWN_ROOM_BYTES = 2 << 30
_MAX_OWN_TILES_BYTES = 200 << 20
_LARGE_DECODE_BYTES = 100 << 20  # These go one at a time, since two would leave little of the server's budget.


class Picture(NamedTuple):
    """One image of a request, cut into tiles, with the text that stands for it in the prompt."""

    image: Image
    text: str


class ImageReader:
    """Fetches the images of requests, has helper processes decode them, and charges each request for what that takes.

    `allowed_hosts` lists the hosts that may be fetched from, separated by commas.
    """

    def __init__(self, info: EngineInfo, allowed_hosts: str | None = None) -> None:
        self._info = info
        self._hosts = {host.strip().lower().strip("[]") for host in (allowed_hosts or "").split(",")} - {""}
        self._workers = HelperPool("ekiden_frontend.images.worker")
        self._decodes = asyncio.Semaphore(NUM_HELPERS)
        self._large_decode = asyncio.Lock()

    def close(self) -> None:
        """Stop the helper processes now, rather than when this object goes."""
        self._workers.close()

    async def read_all(self, sources: Sequence[tuple[str | bytes, bool]], field: str) -> list[Picture]:
        """Read a request's images in order. `field` is the request's field to blame in an error.

        Each source is a URL or a file's bytes, paired with whether the image may be cut into tiles.
        """
        if not sources:
            return []
        format = self._info.image_format
        if format is None:
            raise InvalidRequestError(f"{field} has an image, and this model takes only text", field)
        if importlib.util.find_spec("PIL") is None:
            raise InvalidRequestError(f"{field}: {pillow_advice()}", field)
        is_served = budget.current_account() is not None
        num_tiles, num_file_bytes = len(sources), 0  # Each image has one tile at least.

        def check_totals() -> None:
            self._check_tokens(num_tiles * format.tokens_per_tile, field)
            max_bytes = MAX_IMAGES_BYTES if is_served else _MAX_OWN_TILES_BYTES
            if num_file_bytes + num_tiles * 3 * format.tile_size**2 > max_bytes:
                what = "files and tiles" if is_served else "tiles"
                raise InvalidRequestError(f"{field}: the images take more than {max_bytes >> 20} MiB as {what}", field)

        check_totals()
        files = []
        for number, (source, _) in enumerate(sources, 1):
            with _blamed_on(number, field):
                files.append(await read_url(source, self._hosts) if isinstance(source, str) else source)
            if is_served:
                num_file_bytes += len(files[-1])
                check_totals()

        # The room decides a large JPEG's resolution, so it depends on the files alone, and not on how they came. They
        # are counted as they are held at worst: as themselves, and as base64.
        room_bytes = _ROOM_BYTES - num_file_bytes - num_file_bytes * 4 // 3 if is_served else _OWN_ROOM_BYTES
        pictures = []
        for number, (file, (_, splits)) in enumerate(zip(files, sources, strict=True), 1):
            with _blamed_on(number, field):
                outcome, tiles = await self._decode(file, Job(format, splits, max(0, room_bytes)))
            image = Image(tiles, outcome.digest, file if is_served else b"")  # Only a server forwards the file.
            pictures.append(Picture(image, _placeholder_text(len(tiles) - 1, outcome.num_columns, format)))
            room_bytes -= sum(map(len, tiles))
            num_tiles += len(tiles) - 1
            check_totals()
        return pictures

    def _check_tokens(self, num_tokens: int, field: str) -> None:
        limit = self._info.max_model_len
        if num_tokens >= limit:
            raise prompt_too_long(f"its images take at least {num_tokens} tokens, and the context is {limit}", field)

    async def _decode(self, file: bytes, job: Job) -> tuple[Outcome, list[bytes]]:
        measured, _ = await self._ask(replace(job, only_measures=True), file)
        is_large = measured.num_bytes > _LARGE_DECODE_BYTES
        async with self._large_decode if is_large else contextlib.nullcontext(), self._decodes:
            with budget.charged(measured.num_bytes, "decoding an image"):
                outcome, tiles = await self._ask(job, file)
        budget.charge(sum(map(len, tiles)), "its images")
        return outcome, tiles

    async def _ask(self, job: Job, file: bytes) -> tuple[Outcome, list[bytes]]:
        try:
            answer, *tiles = await self._workers.ask(msgspec.msgpack.encode(job), file)
        except OutOfTimeError:
            raise InvalidRequestError(f"decoding it takes more than {DECODE_CPU_S} s") from None
        except CrashError:
            raise InvalidRequestError("it is broken: its decoder crashed") from None
        outcome = msgspec.msgpack.decode(answer, type=Outcome)
        if outcome.problem:
            raise InvalidRequestError(outcome.problem)
        return outcome, tiles


@contextlib.contextmanager
def _blamed_on(number: int, field: str) -> Iterator[None]:
    """Make an error say which image it is about."""
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(f"{field}: cannot use image {number}: {error}", field) from None


def pillow_advice() -> str:
    return f"images need Pillow, from the vision extra; run `{install_command('vision')}`"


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
