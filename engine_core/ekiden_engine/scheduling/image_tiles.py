"""Where the tiles of a request's pictures lie in its prompt."""

from typing import NamedTuple

from ekiden_transport.protocol.messages import ImageFormat, Submit


class Tile(NamedTuple):
    key: bytes  # Its picture's digest, and its place in the picture.
    pixels: bytes
    positions: list[int]  # Fewer than it has tokens, if the prompt was cut for a handoff.


def place_tiles(request: Submit, format: ImageFormat | None) -> list[Tile]:
    if format is None or not request.images:
        return []
    positions = [at for at, token_id in enumerate(request.prompt_token_ids) if token_id == format.token_id]
    tiles = [
        (each.digest + index.to_bytes(4), tile) for each in request.images for index, tile in enumerate(each.tiles)
    ]
    starts = range(0, len(positions), format.tokens_per_tile)
    return [Tile(*tile, positions[at : at + format.tokens_per_tile]) for tile, at in zip(tiles, starts, strict=False)]
