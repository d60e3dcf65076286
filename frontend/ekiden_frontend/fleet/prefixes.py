"""An estimate of one engine's prefix cache, from the requests that were sent to it.

It needs no round trip, and it already knows a prefix that is still being computed. Being wrong costs only time.
"""

from collections import OrderedDict
from collections.abc import Iterator

from ekiden_transport.protocol.messages import EngineInfo, Submit


def cache_scope(request: Submit) -> int:
    """Prompts share KV only within one."""
    return hash((request.cache_salt, *(image.digest for image in request.images)))


class PrefixIndex:
    def __init__(self, info: EngineInfo) -> None:
        self.num_added = 0
        self._block_size = info.block_size
        self._capacity = info.kv_tokens // info.block_size if info.enable_prefix_caching else 0
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, token_ids: list[int], scope: int) -> int:
        """In tokens."""
        num_blocks = 0
        for key in self._keys(token_ids, scope):
            if key not in self._blocks:
                break
            num_blocks += 1
        return num_blocks * self._block_size

    def add(self, token_ids: list[int], scope: int) -> None:
        for key in reversed(list(self._keys(token_ids, scope))):  # A tail goes before its head, as in the engine.
            self.num_added += key not in self._blocks
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def clear(self) -> None:
        self._blocks.clear()

    def _keys(self, token_ids: list[int], scope: int) -> Iterator[int]:
        key, size = scope, self._block_size
        for end in range(size, len(token_ids) + 1, size):
            key = hash((key, *token_ids[end - size : end]))
            yield key
