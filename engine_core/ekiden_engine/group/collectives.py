"""The ranks' exchanges, on torch.distributed."""

import datetime
import os

import torch
from torch import Tensor, distributed

from ekiden_engine.models.ranks import Ranks

_TIMEOUT = datetime.timedelta(hours=1)  # Whoever watches the engine for stalls acts first.


class Collectives(Ranks):
    """One rank's connection to the others. Making it waits until they have all made theirs."""

    def __init__(self, rank: int, size: int, store_path: str, is_on_gpu: bool) -> None:
        self.rank, self.size = rank, size
        for library in ("GLOO", "NCCL"):  # Neither has authentication, and a group is on one host.
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        store = distributed.FileStore(store_path, size)  # type: ignore[attr-defined]
        backend = "nccl" if is_on_gpu else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)

    def sum(self, x: Tensor) -> Tensor:
        """Gather every rank's `x`, and add them in rank order.

        An all-reduce would choose its order by the message's size, and so by the batch.
        """
        first, *others = self.gather(x)
        total = first.float()
        for part in others:
            total += part
        return x.copy_(total)

    def gather(self, x: Tensor) -> list[Tensor]:
        parts = list(x.new_empty(self.size * len(x), x.shape[1]).chunk(self.size))
        distributed.all_gather(parts, x.contiguous())
        return parts

    def wait_for_all(self, like: Tensor) -> None:
        """Hold up what follows on the device of `like`, until every rank has done all that came before."""
        self.gather(like.new_zeros((1, 1), dtype=torch.float32))

    def broadcast(self, values: Tensor) -> None:
        """On rank 0: send a tensor to all the others."""
        distributed.broadcast(values, 0)

    def receive(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """On another rank: the tensor that rank 0 broadcasts next, on the device of `like`."""
        values = like.new_empty(shape, dtype=dtype)
        distributed.broadcast(values, 0)
        return values
