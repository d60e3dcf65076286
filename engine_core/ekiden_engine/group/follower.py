"""The process of a rank other than the first. It ends with that one."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ekiden_engine.config import BLOCK_SIZE
from ekiden_engine.group.messages import Allocate, CopyBlocks, KvOrder, Pipe, Setup, StepOrder
from ekiden_engine.group.rank_kv import RankKv

if TYPE_CHECKING:
    import torch

_SET_PARENT_DEATH_SIGNAL = 1


def _follow(steps: Pipe, transfers: Pipe) -> None:
    setup: Setup = steps.receive(Setup)
    import torch

    from ekiden_engine.backends.ops import Batch
    from ekiden_engine.group.collectives import Collectives
    from ekiden_engine.models.config import read_model_config
    from ekiden_engine.models.decoder import Decoder
    from ekiden_engine.models.decoder_loader import DecoderLoader
    from ekiden_engine.models.model import Insert
    from ekiden_engine.models.weights import Checkpoint
    from ekiden_engine.startup import open_backend

    torch.set_num_threads(1)
    config, model_config = setup.config, read_model_config(folder := Path(setup.folder))
    ops = open_backend(config, setup.rank)
    ranks = Collectives(setup.rank, config.tensor_parallel_size, setup.store_path, config.device == "cuda")
    loader = DecoderLoader(model_config, Checkpoint(folder), ops, config.quantization == "int8", ranks)
    model = Decoder(loader, config.context_len(model_config))
    kv = ops.allocate_kv(model.num_layers, model.heads, 1, BLOCK_SIZE)  # Enough for a rehearsal.
    while True:
        order = steps.receive(StepOrder)
        if isinstance(order, Allocate):
            kv = ops.allocate_kv(model.num_layers, model.heads, order.num_blocks, BLOCK_SIZE)
            own = RankKv(kv.pool)
            threading.Thread(target=_move_kv, args=(transfers, own, kv.tensor.device), daemon=True).start()
            steps.send(own.source)
        elif isinstance(order, CopyBlocks):
            kv.copy_blocks(order.pairs)
        else:
            # Each is copied out, since kernels are compiled for aligned addresses.
            joined = ranks.receive(kv.tensor, sum(order.lengths), dtype=torch.int32)
            fields: list[Any] = [each.clone() for each in torch.split(joined, order.lengths)]
            batch = Batch(*[*fields, order.num_decodes, order.max_len, order.ends_only])
            inserts = [
                Insert(
                    ops.matrix(ranks.receive(kv.tensor, *shape, dtype=torch.float32)),
                    ranks.receive(kv.tensor, len(batch.token_ids), dtype=torch.int32),
                )
                for shape in order.insert_shapes
            ]
            model.forward(batch, kv.tensor, inserts=inserts)


def _move_kv(transfers: Pipe, own: RankKv, device: "torch.device") -> None:
    import torch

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


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    try:
        _follow(*(Pipe(int(each)) for each in sys.argv[1:]))
    except (EOFError, ConnectionError):
        os._exit(0)
