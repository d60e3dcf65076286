"""The server's end of a trainer's group, which turns the tensors that are broadcast there into snapshots.

A collective whose peer hangs cannot be interrupted, and a trainer joins its group only once. So the tensors are
received by a process of their own, which can be killed, and which outlives any engine.
"""

import asyncio
import contextlib
import shutil
import sys
from pathlib import Path

import msgspec

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import Snapshot
from ekiden_transport.protocol.trainer_messages import (
    Answer,
    Finish,
    InitInfo,
    Join,
    Receive,
    Start,
    UpdateCommand,
    UpdateInfo,
)
from ekiden_transport.snapshots import SnapshotStore

SILENCE_TIMEOUT_S = 60

_RECEIVER_MODULE = "ekiden_engine.updates.receiver"
_JOIN_AGAIN = "call /init_weight_transfer_engine"


class TrainerLink:
    """Receives one trainer's tensors: `join` once, and for each update `start`, `receive` as often as needed, `finish`.

    Every failure is an `InvalidRequestError`, which trainers do not retry, and drops the update that was under way.
    """

    def __init__(self, store: SnapshotStore, timeout_s: float = SILENCE_TIMEOUT_S) -> None:
        self._store = store
        self._timeout_s = timeout_s
        self._turn = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._folder: Path | None = None  # Of the update under way, as is the base.
        self._base: Snapshot | None = None

    async def join(self, info: InitInfo, gpu_index: int | None) -> None:
        """Leave any earlier group, and join this one. `gpu_index` is one that engines use on this host, if any."""
        if info.world_size != info.rank_offset + 1:
            raise InvalidRequestError(
                f"world_size must be {info.rank_offset + 1}: the server joins as one rank, as /get_world_size says"
            )
        if info.backend == "nccl" and gpu_index is None:
            raise InvalidRequestError("NCCL needs a GPU, and the server has none; use the backend gloo")
        self._kill()  # A call that waits for a trainer which has hung must not hold up its successor.
        async with self._turn:
            await self._leave()
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", _RECEIVER_MODULE),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
            await self._ask(Join(info, None if info.backend == "gloo" else gpu_index))

    async def start(self, base: Snapshot | None) -> None:
        """Begin an update, in place of any unfinished one.

        `base` has the current weights. Tensors that are not sent keep its values, and the others take its types.
        """
        async with self._turn:
            self._drop_update()
            try:
                self._folder = self._store.new_folder()
            except OSError as error:
                raise InvalidRequestError(f"cannot store the tensors in $TMPDIR: {error.strerror}") from None
            self._base = base and self._store.retain(base)
            await self._ask(Start(str(self._folder), base.folder if base else None))

    async def receive(self, info: UpdateInfo) -> None:
        """Return once the trainer has broadcast these tensors."""
        async with self._turn:
            await self._ask(Receive(info))  # Even if none was started, or the trainer's broadcast would be left over.

    def abandon(self) -> None:
        """Drop any update under way, and leave its group: the trainer may be broadcasting what nobody receives."""
        if self._folder is not None:
            self._kill()
            if not self._turn.locked():  # Otherwise the call that has the turn drops it.
                self._drop_update()

    async def finish(self, current: Snapshot | None) -> Snapshot:
        """The new weights, which the caller must release. `current` must still be the `base` of `start`."""
        async with self._turn:
            folder = self._folder
            if folder is None:
                raise InvalidRequestError("no weight update is under way: none was started, or the last one failed")
            if self._base != current:
                self._drop_update()
                raise InvalidRequestError("another update has changed the weights since this one began; start it again")
            await self._ask(Finish())
            try:
                return await asyncio.to_thread(self._store.adopt, folder)
            finally:
                self._drop_update()

    async def close(self) -> None:
        self._kill()
        async with self._turn:
            await self._leave()

    async def _ask(self, command: Join | UpdateCommand) -> None:
        try:
            answer = await self._exchange(command)
        except asyncio.CancelledError:
            self._kill()
            self._process = None
            self._drop_update()
            raise
        if answer.has_left:
            await self._leave()
            raise InvalidRequestError(f"{answer.error}; no weights have changed; {_JOIN_AGAIN} to go on")
        if answer.error is not None:
            self._drop_update()
            raise InvalidRequestError(answer.error)

    async def _exchange(self, command: Join | UpdateCommand) -> Answer:
        process = self._process
        if process is None:
            return Answer(error="the server is in no trainer's group", has_left=True)
        assert process.stdin is not None
        assert process.stdout is not None
        if not process.stdin.is_closing():
            process.stdin.write(msgspec.json.encode(command) + b"\n")
        try:
            async with asyncio.timeout(self._timeout_s) as deadline:
                while line := await process.stdout.readline():
                    answer = msgspec.json.decode(line, type=Answer)
                    if answer.is_last:
                        return answer
                    deadline.reschedule(asyncio.get_running_loop().time() + self._timeout_s)
        except TimeoutError:
            return Answer(error=f"nothing has come from the trainer for {self._timeout_s:g} s", has_left=True)
        return Answer(error="the receiver of the trainer's tensors has ended", has_left=True)

    def _kill(self) -> None:
        if self._process is not None and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def _leave(self) -> None:
        self._kill()
        process, self._process = self._process, None
        if process is not None:
            await process.wait()
        self._drop_update()

    def _drop_update(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._base is not None:
            self._store.release(self._base)
        self._folder = self._base = None
