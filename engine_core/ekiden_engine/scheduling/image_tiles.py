"""Where the tiles of a request's pictures lie in its prompt."""

import bisect
from typing import NamedTuple

from ekiden_transport.protocol.cache_key import tile_key
from ekiden_transport.protocol.messages import ImageFormat, Submit


class ImageTile(NamedTuple):
    """One square of a picture, and the positions of the prompt that its embeddings fill."""

    key: bytes  # Its `tile_key`.
    pixels: bytes
    positions: list[int]  # Fewer than it has tokens, if the prompt was cut for a handoff.


def place_image_tiles(request: Submit, format: ImageFormat | None) -> list[ImageTile]:
    """Share the prompt's image tokens out among the tiles, in order. A tile beyond a cut prompt is left out."""
    if format is None or not request.images:
        return []
    positions = [at for at, token_id in enumerate(request.prompt_token_ids) if token_id == format.token_id]
    tiles: list[ImageTile] = []
    for image in request.images:
        for index, pixels in enumerate(image.tiles):
            first = len(tiles) * format.tokens_per_tile
            if first >= len(positions):
                return tiles
            tiles.append(ImageTile(tile_key(image, index), pixels, positions[first : first + format.tokens_per_tile]))
    return tiles


def tiles_within(tiles: list[ImageTile], start: int, end: int) -> list[ImageTile]:
    """Those of a prompt's tiles that reach into positions [start, end)."""
    first = bisect.bisect_left(tiles, start, key=lambda tile: tile.positions[-1])
    last = bisect.bisect_left(tiles, end, key=lambda tile: tile.positions[0])
    return tiles[first:last]
