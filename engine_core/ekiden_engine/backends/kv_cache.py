"""The pool's memory as the kernels see it: a view for each layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.cache.placement import Place, Placement
from ekiden_engine.cache.specs import StateSpec
from ekiden_transport.kv.pool import KvPool


@dataclass(frozen=True)
class LayerKv:
    """One layer's keys and values. The order within a head's block is the backend's own.

    Blocks are reused between kinds of cache, so what a sequence has not written may hold any bits, NaN among them.
    """

    tensor: Tensor  # [KV heads, blocks, BLOCK_SIZE, width], with any strides for the heads and the blocks.
    window_table: int | None = None  # None for the main table.
    num_window_tables: int = 0


@dataclass(frozen=True)
class LayerState:
    """One layer's recurrent state. The order within a page is the backend's own.

    Head h has page `first_page + h` of a sequence's state, whose pages fill its blocks in order.
    """

    pages: Tensor  # [blocks, pages in a block, bytes] uint8, with any stride for the blocks.
    first_page: int


LayerCache = LayerKv | LayerState


class KvCache:
    """A model's cache: its layers' views for the kernels, and the same memory as a pool for the KV links."""

    def __init__(self, placement: Placement, blocks: Tensor, pool: KvPool, dtype: torch.dtype) -> None:
        self.placement = placement
        self.blocks = blocks  # [planes, blocks, bytes] uint8
        self.pool = pool
        self.dtype = dtype
        self.layers = [self._view(place) for place in placement.places]

    def _view(self, place: Place) -> LayerCache:
        num_planes, num_blocks, plane_bytes = self.blocks.shape
        num_heads, head_bytes = place.spec.num_heads, place.head_bytes
        if isinstance(place.spec, StateSpec):
            whole_pages = self.blocks[0, :, : plane_bytes - plane_bytes % head_bytes]
            return LayerState(whole_pages.view(num_blocks, -1, head_bytes), place.start)
        if num_planes > 1:
            heads = self.blocks[place.start // head_bytes :][:num_heads]
        else:
            own = self.blocks[0, :, place.start : place.start + num_heads * head_bytes]
            heads = own.view(num_blocks, num_heads, head_bytes).transpose(0, 1)
        tensor = heads.view(self.dtype).view(num_heads, num_blocks, BLOCK_SIZE, -1)
        return LayerKv(tensor, place.window_table, self.placement.layout.num_window_tables)
