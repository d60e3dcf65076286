"""Decodes an image file and scales it, in little more memory than its pixels take.

Each step of turning a picture upright, laying it on white and scaling it would make a whole copy. So they are done a
strip at a time. Scaling treats the two axes one after the other, and so the pixels come out the same.
"""

import io
from typing import NamedTuple

from PIL import ExifTags, UnidentifiedImageError
from PIL import Image as pillow
from PIL.JpegImagePlugin import JpegImageFile

from ekiden_frontend.images.jobs import too_large
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import ImageFormat

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
LANCZOS = pillow.Resampling.LANCZOS
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_STRIP_PIXELS = 1 << 18
_STRIPS_BYTES = 16 * _STRIP_PIXELS  # A few copies of one strip.
_X, _Y = 0, 1

Size = tuple[int, int]


class _Turn(NamedTuple):
    """How a stored picture is turned upright and back, and whether that swaps its axes."""

    upright: pillow.Transpose
    back: pillow.Transpose
    swaps_axes: bool


_T = pillow.Transpose
# By EXIF orientation. Pillow's own function also rewrites the other tags, and fails on any that is mistyped.
_TURNS = {
    2: _Turn(_T.FLIP_LEFT_RIGHT, _T.FLIP_LEFT_RIGHT, False),
    3: _Turn(_T.ROTATE_180, _T.ROTATE_180, False),
    4: _Turn(_T.FLIP_TOP_BOTTOM, _T.FLIP_TOP_BOTTOM, False),
    5: _Turn(_T.TRANSPOSE, _T.TRANSPOSE, True),
    6: _Turn(_T.ROTATE_270, _T.ROTATE_90, True),
    7: _Turn(_T.TRANSVERSE, _T.TRANSVERSE, True),
    8: _Turn(_T.ROTATE_90, _T.ROTATE_270, True),
}


class OpenedPicture(NamedTuple):
    """A file of which only the header has been read, and the memory that it takes to make tiles of it."""

    file: io.BytesIO
    picture: pillow.Image
    num_bytes: int
    full_size: Size  # The picture's own size is less if it will be decoded at a lower resolution.


def open_picture(file: io.BytesIO, format: ImageFormat, room_bytes: int) -> OpenedPicture:
    """Read a file's header, and refuse it unless it can be decoded in `room_bytes`.

    A JPEG that does not fit is decoded at a half or a quarter of its resolution, which that format can do directly.
    """
    num_file_bytes = file.seek(0, io.SEEK_END)
    for reduction in (1, 2, 4):
        picture = _read_header(file, room_bytes)
        width, height = picture.size
        decoder_bytes = _decoder_bytes(picture, num_file_bytes)
        picture.draft(None, (max(1, width // reduction), max(1, height // reduction)))
        num_bytes = decoder_bytes + _pixel_bytes(picture, format)
        if num_bytes <= room_bytes:
            return OpenedPicture(file, picture, num_bytes, (width, height))
        if not isinstance(picture, JpegImageFile):
            break
    raise InvalidRequestError(f"it has {width} x {height} pixels, and {too_large(room_bytes)}")


def decode_scaled(opened: OpenedPicture, longest_edge: int) -> pillow.Image:
    """The picture, upright, in RGB, on white where it was transparent, and scaled to this length of its longer side."""
    picture = opened.picture
    turn = _TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    picture.load()
    opened.file.close()  # Its memory is freed before the scaled copy takes any.
    swaps_axes = turn is not None and turn.swaps_axes
    # Sizes and axes are those of the stored picture. `across` and `down` are its axes as it is seen upright.
    across, down = (_Y, _X) if swaps_axes else (_X, _Y)
    upright_goal = _scaled((opened.full_size[across], opened.full_size[down]), longest_edge)
    goal = upright_goal[across], upright_goal[down]
    # Each pass rounds, so their order shows in the last bit. This is the order that Pillow's `resize` takes.
    is_down_first = picture.size[down] - goal[down] > max(0, 2 * (picture.size[across] - goal[across]))
    first, second = (down, across) if is_down_first else (across, down)

    halfway_size = (goal[_X], picture.height) if first == _X else (picture.width, goal[_Y])
    has_room = goal[first] <= picture.size[first] and _can_be_overwritten(picture)
    halfway = picture if has_room else pillow.new("RGB", halfway_size)
    _scale_along(first, turn, picture, picture.size, halfway, goal[first])
    scaled = pillow.new("RGB", goal)
    _scale_along(second, turn, halfway, halfway_size, scaled, goal[second])
    halfway.close()
    picture.close()
    return scaled.transpose(turn.upright) if turn else scaled


def _read_header(file: io.BytesIO, room_bytes: int) -> pillow.Image:
    try:
        picture = pillow.open(file, formats=_FORMATS)
        if picture.width * picture.height > MAX_PIXELS or max(picture.size) > MAX_SIDE:
            raise pillow.DecompressionBombError
    except pillow.DecompressionBombError:
        raise InvalidRequestError(
            f"it has more than {MAX_PIXELS // 10**6} megapixels, or more than {MAX_SIDE} on one side"
        ) from None
    except UnidentifiedImageError:
        raise InvalidRequestError(f"it is none of {', '.join(_FORMATS)}") from None
    except OSError as error:
        if "decoder object" in str(error):  # WebP's decoder takes its memory at once, and does not say why it failed.
            raise InvalidRequestError(f"it is broken, or {too_large(room_bytes)}") from None
        raise
    return picture


def _scale_along(
    axis: int, turn: _Turn | None, source: pillow.Image, size: Size, target: pillow.Image, length: int
) -> None:
    """Scale the top left `size` of `source` to `length` along one axis, into `target`, which may be the source."""
    step = max(1, _STRIP_PIXELS // max(size[axis], length))
    for start in range(0, size[1 - axis], step):
        end = min(start + step, size[1 - axis])
        box = (0, start, size[_X], end) if axis == _X else (start, 0, end, size[_Y])
        goal = (length, end - start) if axis == _X else (end - start, length)
        strip = _in_rgb(source.crop(box))
        if turn is None:
            strip = strip.resize(goal, LANCZOS)
        else:
            upright_goal = (goal[_Y], goal[_X]) if turn.swaps_axes else goal
            strip = strip.transpose(turn.upright).resize(upright_goal, LANCZOS).transpose(turn.back)
        target.paste(strip, box[:2])


def _in_rgb(strip: pillow.Image) -> pillow.Image:
    if strip.mode.startswith("I"):  # Sixteen-bit greys would be clipped to white.
        strip = strip.convert("I").point(lambda value: value / 257)
    if strip.has_transparency_data:
        strip = pillow.alpha_composite(pillow.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
    return strip.convert("RGB")


def _can_be_overwritten(picture: pillow.Image) -> bool:
    """Whether RGB pixels that are pasted into the picture come out of `_in_rgb` unchanged."""
    return picture.mode == "RGBA" or (picture.mode == "RGB" and not picture.has_transparency_data)


def _scaled(size: Size, longest_edge: int) -> Size:
    """The size with the same shape whose longer side is `longest_edge`. The shorter is rounded up to an even number."""
    ratio = size[0] / size[1]
    short = int(longest_edge / ratio if ratio >= 1 else longest_edge * ratio)
    short = max(1, short + short % 2)
    return (longest_edge, short) if ratio >= 1 else (short, longest_edge)


def _pixel_bytes(picture: pillow.Image, format: ImageFormat) -> int:
    """The most memory that the picture and its scaled copies take at one time. Pillow pads RGB to four bytes."""
    num_pixels = picture.width * picture.height
    width, height = _scaled(picture.size, format.longest_edge)
    scaling_bytes = num_pixels * _bytes_per_pixel(picture) + 4 * width * height + _STRIPS_BYTES
    if not _can_be_overwritten(picture):
        scaling_bytes += 4 * max(width * picture.height, picture.width * height)
    tiling_bytes = 12 * (width + format.tile_size) * (height + format.tile_size)  # Three copies, in whole tiles.
    return max(scaling_bytes, tiling_bytes)


def _decoder_bytes(picture: pillow.Image, num_file_bytes: int) -> int:
    """The memory that a format's decoder takes beside the picture, with the file itself."""
    num_pixels = picture.width * picture.height
    if isinstance(picture, JpegImageFile):
        if not picture.info.get("progressive"):
            return num_file_bytes
        # It keeps two bytes for each sample. Colours usually have fewer samples than there are pixels.
        samples = [across * down for _, across, down, _ in picture.layer]
        return num_file_bytes + 2 * num_pixels * sum(samples) // max(1, *samples)
    if picture.format == "WEBP":  # It copies the file, and keeps two frames and a copy of one.
        return 2 * num_file_bytes + 12 * num_pixels
    if "loop" in picture.info or picture.format == "GIF":  # An animation keeps what the next frame would be drawn on.
        return num_file_bytes + 2 * num_pixels * _bytes_per_pixel(picture)
    return num_file_bytes


def _bytes_per_pixel(picture: pillow.Image) -> int:
    return {"1": 1, "L": 1, "P": 1, "I;16": 2}.get(picture.mode, 4)
