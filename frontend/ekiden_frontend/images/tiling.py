"""Decodes a picture and cuts it into Idefics3's tiles. The sizes follow those that the model was trained with."""

import hashlib
import io
import math

from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as pillow

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import Image, ImageFormat

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_LANCZOS = pillow.Resampling.LANCZOS
# By EXIF orientation. Pillow's own function also rewrites the other tags, and fails on any that is mistyped.
_TO_UPRIGHT = {
    2: pillow.Transpose.FLIP_LEFT_RIGHT,
    3: pillow.Transpose.ROTATE_180,
    4: pillow.Transpose.FLIP_TOP_BOTTOM,
    5: pillow.Transpose.TRANSPOSE,
    6: pillow.Transpose.ROTATE_270,
    7: pillow.Transpose.TRANSVERSE,
    8: pillow.Transpose.ROTATE_90,
}


def cut_into_tiles(data: bytes, format: ImageFormat, splits: bool) -> tuple[Image, int]:
    """Decode an image file into a grid of tiles, followed by one tile that shows the whole picture.

    Also return the grid's number of columns, which is 0 if there is no grid.
    """
    side = format.tile_size
    picture = _decode(data)
    picture = picture.resize(_scaled(picture.size, format.longest_edge), _LANCZOS)
    tiles = []
    num_columns = 0
    if splits and format.splits:
        picture = picture.resize(_in_whole_tiles(picture.size, side), _LANCZOS)
        if max(picture.size) > side:
            corners = ((x, y) for y in range(0, picture.height, side) for x in range(0, picture.width, side))
            tiles = [picture.crop((x, y, x + side, y + side)).tobytes() for x, y in corners]
            num_columns = picture.width // side
    tiles.append(picture.resize((side, side), _LANCZOS).tobytes())
    return Image(tiles, hashlib.sha256(b"".join(tiles)).digest(), data), num_columns


def _decode(data: bytes) -> pillow.Image:
    """Decode an image file to a picture that is upright, in RGB, and on white where it was transparent."""
    try:
        opened = pillow.open(io.BytesIO(data), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS or max(opened.size) > MAX_SIDE:
            raise pillow.DecompressionBombError
        turn = _TO_UPRIGHT.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
        picture = opened if turn is None else opened.transpose(turn)
        if picture.mode.startswith("I"):  # Sixteen-bit greys would be clipped to white.
            picture = picture.convert("I").point(lambda value: value / 257)
        if picture.has_transparency_data:
            picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except pillow.DecompressionBombError:
        raise InvalidRequestError(
            f"it has more than {MAX_PIXELS // 10**6} megapixels, or more than {MAX_SIDE} on one side"
        ) from None
    except UnidentifiedImageError:
        raise InvalidRequestError(f"it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each decoder raises its own.
        raise InvalidRequestError(f"it is broken: {error}") from None


def _scaled(size: tuple[int, int], longest_edge: int) -> tuple[int, int]:
    """The size with the same shape whose longer side is `longest_edge`. The shorter is rounded up to an even number."""
    ratio = size[0] / size[1]
    short = int(longest_edge / ratio if ratio >= 1 else longest_edge * ratio)
    short = max(1, short + short % 2)
    return (longest_edge, short) if ratio >= 1 else (short, longest_edge)


def _in_whole_tiles(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The size of about the same shape whose sides are rounded up to whole tiles."""
    ratio = size[0] / size[1]
    long = math.ceil(max(size) / side) * side
    short = int(long / ratio if ratio >= 1 else long * ratio)
    short = max(1, math.ceil(short / side)) * side
    return (long, short) if ratio >= 1 else (short, long)
