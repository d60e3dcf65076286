"""Builds a warm engine from its config, and logs how long each phase takes."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import track

from ekiden_engine.config import BLOCK_SIZE, EngineConfig
from ekiden_engine.engine import Engine
from ekiden_engine.fingerprint import fingerprint
from ekiden_engine.handoff.wiring import open_links
from ekiden_engine.host import available_cores, available_memory_bytes
from ekiden_engine.models.config import read_model_config
from ekiden_engine.models.files import weight_files
from ekiden_transport.errors import StartupError
from ekiden_transport.messages import Failure, SamplingParams, Submit
from ekiden_transport.peers import Peers

if TYPE_CHECKING:
    from ekiden_engine.backends.ops import Ops

logger = logging.getLogger(__name__)

_DEFAULT_KV_BYTES = 4 << 30


def create_engine(
    config: EngineConfig, folder: Path, peers: Peers, ops: "Ops | None" = None, engines_on_host: int = 1
) -> Engine:
    """`folder` holds the model's files. `ops` replaces the backend that the config would choose."""
    model_config = read_model_config(folder)
    max_model_len = config.context_len(model_config)
    threads = config.threads or available_cores()
    _check_weights_fit(folder, engines_on_host)

    with _phase("Imported the compute libraries"):
        import torch

        from ekiden_engine.backends.cpu.ops import CpuOps
        from ekiden_engine.models.decoder import Decoder
        from ekiden_engine.models.weights import Checkpoint
        from ekiden_engine.runner.runner import Runner

        ops = ops or CpuOps(threads)

    with _phase("Loaded the weights"):
        torch.set_num_threads(threads)
        checkpoint = Checkpoint(folder)
        # Several progress bars would garble one terminal.
        model = Decoder(model_config, checkpoint, ops, max_model_len, _show_progress if engines_on_host == 1 else iter)
        torch.set_num_threads(1)  # From here on, torch's pool must not compete with the kernels' threads.

    block_bytes = model.num_layers * ops.kv_block_bytes(model.heads, BLOCK_SIZE)
    num_blocks = _size_kv_pool(config, max_model_len, block_bytes, engines_on_host)
    kv = ops.allocate_kv(model.num_layers, model.heads, num_blocks, BLOCK_SIZE)
    info = config.describe(
        model_config,
        backend=ops.name,
        threads=threads,
        kv_tokens=num_blocks * BLOCK_SIZE,
        fingerprint=fingerprint(model_config, checkpoint.contents(), ops.name, str(kv.tensor.dtype)),
        pid=os.getpid(),
    )
    with _phase("Compiled or loaded the kernels"):
        engine = Engine(info, Runner(model, ops, kv, info), peers, open_links(config, kv.pool, peers))
        _warm_up(engine)
    logger.info(
        "Engine: %s, %d threads, context of %d tokens, KV pool of %d tokens (up to %.2f GiB)",
        *(ops.name, threads, max_model_len, info.kv_tokens, num_blocks * block_bytes / 2**30),
    )
    return engine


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
        raise StartupError(f"the weights need {needed / 2**30:.1f} GiB, and {available / 2**30:.1f} GiB is available")


def _size_kv_pool(config: EngineConfig, max_model_len: int, block_bytes: int, engines_on_host: int) -> int:
    """By default 4 GiB or one whole context, whichever is more, within half of its share of the memory that is left."""
    available = available_memory_bytes() // engines_on_host // block_bytes
    if config.kv_tokens is not None:
        if config.kv_tokens // BLOCK_SIZE > available:
            raise StartupError(f"--kv-tokens {config.kv_tokens} exceeds memory; {available * BLOCK_SIZE} would fit")
        return config.kv_tokens // BLOCK_SIZE
    context_blocks = -(-max_model_len // BLOCK_SIZE)
    wanted = min(max(_DEFAULT_KV_BYTES // block_bytes, context_blocks), config.max_num_seqs * context_blocks * 4)
    return max(1, min(wanted, available // 2))


def _warm_up(engine: Engine) -> None:
    """Run every kernel once, so that no request waits for the compiler."""
    failures: list[Failure] = []
    engine.on_outputs = lambda outputs: failures.extend(outputs.failures)
    prompt_len = min(2, engine.info.max_sequence_len - 1)
    if prompt_len < 1:
        raise StartupError("--max-model-len must be at least 2")
    engine.add(Submit("warm-up", [0] * prompt_len, SamplingParams(max_tokens=1, logprobs=1)))
    while not engine.is_empty():
        engine.step()
    if failures:
        raise StartupError(f"the model failed its first step: {failures[0].message}")
    engine.reset()
