"""Pictures that are decoded in strips, within a bound on memory, have the pixels of those decoded whole."""

import io
import random

import pytest
from PIL import ExifTags, Image, ImageChops, ImageOps

from ekiden_frontend.images import decoding
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import ImageFormat

FORMAT = ImageFormat(0, 1, 16, 32, True)
KINDS = [
    *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
    *(("JPEG", mode, {}) for mode in ("L", "RGB", "CMYK")),
    ("PNG", "P", {"transparency": 3}),
    ("PNG", "RGB", {"transparency": (255, 255, 0)}),
    ("JPEG", "RGB", {"progressive": True}),
    ("WEBP", "RGBA", {}),
    ("GIF", "P", {"transparency": 3}),
    ("BMP", "RGB", {}),
]


def file_of(picture, format, **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decode_whole(data, size):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if picture.mode.startswith("I"):
        picture = picture.convert("I").point(lambda value: value / 257)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB").resize(size, Image.Resampling.LANCZOS)


@pytest.mark.parametrize(("format", "mode", "options"), KINDS, ids=str)
def test_strips_give_the_pixels_of_the_whole_picture(format, mode, options, monkeypatch):
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 500)
    for seed in range(32):
        rng, exif = random.Random(seed), Image.Exif()
        exif[ExifTags.Base.Orientation] = 1 + seed % 8
        size = rng.randint(1, 120), rng.choice([1, 32, rng.randint(1, 120), rng.randint(1, 400)])
        picture = Image.frombytes(mode, size, bytes(rng.choices([0, 3, 128, 255], k=4 * size[0] * size[1])))
        if mode == "P":
            picture.putpalette(rng.randbytes(768))
        data = file_of(picture, format, exif=exif, **options)
        scaled = decoding.decode_scaled(decoding.open_picture(io.BytesIO(data), FORMAT, 1 << 30), FORMAT.longest_edge)
        assert (max(scaled.size), scaled.tobytes()) == (32, decode_whole(data, scaled.size).tobytes())


def test_a_jpeg_that_does_not_fit_is_decoded_smaller_and_another_format_is_refused():
    picture, room_bytes = Image.linear_gradient("L").resize((1601, 1200)).convert("RGB"), 8 << 20
    data = file_of(picture, "JPEG")
    opened = decoding.open_picture(io.BytesIO(data), FORMAT, room_bytes)
    assert (opened.picture.size, opened.num_bytes <= room_bytes) == ((801, 600), True)
    difference = ImageChops.difference(decoding.decode_scaled(opened, 32), decode_whole(data, (32, 24)))
    assert max(difference.tobytes()) <= 2
    assert opened.file.closed
    with pytest.raises(InvalidRequestError, match=r"1601 x 1200 pixels.* 8 MiB"):
        decoding.open_picture(io.BytesIO(file_of(picture, "BMP")[:100]), FORMAT, room_bytes)
