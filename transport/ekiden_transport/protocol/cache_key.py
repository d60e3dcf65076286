"""The one statement of what the KV of a prefix depends on.

The prefix cache, handoff tickets and the router's estimate each name a prefix in a way of their own. All three names
are made here from one `CacheKey`, so whatever keeps two requests apart in one of them does so in all.
"""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import msgspec

from ekiden_transport.protocol.messages import Image, Submit

BlockHash = bytes


class CacheKey(msgspec.Struct, frozen=True):
    """Everything beside its tokens that shapes a request's KV, or limits who may share it."""

    labels: tuple[str, ...]  # What applies to every position. KV events show these as `extra_keys`.
    image_digests: tuple[bytes, ...]

    @classmethod
    def of(cls, request: Submit) -> Self:
        """The key of a request. Anything new that applies to all of it is one more label here.

        No label may contain NUL or a slash. A salt has no `@` either, so it cannot imitate a label like `adapter@name`.
        The weights are no label: tickets carry the fingerprint, and an update empties the cache.
        """
        labels: tuple[str, ...] = (request.cache_salt,) if request.cache_salt else ()
        if request.adapter is not None:
            labels += (f"adapter@{request.adapter}",)
        return cls(labels, tuple(image.digest for image in request.images))

    def block_hash(self, parent: BlockHash | None, token_ids: Sequence[int], tile_keys: Iterable[bytes]) -> BlockHash:
        """The prefix cache's name for a full block. `parent` is that of the block before it, if there is one.

        `tile_keys` are those of the image tiles with a token in the block, so the text before a picture is shared.
        """
        if parent is None:  # The two kinds of hash start differently, so no label can imitate a chain of blocks.
            parent = hashlib.sha256(b"salt:" + "\0".join(self.labels).encode()).digest()
        return hashlib.sha256(b"block:" + parent + array("i", token_ids).tobytes() + b"".join(tile_keys)).digest()

    def prefix_digest(self, token_ids: Sequence[int]) -> bytes:
        """A ticket's name for a prefix of any length. A frontend checks it too, and may be of another release."""
        labels = "\0".join(self.labels)
        head = f"{labels}/{len(self.image_digests)}/".encode() + b"".join(self.image_digests)
        return hashlib.sha256(head + array("i", token_ids).tobytes()).digest()

    def quick_block_hashes(self, token_ids: Sequence[int], block_size: int) -> Iterator[int]:
        """The router's name for each full block. They are cheap, but may collide, and hold only within one process."""
        block_hash = hash(self)
        for end in range(block_size, len(token_ids) + 1, block_size):
            block_hash = hash((block_hash, *token_ids[end - block_size : end]))
            yield block_hash


def tile_key(image: Image, index: int) -> bytes:
    """The name of one tile of a picture."""
    return image.digest + index.to_bytes(4)
