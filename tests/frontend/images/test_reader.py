"""What images cost a request: in its URLs, in the helper processes, and in the server's budget."""

import asyncio
import base64
import io
import random
import struct
import zlib
from urllib.parse import quote_from_bytes

import psutil
import pytest
from PIL import Image

from ekiden_frontend import budget
from ekiden_frontend.generation.request import RequestBuilder
from ekiden_frontend.images import reader, sources
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import ImageFormat
from tests.support.engines import make_info


def file_of(picture, format="PNG"):
    picture.save(file := io.BytesIO(), format)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


SMALL = file_of(Image.new("RGB", (40, 30), "red"))
SMALL_URL = "data:image/png;base64," + base64.b64encode(SMALL).decode()


@pytest.fixture(scope="module")
def read_unserved():
    """Reads as the client library does, unless the test opens an account."""
    images = reader.ImageReader(make_info(image_format=ImageFormat(0, 1, 16, 32, True)))
    yield lambda *given: asyncio.run(images.read_all([(each, True) for each in given], "messages"))
    images.close()


@pytest.fixture
def read(read_unserved):
    with budget.Account(budget.Budget()).as_current():
        yield read_unserved


def test_a_data_url_is_the_same_however_it_is_sliced(monkeypatch):
    for seed in range(100):
        rng = random.Random(seed)
        monkeypatch.setattr(sources, "_CHARS_IN_A_TURN", rng.randint(3, 20))
        data = rng.randbytes(rng.randint(0, 90))
        for url in [
            "data:image/png," + quote_from_bytes(data),
            "data:;base64," + base64.b64encode(data).decode().rstrip("="),
            "DATA:image/png;base64," + quote_from_bytes(base64.encodebytes(data), safe=""),
        ]:
            assert asyncio.run(sources.read_url(url, ())) == data


@pytest.mark.parametrize(
    ("url", "words"),
    [("data:;base64,AAAAA", "not base64"), ("data:", "none of JPEG"), ("x" * 20_000, "16384 characters")],
    ids=lambda value: value[:20],
)
def test_a_bad_url_names_its_fault(read, url, words):
    with pytest.raises(InvalidRequestError, match=f"image 2: .*{words}"):
        read(SMALL_URL, url)


def test_a_picture_that_cannot_fit_is_refused_from_its_header(read):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", 8000, 8000, 8, 6, 0, 0, 0))
    with pytest.raises(InvalidRequestError, match=r"8000 x 8000 pixels.* 247 MiB"):
        read(SMALL[:8] + header + png_chunk(b"IDAT", b""))


def test_metadata_that_its_header_does_not_announce_is_bounded_too(read, monkeypatch):
    monkeypatch.setattr(reader, "_ROOM_BYTES", 16 << 20)
    comments = (png_chunk(b"zTXt", b"k%d\0\0" % index + zlib.compress(bytes(10**6))) for index in range(50))
    with pytest.raises(InvalidRequestError, match="15 MiB of memory"):
        read(SMALL[:33] + b"".join(comments) + SMALL[33:])
    assert len(read(SMALL)) == 1


def test_a_phone_photo_of_50_megapixels_fits_in_full_with_its_url(read):
    url = "data:;base64," + base64.b64encode(file_of(Image.new("RGB", (8192, 6144), "white"), "JPEG")).decode()
    account = budget.Account(budget.Budget())
    account.charge(len(url), "its body")
    with account.as_current():
        (picture,) = read(url)
    assert set(b"".join(picture.image.tiles)) == {255}


def test_files_and_tiles_are_charged_until_the_request_ends_and_pixels_only_meanwhile(read):
    shared = budget.Budget()
    with budget.Account(shared).as_current():
        (picture,) = read(SMALL_URL)
        assert shared.num_bytes == len(SMALL) + sum(map(len, picture.image.tiles))
        for _ in range(2):
            budget.Account(shared).charge(budget.MAX_REQUEST_BYTES - (1 << 20), "others")
        with pytest.raises(budget.BudgetSpentError, match="decoding an image"):
            read(SMALL_URL)


def test_the_client_library_is_not_held_to_a_servers_room_and_keeps_no_file(read_unserved, monkeypatch):
    monkeypatch.setattr(reader, "_ROOM_BYTES", 0)
    monkeypatch.setattr(reader, "MAX_IMAGES_BYTES", 0)
    (picture,) = read_unserved(SMALL)
    assert (len(picture.image.tiles), picture.image.source) == (5, b"")
    monkeypatch.setattr(reader, "_MAX_OWN_TILES_BYTES", 5000)
    with pytest.raises(InvalidRequestError, match="MiB as tiles"):
        read_unserved(SMALL, SMALL)


def test_closing_a_builder_ends_its_helpers():
    before = set(psutil.Process().children())
    builder = RequestBuilder(make_info(image_format=ImageFormat(0, 1, 16, 32, True)), None, "there is none")
    asyncio.run(builder.images.read_all([(SMALL, True)], "messages"))
    (helper,) = set(psutil.Process().children()) - before
    asyncio.run(builder.close())
    assert not helper.is_running()


def test_a_request_holds_only_so_many_tiles(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_IMAGES_BYTES", 10_000)
    assert len(read(SMALL, SMALL)) == 2
    with pytest.raises(InvalidRequestError, match="as files and tiles"):
        read(SMALL, SMALL, SMALL)
