"""The embeddings that stand in for a step's image tokens."""

import bisect
from collections import OrderedDict

import torch
from torch import Tensor

from ekiden_engine.backends.batch import Insert
from ekiden_engine.backends.ops import Ops
from ekiden_engine.models.vision import VisionTower
from ekiden_engine.scheduling.image_tiles import ImageTile
from ekiden_engine.scheduling.plan import Pause, Row

_CACHED_TILES = 128


class ImageInputs:
    """Runs the vision tower on the image tiles that a step reaches, and remembers the latest."""

    def __init__(self, tower: VisionTower, ops: Ops) -> None:
        self._tower = tower
        self._ops = ops
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()

    def inserts(self, rows: list[Row], pause: Pause) -> tuple[Insert, ...]:
        """An insert for each image tile that has a token in these rows."""
        inserts = []
        num_tokens = sum(row.end - row.start for row in rows)
        row_start = 0
        for row in rows:
            for tile in row.sequence.image_tiles_within(row.start, row.end):
                first = bisect.bisect_left(tile.positions, row.start)
                last = bisect.bisect_left(tile.positions, row.end)
                sources = [-1] * num_tokens
                for index in range(first, last):
                    sources[row_start + tile.positions[index] - row.start] = index
                embeddings = self._encode(tile, pause)
                inserts.append(Insert(embeddings, self._ops.upload(torch.tensor(sources, dtype=torch.int32))))
            row_start += row.end - row.start
        return tuple(inserts)

    def clear(self) -> None:
        """Forget the tiles that it has encoded."""
        self._cache.clear()

    def _encode(self, tile: ImageTile, pause: Pause) -> Tensor:
        if tile.key not in self._cache:
            self._cache[tile.key] = self._tower.encode(tile.pixels, pause)
            if len(self._cache) > _CACHED_TILES:
                self._cache.popitem(last=False)
        self._cache.move_to_end(tile.key)
        return self._cache[tile.key]
