"""What the launcher hands to the frontend for weight updates and adapters."""

from dataclasses import dataclass

from ekiden_transport.protocol.messages import Snapshot
from ekiden_transport.snapshots import SnapshotStore


@dataclass(frozen=True)
class UpdateSetup:
    """Where snapshots are kept, and what the engines were started with."""

    store: SnapshotStore
    takes_updates: bool  # Without that, there are only the adapters of `--lora-modules`.
    first_weights: Snapshot | None = None  # Those that the engines start from, if they are in the store.
    gpu_index: int | None = None  # A GPU of this host on which to receive a trainer's tensors.
