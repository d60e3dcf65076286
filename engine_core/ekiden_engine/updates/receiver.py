"""The process that receives a trainer's tensors for a `TrainerLink`. It answers its input, and ends with it."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from ekiden_engine.host import return_freed_memory
from ekiden_engine.updates.broadcasts import Announced, read_announcement, receive_packed, receive_singly
from ekiden_engine.updates.new_weights import NewWeights
from ekiden_engine.updates.trainer_group import GlooGroup, NcclGroup, TrainerGroup
from ekiden_transport.errors import InvalidRequestError, first_line
from ekiden_transport.protocol.trainer_messages import Answer, Join, Receive, Start, UpdateCommand, UpdateInfo

_MOST_ERROR_CHARS = 1000


class Receiver:
    """A member of a trainer's group. `note_progress` shows its server that the trainer has not hung."""

    def __init__(self, join: Join, note_progress: Callable[[], None]) -> None:
        self._init = info = join.info
        self._note_progress = note_progress
        self._group: TrainerGroup = (
            GlooGroup(info) if join.gpu_index is None else NcclGroup(info, torch.device("cuda", join.gpu_index))
        )
        self._update: NewWeights | None = None
        self._last_sent: dict[int, list[Announced]] = {}  # By the rank that sent them.

    def carry_out(self, command: UpdateCommand) -> str | None:
        """Return why the update is refused, if it is. After an exception, the two ends may be out of step."""
        if isinstance(command, Receive):
            return self._receive(command.info)
        update, self._update = self._update, None
        try:
            if isinstance(command, Start):
                self._update = NewWeights(Path(command.folder), Path(command.base) if command.base else None)
            elif update is not None:
                update.finish(self._note_progress)
        except Exception as error:
            return first_line(error)
        return None

    def _receive(self, info: UpdateInfo) -> str | None:
        """Even tensors that are refused are received, since the trainer would otherwise wait in its broadcast."""
        if info.src >= self._init.rank_offset:
            raise InvalidRequestError(f"src must be one of the trainer's {self._init.rank_offset} ranks")
        tensors = self._last_sent[info.src] = read_announcement(info) or self._last_sent.get(info.src, [])

        def receive(num_bytes: int) -> Tensor:
            self._note_progress()
            return self._group.receive(num_bytes, info.src)

        if self._init.packed:
            received = receive_packed(tensors, receive, self._init.packed_buffer_size_bytes)
        else:
            received = receive_singly(tensors, receive)
        refusal = None if self._update else "no weight update is under way: none was started, or the last one failed"
        for announced, tensor in zip(tensors, received, strict=True):
            try:
                if self._update is not None:
                    self._update.add(announced.name, tensor)
            except Exception as error:
                refusal, self._update = first_line(error), None
        return refusal


def _read_commands(commands: "queue.SimpleQueue[bytes]") -> None:
    """On a thread of its own, so that the process ends with its server even in a broadcast that hangs."""
    for line in sys.stdin.buffer:
        commands.put(line)
    os._exit(0)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for an answer.
    commands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(commands,), daemon=True).start()
    torch.set_num_threads(1)

    def answer(message: Answer) -> None:
        answers.write(msgspec.json.encode(message) + b"\n")

    doing = "join the trainer's group"
    try:
        receiver = Receiver(msgspec.json.decode(commands.get(), type=Join), lambda: answer(Answer(is_last=False)))
        answer(Answer())
        doing = "receive the trainer's tensors"
        while True:
            refusal = receiver.carry_out(msgspec.json.decode(commands.get(), type=UpdateCommand))
            answer(Answer(error=refusal and refusal[:_MOST_ERROR_CHARS]))
            return_freed_memory()
    except Exception as error:
        answer(Answer(error=f"cannot {doing}: {first_line(error)[:_MOST_ERROR_CHARS]}", has_left=True))
        os._exit(1)  # An orderly exit could wait for ever in the group's teardown.


if __name__ == "__main__":
    main()
