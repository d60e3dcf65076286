"""An estimate of one engine's prefix cache, from the requests that were sent to it.

It needs no round trip, and it already knows a prefix that is still being computed. Being wrong costs only time.
"""

from collections import OrderedDict

from ekiden_transport.protocol.cache_key import CacheKey
from ekiden_transport.protocol.messages import EngineInfo


class PrefixIndex:
    """The blocks that an engine probably has cached. As in the engine, the least recently used are dropped first."""

    def __init__(self, info: EngineInfo) -> None:
        self.num_added = 0  # Blocks that were new when they were added.
        self._block_size = info.block_size
        self._capacity = info.kv_tokens // info.block_size if info.enable_prefix_caching else 0
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, token_ids: list[int], key: CacheKey) -> int:
        """How many of these leading tokens the engine probably has cached."""
        num_blocks = 0
        for block_hash in key.quick_block_hashes(token_ids, self._block_size):
            if block_hash not in self._blocks:
                break
            num_blocks += 1
        return num_blocks * self._block_size

    def add(self, token_ids: list[int], key: CacheKey) -> None:
        """Note that the engine has, or soon will have, the KV of these tokens."""
        block_hashes = list(key.quick_block_hashes(token_ids, self._block_size))
        for block_hash in reversed(block_hashes):  # A prefix's end is dropped before its start, as in the engine.
            if block_hash not in self._blocks:
                self.num_added += 1
            self._blocks[block_hash] = None
            self._blocks.move_to_end(block_hash)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()
