"""The format of a tier's files: their names, and the header that vouches for their bytes. docs/kv-tiers.md has it too.

Users keep these files between releases. Raise `VERSION` with any change here, and older files are then misses.
"""

import hashlib
import re
import struct
from collections.abc import Sequence

import xxhash

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.pool import Kind
from ekiden_transport.protocol.cache_key import BlockHash
from ekiden_transport.protocol.fingerprint import fingerprint_digest

VERSION = 1
Buffer = bytes | memoryview

_MAGIC = b"EKIDENKV"
_HEADER = struct.Struct("<8sQQ16s")  # The magic, the version, the payload's length, and the checksum.
HEADER_BYTES = _HEADER.size
_PIECE_BYTES = 4 << 20
_OWN_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{64}\.(main|window|state|[0-9a-f]{16}\.tmp)")


class DamagedFileError(Exception):
    """A file is not what its name promises."""


class Naming:
    """Names the files of one fingerprint. Each holds all that is cached of one kind under one hash.

    Two snapshots of one state may differ in their bytes, so their blocks must never be mixed.
    """

    def __init__(self, fingerprint: dict[str, str], layout: CacheLayout, block_bytes: int) -> None:
        sizes = block_bytes, layout.block_size, layout.window, layout.num_window_tables, layout.num_state_blocks
        identity = " ".join(map(str, (VERSION, fingerprint_digest(fingerprint), *sizes)))
        self.prefix = hashlib.sha256(identity.encode()).hexdigest()[:32] + "-"
        self.layout = layout
        self.block_bytes = block_bytes
        self._num_blocks = {"main": 1, "window": layout.num_window_tables, "state": layout.num_state_blocks}

    def name(self, block_hash: BlockHash, kind: Kind) -> str:
        """The hash covers the tokens, the salt, the adapter and any pictures."""
        return f"{self.prefix}{block_hash.hex()}.{kind}"

    def main_hash(self, name: str) -> BlockHash | None:
        """The hash in a name, if that is of a main table's block under this fingerprint."""
        is_main = name.startswith(self.prefix) and name.endswith(".main")
        return bytes.fromhex(name[len(self.prefix) : -len(".main")]) if is_main else None

    def payload_bytes(self, kind: Kind) -> int:
        return self._num_blocks[kind] * self.block_bytes

    def pieces(self, block_ids: list[int]) -> list[list[int]]:
        """A file's blocks, in the groups that are copied at once. Its payload is `KvPool.read` of each in turn."""
        count = max(1, _PIECE_BYTES // self.block_bytes)
        return [block_ids[first : first + count] for first in range(0, len(block_ids), count)]


def is_own_name(name: str) -> bool:
    """Whether Ekiden gives files such a name. No other file is ever touched."""
    return _OWN_NAME.fullmatch(name) is not None


def make_header(name: str, payload: Sequence[Buffer]) -> bytes:
    """What goes before the payload. The checksum covers the name, so that no file can stand in for another."""
    checksum = xxhash.xxh3_128(name.encode())
    for piece in payload:
        checksum.update(piece)
    return _HEADER.pack(_MAGIC, VERSION, sum(map(len, payload)), checksum.digest())


def parse_file(name: str, contents: memoryview, payload_bytes: int) -> memoryview:
    """The payload of a file that should have one of this length, or else `DamagedFileError`."""
    payload = contents[HEADER_BYTES:]
    if len(payload) != payload_bytes or contents[:HEADER_BYTES] != make_header(name, [payload]):
        raise DamagedFileError(f"{name} is damaged")
    return payload
