"""Rank 0's side of a group. A group lives and dies as one engine, so any fault in it ends this process."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ekiden_engine.config import EngineConfig
from ekiden_engine.group.messages import Allocate, CopyBlocks, Forward, KvOrder, Pipe, Setup, StepOrder

if TYPE_CHECKING:
    from torch import Tensor

    from ekiden_engine.backends.ops import Batch
    from ekiden_engine.group.collectives import Collectives
    from ekiden_engine.models.model import Insert, Model

logger = logging.getLogger(__name__)


class Group:
    """The other ranks start at once, so that they import and load beside this one."""

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.size = config.tensor_parallel_size
        self.pids = [os.getpid()]
        self._is_on_gpu = config.device == "cuda"
        self._store_path = f"/proc/{os.getpid()}/fd/{os.memfd_create('ekiden-ranks')}"  # It cannot be left behind.
        self._steps: list[Pipe] = []
        self._transfers: list[Pipe] = []
        for rank in range(1, self.size):
            (steps, their_steps), (transfers, their_transfers) = socket.socketpair(), socket.socketpair()
            with their_steps, their_transfers:
                theirs = their_steps.fileno(), their_transfers.fileno()
                command = [sys.executable, "-P", "-m", "ekiden_engine.group.follower", *map(str, theirs)]
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=theirs, start_new_session=True)
            threading.Thread(target=_end_with, args=(process, rank), daemon=True).start()
            self.pids.append(process.pid)
            self._steps.append(Pipe(steps.detach()))
            self._transfers.append(Pipe(transfers.detach()))
            self._steps[-1].send(Setup(config, str(folder), rank, self._store_path))

    def join(self) -> "Collectives":
        from ekiden_engine.group.collectives import Collectives

        return Collectives(0, self.size, self._store_path, self._is_on_gpu)

    def order(self, order: StepOrder) -> None:
        with fatal_errors():
            for pipe in self._steps:
                pipe.send(order)

    def allocate(self, num_blocks: int) -> list[str | None]:
        """The source of each other rank's link."""
        self.order(Allocate(num_blocks))
        with fatal_errors():
            return [pipe.receive(str | None) for pipe in self._steps]

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        self.order(CopyBlocks(pairs))

    def move_kv(self, orders: list[KvOrder], own: Callable[[KvOrder], bytes | bool]) -> list[bytes | bool]:
        """An order for each rank. They are carried out at the same time."""
        with fatal_errors():
            for pipe, order in zip(self._transfers, orders[1:], strict=True):
                pipe.send(order)
            return [own(orders[0]), *(pipe.receive(bytes | bool) for pipe in self._transfers)]


class LeadingModel:
    """Rank 0's share of a model, which takes the other ranks along."""

    def __init__(self, model: "Model", group: Group, ranks: "Collectives") -> None:
        self.heads, self.num_layers = model.heads, model.num_layers
        self._model, self._group, self._ranks = model, group, ranks

    def forward(
        self,
        batch: "Batch",
        kv: "Tensor",
        after_layer: Callable[[], None] = lambda: None,
        inserts: Sequence["Insert"] = (),
    ) -> "Tensor":
        import torch

        fields = [batch.token_ids, batch.drawn, batch.positions, batch.token_rows, batch.row_starts, batch.table_starts]
        fields.append(batch.block_ids[: max(1, batch.num_block_ids)])
        shapes = [(each.embeddings.shape[0], each.embeddings.shape[1]) for each in inserts]
        self._group.order(Forward(list(map(len, fields)), batch.num_decodes, batch.max_len, batch.ends_only, shapes))
        with fatal_errors():
            self._ranks.broadcast(torch.cat(fields))
            for embeddings, rows in inserts:
                self._ranks.broadcast(embeddings.float().contiguous())
                self._ranks.broadcast(rows)
            # A pause may wait for another rank's GPU, which waits for exchanges that this rank has yet to queue.
            return self._model.forward(batch, kv, (lambda: None) if kv.is_cuda else after_layer, inserts)

    def logits(self, hidden: "Tensor") -> "Tensor":
        return self._model.logits(hidden)


@contextlib.contextmanager
def fatal_errors() -> Iterator[None]:
    """The ranks would be out of step, and no request is to blame."""
    try:
        yield
    except Exception as error:
        logger.error("The group has broken: %r", error)
        os._exit(1)


def _end_with(process: "subprocess.Popen[bytes]", rank: int) -> None:
    logger.error("Rank %d exited with status %d", rank, process.wait())
    os._exit(1)
