"""Estimates of what engines have cached, in their pools and in their tiers, from the requests that were sent to them.

They need no round trip, and a pool's already knows a prefix that is still being computed. Being wrong costs only time.
"""

from collections import OrderedDict
from weakref import WeakValueDictionary

from ekiden_transport.protocol.cache_key import CacheKey
from ekiden_transport.protocol.messages import EngineInfo, KvTier

_MOST_BLOCKS_OF_A_TIER = 1 << 18  # Each costs about 150 bytes here, and a disk may hold any number.


class PrefixIndex:
    """The blocks that a pool or a tier probably has. As there, the least recently used are dropped first."""

    def __init__(self, info: EngineInfo, tier: KvTier | None = None) -> None:
        self.num_added = 0  # Blocks that were new when they were added.
        self._block_size = info.block_size
        if tier is None:
            self._capacity = info.kv_tokens // info.block_size if info.enable_prefix_caching else 0
        else:
            self._capacity = min(tier.num_tokens // info.block_size, _MOST_BLOCKS_OF_A_TIER)
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, token_ids: list[int], key: CacheKey) -> int:
        """How many of these leading tokens it probably has."""
        num_blocks = 0
        for block_hash in key.quick_block_hashes(token_ids, self._block_size):
            if block_hash not in self._blocks:
                break
            num_blocks += 1
        return num_blocks * self._block_size

    def add(self, token_ids: list[int], key: CacheKey) -> None:
        """Note that it has, or soon will have, the KV of these tokens."""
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


class TierIndexes:
    """One index for each tier of a fleet and version of the weights. It lasts while a member, alive or not, has it."""

    def __init__(self) -> None:
        self._indexes = WeakValueDictionary[tuple[str, str], PrefixIndex]()

    def of(self, info: EngineInfo) -> frozenset[PrefixIndex]:
        """Those of one engine. Engines that share a tier get the same object for it."""
        return frozenset(
            self._indexes.setdefault((tier.id, info.weights), PrefixIndex(info, tier)) for tier in info.kv_tiers
        )
