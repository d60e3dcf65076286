"""Rank 0's side of a group. A group lives and dies as one engine, so any fault in it ends this process."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ekiden_engine.backends.cuda.fallbacks import RestartNeededError
from ekiden_engine.config import EngineConfig
from ekiden_engine.group.messages import (
    Allocate,
    CopyBlocks,
    End,
    KvAnswer,
    KvCommand,
    MeasureMemory,
    Pipe,
    SelfTest,
    Setup,
    StepCommand,
    Verdict,
)
from ekiden_transport.errors import StartupError
from ekiden_transport.support.logs import child_log, finish_child_log, log_options

if TYPE_CHECKING:
    from torch import Tensor

    from ekiden_engine.backends.ops import Ops
    from ekiden_engine.group.collectives import Collectives

logger = logging.getLogger(__name__)


class Group:
    """The processes of the other ranks, and the pipes to them.

    They are started at once, so that they import and load beside this one.
    """

    def __init__(self, config: EngineConfig, folder: Path) -> None:
        self.size = config.tensor_parallel_size
        self.pids = [os.getpid()]
        self._is_on_gpu = config.device == "cuda"
        self._store_path = f"/proc/{os.getpid()}/fd/{os.memfd_create('ekiden-ranks')}"  # It cannot be left behind.
        self._steps: list[Pipe] = []
        self._transfers: list[Pipe] = []
        for rank in range(1, self.size):
            steps, their_steps = socket.socketpair()
            transfers, their_transfers = socket.socketpair()
            log = replace(log_options(), label=f"{log_options().label} rank {rank}".lstrip())
            with their_steps, their_transfers, child_log(log.label) as stderr:
                theirs = their_steps.fileno(), their_transfers.fileno()
                arguments = map(str, (os.getpid(), *theirs))
                command = [sys.executable, "-P", "-m", "ekiden_engine.group.follower", *arguments]
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stderr=stderr, pass_fds=theirs, start_new_session=True
                )
            threading.Thread(target=_end_with, args=(process, rank, log.label), daemon=True).start()
            self.pids.append(process.pid)
            self._steps.append(Pipe(steps.detach()))
            self._transfers.append(Pipe(transfers.detach()))
            self._steps[-1].send(Setup(config, str(folder), rank, self._store_path, log))

    def join(self, ops: "Ops") -> "Collectives":
        """Wait for the other ranks, and return rank 0's connection to them."""
        from ekiden_engine.group.collectives import Collectives, connect

        connect(0, self.size, self._store_path, self._is_on_gpu)
        self._ranks = Collectives(0, self.size, ops)
        return self._ranks

    def send(self, command: StepCommand) -> None:
        """Send a command to every other rank."""
        with fatal_errors():
            for pipe in self._steps:
                pipe.send(command)

    def answers(self, kind: Any) -> list[Any]:
        """Wait for every other rank's answer to a command."""
        with fatal_errors():
            return [pipe.receive(kind) for pipe in self._steps]

    def self_test(self, ops: "Ops", exercise: Callable[[], object], max_tokens: int) -> None:
        """Have each rank test its own share on its own GPU. All must end up with the same fallbacks."""
        if not self._is_on_gpu:
            return
        ops.self_test(self._with_followers(SelfTest(max_tokens), exercise), max_tokens)
        verdicts: list[Verdict] = self.answers(Verdict)
        needed = ops.fallbacks.union(*(each.fallbacks for each in verdicts))
        for rank, verdict in enumerate(verdicts, 1):
            if verdict.error is not None and not verdict.needs_restart:
                raise StartupError(f"rank {rank}: {verdict.error}")
        if needed != ops.fallbacks or any(each.needs_restart or each.fallbacks != needed for each in verdicts):
            reasons = (f"rank {rank}: {each.error}" for rank, each in enumerate(verdicts, 1) if each.error)
            raise RestartNeededError(next(reasons, "the ranks have taken different fallbacks"), needed)

    def kv_budget_bytes(self, ops: "Ops", rehearse: Callable[[], object]) -> int | None:
        """The least memory that any rank has left for KV, since their pools have the same size."""
        own = ops.kv_budget_bytes(self._with_followers(MeasureMemory(), rehearse))
        return None if own is None else min(own, *self.answers(int))

    def allocate(self, num_blocks: int) -> list[str | None]:
        """Have the other ranks make their KV pools, and return the source of each one's link."""
        self.send(Allocate(num_blocks))
        return self.answers(str | None)

    def copy_blocks(self, pairs: list[tuple[int, int]], blocks: "Tensor") -> None:
        """Have the other ranks copy these blocks within their pools. `blocks` is this rank's pool.

        The step must not end before they have, since a link may then write to any block that it frees.
        """
        self.send(CopyBlocks(pairs))
        with fatal_errors():
            self._ranks.wait_for_all(blocks)

    def move_kv(self, commands: list[KvCommand], own: Callable[[KvCommand], KvAnswer]) -> list[KvAnswer]:
        """Have each rank carry out its command, all at the same time, and return their answers. `own` is rank 0."""
        with fatal_errors():
            for pipe, command in zip(self._transfers, commands[1:], strict=True):
                pipe.send(command)
            return [own(commands[0]), *(pipe.receive(KvAnswer) for pipe in self._transfers)]

    def _with_followers(self, command: SelfTest | MeasureMemory, steps: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            self.send(command)
            steps()
            self.send(End())

        return run


@contextlib.contextmanager
def fatal_errors() -> Iterator[None]:
    """End the process if the block raises. The ranks would be out of step, and no request is to blame."""
    try:
        yield
    except Exception as error:
        logger.error("The group has broken: %r", error)
        os._exit(1)


def _end_with(process: "subprocess.Popen[bytes]", rank: int, label: str) -> None:
    status = process.wait()
    finish_child_log(label)
    logger.error("Rank %d exited with status %d", rank, status)
    os._exit(1)
