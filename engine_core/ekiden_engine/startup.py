"""Builds a warm engine from its config, and logs how long each phase takes."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace
from rich.console import Console
from rich.progress import track

from ekiden_engine.config import BLOCK_SIZE, EngineConfig
from ekiden_engine.engine import Engine
from ekiden_engine.fingerprint import fingerprint
from ekiden_engine.grammar import Grammars
from ekiden_engine.handoff.wiring import open_links
from ekiden_engine.host import available_cores, available_memory_bytes
from ekiden_engine.models.config import ModelConfig, read_model_config
from ekiden_engine.models.files import read_tokenizer_files, weight_files
from ekiden_transport.errors import StartupError
from ekiden_transport.peers import Peers

if TYPE_CHECKING:
    from ekiden_engine.backends.ops import Ops
    from ekiden_engine.models.weights import Checkpoint

logger = logging.getLogger(__name__)

_DEFAULT_KV_BYTES = 4 << 30


def create_engine(
    config: EngineConfig, folder: Path, peers: Peers, ops: "Ops | None" = None, engines_on_host: int = 1
) -> Engine:
    """`config` comes from `assign_devices`. `ops` replaces the backend that it would choose."""
    model_config = read_model_config(folder)
    config.context_len(model_config)  # Refuses a bad --max-model-len before the slow imports.
    if config.device != "cuda":
        _check_weights_fit(folder, engines_on_host)
    with _phase("Imported the compute libraries"):
        from ekiden_engine.models.weights import Checkpoint

        ops = ops or _open_backend(config)
    files, eos_token_ids = {} if config.tokens_only else read_tokenizer_files(folder), model_config.eos_token_ids
    grammars = None
    if "tokenizer.json" in files and eos_token_ids:
        grammars = Grammars(files, model_config.vocab_size, eos_token_ids)
    return load_engine(config, model_config, Checkpoint(folder), peers, ops, engines_on_host, grammars)


def load_engine(
    config: EngineConfig,
    model_config: ModelConfig,
    checkpoint: "Checkpoint",
    peers: Peers,
    ops: "Ops",
    engines_on_host: int = 1,
    grammars: Grammars | None = None,
) -> Engine:
    import torch

    from ekiden_engine.models.decoder import Decoder
    from ekiden_engine.runner.runner import Runner
    from ekiden_engine.runner.warm_up import rehearse, warm_up

    threads, max_model_len = config.threads or available_cores(), config.context_len(model_config)
    try:
        with _phase("Loaded the weights"):
            torch.set_num_threads(threads)
            # Several progress bars would garble one terminal.
            progress = _show_progress if engines_on_host == 1 else iter
            model = Decoder(model_config, checkpoint, ops, max_model_len, progress)
            torch.set_num_threads(1)  # From here on, torch's pool must not compete with the kernels' threads.

        with _phase("Compiled or loaded the kernels"):
            unsized = config.describe(
                model_config,
                ops.default_batched_tokens,
                backend=ops.name,
                threads=threads,
                kv_tokens=max_model_len,
                fingerprint={},
                pid=os.getpid(),
            )
            block_bytes = model.num_layers * ops.kv_block_bytes(model.heads, BLOCK_SIZE)
            device_bytes = ops.kv_budget_bytes(lambda: rehearse(model, ops, unsized))
            num_blocks = _size_kv_pool(config, max_model_len, block_bytes, device_bytes, engines_on_host)
            kv = ops.allocate_kv(model.num_layers, model.heads, num_blocks, BLOCK_SIZE)
            identity = fingerprint(model_config, checkpoint.contents(), ops.name, str(kv.tensor.dtype))
            info = replace(unsized, kv_tokens=num_blocks * BLOCK_SIZE, fingerprint=identity)
            runner = Runner(model, ops, kv, info)
            with ops.compiling_variants(info.max_num_batched_tokens):
                warm_up(runner, info)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{config.model} does not fit in the free memory of GPU {config.device_ids}; try a smaller model"
        ) from None
    logger.info(
        "Engine: %s, %d threads, context of %d tokens, KV pool of %d tokens (up to %.2f GiB)",
        *(ops.name, threads, max_model_len, info.kv_tokens, num_blocks * block_bytes / 2**30),
    )
    if grammars is not None:
        grammars.wait_until_ready()
    links = open_links(config, info, kv.pool, peers)
    return Engine(info, runner, peers, links, grammars=grammars, traces=config.enable_debug)


def _open_backend(config: EngineConfig) -> "Ops":
    if config.device == "cuda":
        from ekiden_engine.backends.cuda.gpu import Gpu
        from ekiden_engine.backends.cuda.ops import CudaOps

        return CudaOps(Gpu(int(config.device_ids or 0)), config.reproducible, config.gpu_memory_utilization)
    from ekiden_engine.backends.cpu.ops import CpuOps

    return CpuOps(config.threads or available_cores())


@contextlib.contextmanager
def _phase(done: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.info("%s in %.2f s", done, time.perf_counter() - start)


def _show_progress(layers: range) -> Iterable[int]:
    console = Console(stderr=True)
    return track(layers, "Loading layers", console=console, transient=True) if console.is_terminal else layers


def _check_weights_fit(folder: Path, num_copies: int) -> None:
    needed = num_copies * sum(path.stat().st_size for path in weight_files(folder))
    available = available_memory_bytes()
    if needed > available:
        raise StartupError(
            f"the weights need {needed / 2**30:.1f} GiB, and {available / 2**30:.1f} GiB is free; try a smaller model"
        )


def _size_kv_pool(
    config: EngineConfig, max_model_len: int, block_bytes: int, device_bytes: int | None, engines_on_host: int
) -> int:
    """By default all that a GPU has left. On the host: 4 GiB or one context, within half of the engine's share."""
    available = (available_memory_bytes() // engines_on_host if device_bytes is None else device_bytes) // block_bytes
    if config.kv_tokens is not None:
        if config.kv_tokens // BLOCK_SIZE > available:
            raise StartupError(f"--kv-tokens {config.kv_tokens} exceeds memory; {available * BLOCK_SIZE} would fit")
        return config.kv_tokens // BLOCK_SIZE
    if available == 0:
        raise StartupError("the weights leave no memory for KV; on a GPU, see --gpu-memory-utilization")
    context_blocks = -(-max_model_len // BLOCK_SIZE)
    if device_bytes is None:
        available = min(max(_DEFAULT_KV_BYTES // block_bytes, context_blocks), max(1, available // 2))
    return min(available, config.max_num_seqs * context_blocks * 4)
