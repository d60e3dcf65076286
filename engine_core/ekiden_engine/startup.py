"""Builds a warm engine from its config, and logs how long each phase takes."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace
from rich.console import Console
from rich.progress import track

from ekiden_engine.backends.cuda.fallbacks import parse_fallbacks
from ekiden_engine.backends.cuda.launcher import KernelError
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.checkpoint.config import ModelConfig, read_model_config
from ekiden_engine.checkpoint.files import read_tokenizer_files, weight_bytes
from ekiden_engine.config import EngineConfig
from ekiden_engine.engine import Engine
from ekiden_engine.fingerprint import fingerprint
from ekiden_engine.grammar import Grammars
from ekiden_engine.group.group_kv import GroupPool
from ekiden_engine.group.leader import Group, LeadingModel
from ekiden_engine.handoff.links import open_links
from ekiden_engine.host import available_cores, available_memory_bytes
from ekiden_engine.rounding import ceil_div
from ekiden_engine.speculation.draft_model import locate_draft_model
from ekiden_engine.speculation.drafters import ModelDrafter, NgramDrafter
from ekiden_engine.speculation.speculator import Speculator
from ekiden_transport.errors import StartupError
from ekiden_transport.kv.peers import Peers
from ekiden_transport.protocol.messages import EngineInfo

if TYPE_CHECKING:
    from ekiden_engine.backends.ops import Ops
    from ekiden_engine.checkpoint.weights import Checkpoint
    from ekiden_engine.models.model import Model, Progress
    from ekiden_engine.runner.images import ImageInputs

logger = logging.getLogger(__name__)

_DEFAULT_KV_BYTES = 4 << 30


class Source(NamedTuple):
    config: ModelConfig
    checkpoint: "Checkpoint"


def create_engine(
    config: EngineConfig, folder: Path, peers: Peers, ops: "Ops | None" = None, engines_on_host: int = 1
) -> Engine:
    """`config` comes from `assign_devices`. `ops` replaces the backend that it would choose."""
    model_config = read_model_config(folder)
    config.context_len(model_config)  # Refuses a bad --max-model-len before the slow imports.
    folders = [folder, *filter(None, [locate_draft_model(config, folder)])]
    if config.device != "cuda":
        _check_weights_fit(folders, config.load_format, engines_on_host / (2 if config.quantization else 1))
    config.check_ranks(model_config)
    group = Group(config, folder) if config.tensor_parallel_size > 1 else None
    with _phase("Imported the compute libraries"):
        from ekiden_engine.checkpoint.dummy import open_checkpoint

        ops = ops or open_backend(config)
    files, grammars = {} if config.tokens_only else read_tokenizer_files(folder), None
    if "tokenizer.json" in files and model_config.eos_token_ids and not model_config.pooling:
        grammars = Grammars(files, model_config.vocab_size, model_config.eos_token_ids)
    if not config.reads_weights:
        logger.warning("The weights are random, so the answers mean nothing")
    sources = [Source(read_model_config(each), open_checkpoint(each, config.load_format)) for each in folders]
    return load_engine(config, sources, peers, ops, engines_on_host, grammars, group)


def load_engine(
    config: EngineConfig,
    sources: list[Source],
    peers: Peers,
    ops: "Ops",
    engines_on_host: int = 1,
    grammars: Grammars | None = None,
    group: Group | None = None,
) -> Engine:
    """`sources` are the model, and any draft model."""
    import torch

    from ekiden_engine.backends.ops import KvCache
    from ekiden_engine.runner.runner import Runner
    from ekiden_engine.runner.warm_up import capture_graphs, warm_up

    (model_config, checkpoint), threads = sources[0], config.threads or available_cores()
    unknown: dict[str, Any] = {"kv_tokens": config.context_len(model_config), "fingerprint": {}}
    unknown["rank_pids"] = tuple(group.pids if group else ())
    info = config.describe(
        model_config, ops.default_batched_tokens, backend=ops.name, threads=threads, pid=os.getpid(), **unknown
    )
    try:
        with _phase("Loaded the weights"):
            torch.set_num_threads(threads)
            # Several progress bars would garble one terminal.
            progress = _show_progress if engines_on_host == 1 else iter
            models = [_load_model(sources[0], config, info, ops, progress, group)]
            models += [_load_model(draft, config, info, ops, progress, None) for draft in sources[1:]]
            images = _load_vision(sources[0], ops)
            torch.set_num_threads(1)  # From here on, torch's pool must not compete with the kernels' threads.

        with _phase("Compiled or loaded the kernels"):
            device_bytes = _test_and_measure(models, model_config, images, ops, info, group)
            block_bytes = sum(each.num_layers * ops.kv_block_bytes(each.heads, BLOCK_SIZE) for each in models)
            num_blocks = _size_kv_pool(
                config, info, block_bytes, device_bytes, engines_on_host * config.tensor_parallel_size
            )
            info = replace(info, kv_tokens=num_blocks * BLOCK_SIZE)
            kv, *draft_kvs = (ops.allocate_kv(each.num_layers, each.heads, num_blocks, BLOCK_SIZE) for each in models)
            if group is not None:
                kv = KvCache(kv.tensor, GroupPool(group, kv.pool, models[0].num_layers, model_config.num_kv_heads))
            runners = [Runner(models[0], ops, kv, info, model_config.pooling, images, group)]
            runners += [Runner(models[1], ops, each, info) for each in draft_kvs]
            capture_graphs(runners, ops, info)
            for runner in runners:
                warm_up(runner, info)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{config.model} does not fit in the free memory of GPU {config.device_ids}; try a smaller model"
        ) from None
    except KernelError as error:
        raise StartupError(f"the GPU could not run the kernel {error}") from error
    identity = fingerprint(config, model_config, checkpoint.contents(), ops.name, ops.fallbacks, str(kv.tensor.dtype))
    info = replace(info, fingerprint=identity)
    logger.info(
        "Engine: %s, %d threads, context of %d tokens, KV pool of %d tokens (up to %.2f GiB)",
        *(ops.name, threads, info.max_model_len, info.kv_tokens, num_blocks * block_bytes / 2**30),
    )
    if grammars is not None:
        grammars.wait_until_ready()
    drafter = ModelDrafter(runners[1], info) if draft_kvs else NgramDrafter()
    speculator = Speculator(drafter, info, bool(config.num_speculative_tokens)) if config.speculative else None
    links = open_links(config, info, kv.pool, peers)
    return Engine(info, runners[0], peers, links, grammars=grammars, speculator=speculator, traces=config.enable_debug)


def _test_and_measure(
    models: list["Model"],
    config: ModelConfig,
    images: "ImageInputs | None",
    ops: "Ops",
    info: EngineInfo,
    group: Group | None,
) -> int | None:
    """Run the self-test on every rank, and return the bytes that their GPUs have left for KV. None on the CPU."""
    from ekiden_engine.runner.warm_up import exercise, rehearse

    def exercise_models() -> None:
        exercise(models[0], ops, info, config.pooling, images)
        for draft in models[1:]:
            exercise(draft, ops, info, None, None)

    def rehearse_model() -> None:
        rehearse(models[0], ops, info)

    if group is None:
        ops.self_test(exercise_models, info.max_num_batched_tokens)
        return ops.kv_budget_bytes(rehearse_model)
    group.self_test(ops, exercise_models, info.max_num_batched_tokens)
    return group.kv_budget_bytes(ops, rehearse_model)


def _load_model(
    source: Source, config: EngineConfig, info: EngineInfo, ops: "Ops", progress: "Progress", group: Group | None
) -> "Model":
    from ekiden_engine.models.decoder import Decoder
    from ekiden_engine.models.decoder_loader import DecoderLoader
    from ekiden_engine.models.encoder import Bert

    int8 = config.quantization == "int8"
    if source.config.family.is_encoder:
        return Bert(*source, ops, int8, progress)
    ranks = group.join() if group else None
    model = Decoder(DecoderLoader(*source, ops, int8, ranks, info.vocab_size), info.max_model_len, progress)
    return LeadingModel(model, group, ranks) if group and ranks else model


def _load_vision(source: Source, ops: "Ops") -> "ImageInputs | None":
    from ekiden_engine.models.vision import VisionTower
    from ekiden_engine.runner.images import ImageInputs

    if (vision := source.config.vision) is None:
        return None
    return ImageInputs(VisionTower(vision, source.config.hidden_size, source.checkpoint, ops), ops)


def open_backend(config: EngineConfig, rank: int = 0) -> "Ops":
    if config.device == "cuda":
        from ekiden_engine.backends.cuda.gpu import Gpu
        from ekiden_engine.backends.cuda.self_test.ops import SelfTestingOps

        index = int((config.device_ids or "0").split(",")[rank])
        fallbacks = parse_fallbacks(config.gpu_fallbacks)
        return SelfTestingOps(Gpu(index), config.reproducible, config.gpu_memory_utilization, fallbacks)
    from ekiden_engine.backends.cpu.ops import CpuOps

    return CpuOps(max(1, (config.threads or available_cores()) // config.tensor_parallel_size))


@contextlib.contextmanager
def _phase(done: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.info("%s in %.2f s", done, time.perf_counter() - start)


def _show_progress(layers: range) -> Iterable[int]:
    console = Console(stderr=True)
    return track(layers, "Loading layers", console=console, transient=True) if console.is_terminal else layers


def _check_weights_fit(folders: list[Path], load_format: str, num_copies: float) -> None:
    needed = num_copies * sum(weight_bytes(folder, load_format) for folder in folders)
    available = available_memory_bytes()
    if needed > available:
        raise StartupError(
            f"the weights need {needed / 2**30:.1f} GiB, and {available / 2**30:.1f} GiB is free; try a smaller model"
        )


def _size_kv_pool(
    config: EngineConfig, info: EngineInfo, block_bytes: int, device_bytes: int | None, engines_on_host: int
) -> int:
    """By default all that a GPU has left. On the host: 4 GiB or one context, within half of the engine's share."""
    available = (available_memory_bytes() // engines_on_host if device_bytes is None else device_bytes) // block_bytes
    if config.kv_tokens is not None:
        if config.kv_tokens // BLOCK_SIZE > available:
            raise StartupError(f"--kv-tokens {config.kv_tokens} exceeds memory; {available * BLOCK_SIZE} would fit")
        return config.kv_tokens // BLOCK_SIZE
    if available == 0:
        raise StartupError("the weights leave no memory for KV; on a GPU, see --gpu-memory-utilization")
    context_blocks = ceil_div(info.max_model_len, BLOCK_SIZE)
    if info.embedding_size:  # Nothing stays beyond its prefill, and a model beside it needs the memory.
        return min(available, context_blocks + 2 * (config.max_num_seqs + info.max_num_batched_tokens // BLOCK_SIZE))
    if device_bytes is None:
        available = min(max(_DEFAULT_KV_BYTES // block_bytes, context_blocks), max(1, available // 2))
    return min(available, config.max_num_seqs * context_blocks * 4)
