"""What rank 0 tells the others, over two pipes: one for steps, and one for KV, which moves while a step runs."""

from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec import Struct

from ekiden_engine.config import EngineConfig


class Setup(Struct):
    config: EngineConfig
    folder: str
    rank: int
    store_path: str


class SelfTest(Struct, tag=True):
    """The forward passes from here to `End` are the self-test's dry run. Answered by a `Verdict`."""

    max_tokens: int


class Verdict(Struct):
    fallbacks: frozenset[str]  # Those that the rank needs.
    error: str | None = None
    needs_restart: bool = False  # Whether a new process with those fallbacks could get past the error.


class MeasureMemory(Struct, tag=True):
    """The forward pass before `End` is the rehearsal. Answered by the bytes that are left for KV."""


class End(Struct, tag=True):
    pass


class Allocate(Struct, tag=True):
    """Answered by the source of the rank's link within the host."""

    num_blocks: int


class CopyBlocks(Struct, tag=True):
    pairs: list[tuple[int, int]]


class Forward(Struct, tag=True):
    """The batch's integers follow as one broadcast, and then two for each insert."""

    lengths: list[int]
    num_decodes: int
    max_len: int
    ends_only: bool
    insert_shapes: list[tuple[int, int]]


class Read(Struct, tag=True):
    block_ids: list[int]


class Write(Struct, tag=True):
    block_ids: list[int]
    data: bytes


class Tidy(Struct, tag=True):
    """Unmap the pools of engines that have gone."""


class PullBlocks(Struct, tag=True):
    """With no blocks, it only asks whether the source can be reached."""

    source: str
    source_block_ids: list[int]
    target_block_ids: list[int]


StepOrder = SelfTest | MeasureMemory | End | Allocate | CopyBlocks | Forward
KvOrder = Read | Write | Tidy | PullBlocks


class Pipe:
    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def send(self, message: Any) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self, kind: Any) -> Any:
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=kind)
