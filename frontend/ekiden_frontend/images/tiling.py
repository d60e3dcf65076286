"""Cuts a picture into Idefics3's tiles. The sizes follow those that the model was trained with."""

import hashlib
import io
import math

from ekiden_frontend.images.decoding import LANCZOS, decode_scaled, open_picture
from ekiden_transport.protocol.messages import Image, ImageFormat


def cut_into_tiles(file: io.BytesIO, format: ImageFormat, splits: bool, room_bytes: int) -> tuple[Image, int]:
    """Decode an image file into a grid of tiles, followed by one tile that shows the whole picture.

    Also return the grid's number of columns, which is 0 if there is no grid.
    """
    side = format.tile_size
    picture = decode_scaled(open_picture(file, format, room_bytes), format.longest_edge)
    tiles = []
    num_columns = 0
    if splits and format.splits:
        picture = picture.resize(_in_whole_tiles(picture.size, side), LANCZOS)
        if max(picture.size) > side:
            corners = ((x, y) for y in range(0, picture.height, side) for x in range(0, picture.width, side))
            tiles = [picture.crop((x, y, x + side, y + side)).tobytes() for x, y in corners]
            num_columns = picture.width // side
    tiles.append(picture.resize((side, side), LANCZOS).tobytes())
    return Image(tiles, hashlib.sha256(b"".join(tiles)).digest()), num_columns


def _in_whole_tiles(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The size of about the same shape whose sides are rounded up to whole tiles."""
    ratio = size[0] / size[1]
    long = math.ceil(max(size) / side) * side
    short = int(long / ratio if ratio >= 1 else long * ratio)
    short = max(1, math.ceil(short / side)) * side
    return (long, short) if ratio >= 1 else (short, long)
