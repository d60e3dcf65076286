"""The process of a rank other than the first. It ends with that one."""

import ctypes
import logging
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import torch

from ekiden_engine.backends.cuda.fallbacks import RestartNeededError
from ekiden_engine.backends.ops import Batch, Ops
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.dummy import open_checkpoint
from ekiden_engine.group.collectives import Collectives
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
from ekiden_engine.group.rank_kv import RankKv
from ekiden_engine.models.decoder import Decoder
from ekiden_engine.models.decoder_loader import DecoderLoader
from ekiden_engine.models.model import Insert
from ekiden_engine.startup import open_backend
from ekiden_transport.errors import StartupError

_SET_PARENT_DEATH_SIGNAL = 1


class Follower:
    """Holds one rank's share of the model, and carries out rank 0's orders on it."""

    def __init__(self, setup: Setup, ops: Ops, steps: Pipe, transfers: Pipe) -> None:
        config, folder = setup.config, Path(setup.folder)
        self._ops, self._steps, self._transfers = ops, steps, transfers
        self._ranks = Collectives(setup.rank, config.tensor_parallel_size, setup.store_path, config.device == "cuda")
        model_config, checkpoint = read_model_config(folder), open_checkpoint(folder, config.load_format)
        loader = DecoderLoader(model_config, checkpoint, ops, config.quantization == "int8", self._ranks)
        self._model = Decoder(loader, config.context_len(model_config))
        self._allocate(1)  # Enough for a rehearsal.

    def follow(self) -> None:
        """Until `End`, which closes a self-test or a measurement."""
        while not isinstance(order := self._steps.receive(StepOrder), End):
            match order:
                case Forward():
                    self._forward(order)
                case CopyBlocks(pairs):
                    self._kv.copy_blocks(pairs)
                case Allocate(num_blocks):
                    self._allocate(num_blocks)
                    own = RankKv(self._kv.pool)
                    arguments = self._transfers, own, self._kv.tensor.device
                    threading.Thread(target=_move_kv, args=arguments, daemon=True).start()
                    self._steps.send(own.source)
                case MeasureMemory():
                    self._steps.send(self._ops.kv_budget_bytes(self.follow))
                case SelfTest(max_tokens):
                    self._self_test(max_tokens)

    def _allocate(self, num_blocks: int) -> None:
        self._kv = self._ops.allocate_kv(self._model.num_layers, self._model.heads, num_blocks, BLOCK_SIZE)

    def _self_test(self, max_tokens: int) -> None:
        def exercise() -> None:
            self._allocate(1)  # So that the kernel of the KV links is tried too.
            self.follow()

        try:
            self._ops.self_test(exercise, max_tokens)
        except StartupError as error:
            if isinstance(error, RestartNeededError):
                self._steps.send(Verdict(error.fallbacks, error.reason, needs_restart=True))
            else:
                self._steps.send(Verdict(self._ops.fallbacks, str(error)))
            # Rank 0 now ends the group. Until then the error is held, since freeing its tensors could abort CUDA.
            self._steps.receive(End)
        self._steps.send(Verdict(self._ops.fallbacks))

    def _forward(self, order: Forward) -> None:
        ranks, kv = self._ranks, self._kv.tensor
        joined = ranks.receive(kv, sum(order.lengths), dtype=torch.int32)
        # Each is copied out, since kernels are compiled for aligned addresses.
        fields: list[Any] = [each.clone() for each in torch.split(joined, order.lengths)]
        fields += order.num_decodes, order.max_len, order.ends_only
        batch = Batch(*fields)
        inserts = [
            Insert(
                self._ops.matrix(ranks.receive(kv, *shape, dtype=torch.float32)),
                ranks.receive(kv, len(batch.token_ids), dtype=torch.int32),
            )
            for shape in order.insert_shapes
        ]
        self._model.forward(batch, kv, inserts=inserts)


def _move_kv(transfers: Pipe, own: RankKv, device: torch.device) -> None:
    try:
        if device.type == "cuda":  # Each thread has its own current device.
            torch.cuda.set_device(device)
        while True:
            transfers.send(own.carry_out(transfers.receive(KvOrder)))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    torch.set_num_threads(1)
    steps, transfers = (Pipe(int(each)) for each in sys.argv[1:])
    try:
        setup: Setup = steps.receive(Setup)
        logging.basicConfig(format=f"[rank {setup.rank}] %(message)s")
        Follower(setup, open_backend(setup.config, setup.rank), steps, transfers).follow()
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    main()
