"""The embeddings that stand in for a step's image tokens."""

import bisect
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from ekiden_engine.backends.ops import Ops
from ekiden_engine.models.model import Insert
from ekiden_engine.models.vision import VisionTower
from ekiden_engine.scheduling.image_tiles import Tile
from ekiden_engine.scheduling.plan import Row

_CACHED_TILES = 128


class ImageInputs:
    def __init__(self, tower: VisionTower, ops: Ops) -> None:
        self._tower = tower
        self._ops = ops
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()

    def inserts(self, rows: list[Row], pause: Callable[[], None]) -> list[Insert]:
        inserts, row_start, num_tokens = [], 0, sum(row.end - row.start for row in rows)
        for row in rows:
            for tile in row.sequence.tiles_within(row.start, row.end):
                sources = [-1] * num_tokens
                for index in range(*(bisect.bisect_left(tile.positions, at) for at in (row.start, row.end))):
                    sources[row_start + tile.positions[index] - row.start] = index
                inserts.append(
                    Insert(self._encode(tile, pause), self._ops.upload(torch.tensor(sources, dtype=torch.int32)))
                )
            row_start += row.end - row.start
        return inserts

    def _encode(self, tile: Tile, pause: Callable[[], None]) -> Tensor:
        if tile.key not in self._cache:
            self._cache[tile.key] = self._tower.encode(tile.pixels, pause)
            if len(self._cache) > _CACHED_TILES:
                self._cache.popitem(last=False)
        self._cache.move_to_end(tile.key)
        return self._cache[tile.key]
