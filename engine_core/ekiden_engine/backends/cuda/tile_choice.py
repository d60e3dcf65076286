"""Which tile each matmul of a model uses: the one that tuning found, or else the plain one."""

from ekiden_engine.backends.cuda import tiles
from ekiden_engine.backends.cuda.fallbacks import Fallbacks, no_tile, tiles_left
from ekiden_engine.backends.cuda.packing import PackedLinear
from ekiden_engine.backends.cuda.tiles import Limits, Tile
from ekiden_engine.rounding import ceil_div, round_up


class TileChoice:
    """The tiles that one GPU may use under some fallbacks."""

    def __init__(self, limits: Limits, fallbacks: Fallbacks) -> None:
        self.plain_tiles = tiles_left(fallbacks)
        self.tuned: dict[str, dict[int, Tile]] = {}  # By a layer's kind, and then by `tiles.size_class`.
        self._limits = limits
        self._fallbacks = fallbacks

    def best(self, num_rows: int, layer: PackedLinear) -> Tile:
        """The tile for a matmul of `num_rows` rows with this layer."""
        tuned = self.tuned.get(layer.kind, {})
        return tuned.get(tiles.size_class(num_rows, layer.num_experts)) or self.plain(num_rows, layer)

    def plain(self, num_rows: int, layer: PackedLinear) -> Tile:
        """The tile that is chosen by rule, without timing."""
        if layer.num_experts > 1:
            return tiles.choose_expert_tile(self._limits, self.plain_tiles, layer.loads)
        num_rows = round_up(num_rows, tiles.LEAST_ROWS)
        return tiles.choose_tile(num_rows, layer.num_columns, self._limits, self.plain_tiles, layer.loads)

    def candidates(self, most_rows: int, layer: PackedLinear) -> dict[int, list[Tile]]:
        """The tiles to time for each size of step, the plain one first."""
        candidates = {}
        for size in tiles.size_classes(most_rows, layer.num_experts):
            others = tiles.candidates(ceil_div(size, layer.num_experts), layer.num_inputs, self._limits, layer.loads)
            allowed = [tile for tile in others if no_tile(tile) not in self._fallbacks]
            candidates[size] = list(dict.fromkeys([self.plain(size, layer), *allowed]))
        return candidates
