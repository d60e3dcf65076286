"""The KV pool's blocks, as ids with reference counts, and the prefix cache that lives in the unheld ones."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal

from ekiden_engine.cache.layout import CacheLayout
from ekiden_transport.kv.events import AllBlocksCleared, BlockRemoved, KvEvent
from ekiden_transport.protocol.cache_key import BlockHash

# What a block is cached under. One of a tail has the hash of a block in the main table, and a number of its own.
CacheName = BlockHash | tuple[BlockHash, int]
# What can be cached for a block of tokens: its block of the main table or of each window table, or the state after it.
Kind = Literal["main", "window", "state"]


def block_names(block_hash: BlockHash, kind: Kind, layout: CacheLayout) -> Iterable[CacheName]:
    """The names of all the blocks of one kind that go with a hash."""
    if kind == "window":
        return ((block_hash, table) for table in range(layout.num_window_tables))
    if kind == "state":
        return ((block_hash, -1 - index) for index in range(layout.num_state_blocks))
    return [block_hash]


def short_hash(block_hash: BlockHash) -> int:
    """A block's name in KV events."""
    return int.from_bytes(block_hash[-8:])


class BlockPool:
    """Hands out block ids, counts their holders, and finds the blocks of a prefix by their hashes.

    A block is held, cached (unheld but findable by its hash) or blank. Cached blocks are evicted oldest first.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.events: list[KvEvent] | None = None  # Changes to the prefix cache, if anyone is watching.
        self.pinned: set[int] = set()  # The pin is one of their holders.
        self._holders = [0] * num_blocks
        self._editions = [0] * num_blocks
        self._blank = list(reversed(range(num_blocks)))  # A stack, so that memory already touched is reused first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[CacheName, int] = {}
        self._hash_by_block: dict[int, CacheName] = {}

    @property
    def num_free(self) -> int:
        """How many blocks can be allocated: the blank and the cached ones."""
        return len(self._blank) + len(self._evictable)

    @property
    def num_held(self) -> int:
        """How many blocks are in use, not counting those that only a pin holds."""
        return self.num_blocks - self.num_free - sum(self._holders[block_id] == 1 for block_id in self.pinned)

    def num_holders(self, block_id: int) -> int:
        return self._holders[block_id]

    def editions(self, block_ids: Iterable[int]) -> list[int]:
        """How often each block has left the prefix cache. Until it next does, a published block keeps its bytes."""
        return [self._editions[block_id] for block_id in block_ids]

    def allocate(self) -> int:
        """Take a free block, with one holder. A cached one is evicted only if none is blank."""
        if self._blank:
            block_id = self._blank.pop()
        else:
            block_id, _ = self._evictable.popitem(last=False)
            self._unpublish(block_id)
        self._holders[block_id] = 1
        return block_id

    def allocate_many(self, count: int) -> "array[int]":
        return array("i", [self.allocate() for _ in range(count)])

    def unshare(self, block_id: int, copies: list[tuple[int, int]]) -> int:
        """Swap one holder's share of a block for a new block, and note the copy that must fill it."""
        own = self.allocate()
        copies.append((block_id, own))
        self.release([block_id])
        return own

    def share(self, block_ids: Iterable[int], num_holders: int = 1) -> None:
        """Add holders to blocks that are held or cached."""
        for block_id in block_ids:
            if self._holders[block_id] == 0:
                del self._evictable[block_id]
            self._holders[block_id] += num_holders

    def release(self, block_ids: Sequence[int]) -> None:
        """Take a holder from each block. One that has none left becomes cached if it is published, or else blank."""
        # Last first: a prefix's end is then evicted before the start that it depends on.
        for block_id in reversed(block_ids):
            assert self._holders[block_id] > 0, "a block was released twice"
            self._holders[block_id] -= 1
            if self._holders[block_id] > 0:
                continue
            if block_id in self._hash_by_block:
                self._evictable[block_id] = None
            else:
                self._blank.append(block_id)

    def publish(self, block_id: int, block_hash: CacheName) -> bool:
        """Make a held block findable, now that its KV is complete. Return False if an equal block already is."""
        if block_hash in self._block_by_hash:
            return False
        self._block_by_hash[block_hash] = block_id
        self._hash_by_block[block_id] = block_hash
        return True

    def forget(self, block_ids: Iterable[int]) -> None:
        """Take any of these blocks that are published out of the prefix cache. Held ones stay with their holders."""
        for block_id in block_ids:
            if block_id in self._hash_by_block:
                self._unpublish(block_id)
            if block_id in self._evictable:
                del self._evictable[block_id]
                self._blank.append(block_id)

    def evict_first(self, block_ids: Iterable[int]) -> None:
        """Make any of these blocks that are cached the next to be evicted."""
        for block_id in block_ids:
            if block_id in self._evictable:
                self._evictable.move_to_end(block_id, last=False)

    def pin(self, block_ids: list[int]) -> None:
        """Keep these blocks from eviction, or as many of the first as fit: at most half of the pool is pinned."""
        room = self.num_blocks // 2 - len(self.pinned)
        added = [each for each in block_ids if each not in self.pinned][:room]
        self.share(added)
        self.pinned.update(added)

    def unpin_all(self) -> None:
        self.release(list(self.pinned))
        self.pinned.clear()

    def match(self, block_hashes: Iterable[CacheName]) -> list[int]:
        """The blocks of the longest published prefix."""
        block_ids = []
        for block_hash in block_hashes:
            block_id = self._block_by_hash.get(block_hash)
            if block_id is None:
                break
            block_ids.append(block_id)
        return block_ids

    def find_any(self, names: Iterable[CacheName]) -> list[int]:
        return [self._block_by_hash[name] for name in names if name in self._block_by_hash]

    def clear_cache(self) -> None:
        """Forget every hash and pin. Held blocks stay with their holders."""
        self.unpin_all()
        if self.events is not None:
            self.events.append(AllBlocksCleared())
        self._blank.extend(self._evictable)
        self._evictable.clear()
        for block_id in self._hash_by_block:
            self._editions[block_id] += 1
        self._block_by_hash.clear()
        self._hash_by_block.clear()

    def _unpublish(self, block_id: int) -> None:
        name = self._hash_by_block.pop(block_id)
        del self._block_by_hash[name]
        self._editions[block_id] += 1
        if self.events is not None and not isinstance(name, tuple):
            self.events.append(BlockRemoved([short_hash(name)]))
