"""What rank 0 tells the others, over two pipes: one for steps, and one for KV, which moves while a step runs."""

from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec import Struct

from ekiden_engine.config import EngineConfig
from ekiden_transport.net.keys import Key
from ekiden_transport.support.logs import LogOptions


class Setup(Struct):
    """The first message to a rank: what to load, and how to join the others."""

    config: EngineConfig
    folder: str
    rank: int
    store_path: str
    log: LogOptions


class SelfTest(Struct, tag=True):
    """Run the self-test, whose dry run is the forward passes from here to `End`. Answered by a `Verdict`."""

    max_tokens: int


class Verdict(Struct):
    """How a rank's self-test went."""

    fallbacks: frozenset[str]  # Those that the rank needs.
    error: str | None = None
    needs_restart: bool = False  # Whether a new process with those fallbacks could get past the error.


class MeasureMemory(Struct, tag=True):
    """Measure memory, with the forward pass before `End` as the rehearsal. Answered by the bytes left for KV."""


class End(Struct, tag=True):
    """Closes a `SelfTest` or a `MeasureMemory`."""


class Allocate(Struct, tag=True):
    """Make the rank's KV pool. Answered by the source of the rank's link within the host."""

    num_blocks: int


class CopyBlocks(Struct, tag=True):
    """Copy each (source, target) pair of blocks within the rank's pool."""

    pairs: list[tuple[int, int]]


class Forward(Struct, tag=True):
    """Run a forward pass. The tensors of the batch follow, as broadcasts."""

    batch_header: bytes  # From `Batch.serialize`.


class Logits(Struct, tag=True):
    """Compute the rank's share of some logits. The hidden states follow, as a broadcast."""

    shape: tuple[int, ...]
    dtype: str  # As torch names it.


class Capture(Struct, tag=True):
    """Capture a forward pass as a graph. Answered by why that failed, or by None.

    Its tuples are a `StepSize` and a `Capacity`, whose modules take long to import.
    """

    size: tuple[int, int, int]
    capacity: tuple[Any, ...]
    contents: bytes  # Of rank 0's `BatchBuffer`.


class Replay(Struct, tag=True):
    """Replay the graph of this size, on these contents of rank 0's `BatchBuffer`."""

    size: tuple[int, int, int]
    contents: bytes


class DropGraphs(Struct, tag=True):
    """Forget every graph."""


class Refill(Struct, tag=True):
    """Put the weights of this snapshot in place. Answered by None."""

    folder: str


class ReadAdapter(Struct, tag=True):
    """Load the rank's share of an adapter into host memory. Answered by why that failed, or by None."""

    digest: str
    folder: str


class DropAdapter(Struct, tag=True):
    """Forget an adapter, if the rank has it."""

    digest: str


class FillSlot(Struct, tag=True):
    """Copy an adapter into a slot."""

    slot: int
    digest: str


class Read(Struct, tag=True):
    """Ask for the bytes of the rank's share of these blocks."""

    block_ids: list[int]


class Write(Struct, tag=True):
    """Fill the rank's share of these blocks."""

    block_ids: list[int]
    data: bytes


class Tidy(Struct, tag=True):
    """Unmap the pools of engines that have gone."""


class PullBlocks(Struct, tag=True):
    """Copy blocks from the same rank of another group. With no blocks, it only asks whether that can be reached."""

    source: str
    source_block_ids: list[int]
    target_block_ids: list[int]


class OpenPort(Struct, tag=True):
    """Get ready to exchange KV with ranks on other hosts. Answered by the address at which the rank listens, if any."""

    cluster_key: Key  # As rank 0 read it at the start. Its file may have changed since.
    address: str | None  # None if the rank only fetches.


class StartFetch(Struct, tag=True):
    """Start fetching blocks from the rank of another group that listens at this address."""

    fetch_id: int
    address: str
    source_block_ids: list[int]
    target_block_ids: list[int]


class PollFetches(Struct, tag=True):
    """Ask whether each of these fetches has succeeded. The answer has None for one that is under way."""

    fetch_ids: list[int]


class EndFetch(Struct, tag=True):
    """Forget a fetch, which from now on writes nothing."""

    fetch_id: int


AdapterCommand = ReadAdapter | DropAdapter | FillSlot
_GraphCommand = Capture | Replay | DropGraphs
StepCommand = (
    SelfTest | MeasureMemory | End | Allocate | CopyBlocks | Forward | Logits | Refill | _GraphCommand | AdapterCommand
)
KvCommand = Read | Write | Tidy | PullBlocks | OpenPort | StartFetch | PollFetches | EndFetch
KvAnswer = bytes | bool | list[bool | None]


class Pipe:
    """One end of a blocking connection between rank 0 and another rank."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def send(self, message: Any) -> None:
        self._connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self, kind: Any) -> Any:
        """Wait for the next message, which must be of this type."""
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=kind)
