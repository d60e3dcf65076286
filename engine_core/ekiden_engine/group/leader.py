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
from typing import TYPE_CHECKING, Any

from ekiden_engine.backends.cuda.fallbacks import RestartNeededError
from ekiden_engine.config import EngineConfig
from ekiden_engine.group.messages import (
    Allocate,
    CopyBlocks,
    End,
    Forward,
    KvOrder,
    MeasureMemory,
    Pipe,
    SelfTest,
    Setup,
    StepOrder,
    Verdict,
)
from ekiden_transport.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor

    from ekiden_engine.backends.ops import Batch, Ops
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

    def self_test(self, ops: "Ops", exercise: Callable[[], object], max_tokens: int) -> None:
        """Each rank tests its own share on its own GPU. All must end up with the same fallbacks."""
        if not self._is_on_gpu:
            return
        ops.self_test(self._with_followers(SelfTest(max_tokens), exercise), max_tokens)
        verdicts: list[Verdict] = self._answers(Verdict)
        needed = ops.fallbacks.union(*(each.fallbacks for each in verdicts))
        for rank, verdict in enumerate(verdicts, 1):
            if verdict.error is not None and not verdict.needs_restart:
                raise StartupError(f"rank {rank}: {verdict.error}")
        if needed != ops.fallbacks or any(each.needs_restart or each.fallbacks != needed for each in verdicts):
            reasons = (f"rank {rank}: {each.error}" for rank, each in enumerate(verdicts, 1) if each.error)
            raise RestartNeededError(next(reasons, "the ranks have taken different fallbacks"), needed)

    def kv_budget_bytes(self, ops: "Ops", rehearse: Callable[[], object]) -> int | None:
        """The least that any rank has left, since their pools have the same size."""
        own = ops.kv_budget_bytes(self._with_followers(MeasureMemory(), rehearse))
        return None if own is None else min(own, *self._answers(int))

    def allocate(self, num_blocks: int) -> list[str | None]:
        """The source of each other rank's link."""
        self.order(Allocate(num_blocks))
        return self._answers(str | None)

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        self.order(CopyBlocks(pairs))

    def move_kv(self, orders: list[KvOrder], own: Callable[[KvOrder], bytes | bool]) -> list[bytes | bool]:
        """An order for each rank. They are carried out at the same time."""
        with fatal_errors():
            for pipe, order in zip(self._transfers, orders[1:], strict=True):
                pipe.send(order)
            return [own(orders[0]), *(pipe.receive(bytes | bool) for pipe in self._transfers)]

    def _with_followers(self, order: SelfTest | MeasureMemory, steps: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            self.order(order)
            steps()
            self.order(End())

        return run

    def _answers(self, kind: Any) -> list[Any]:
        with fatal_errors():
            return [pipe.receive(kind) for pipe in self._steps]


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
