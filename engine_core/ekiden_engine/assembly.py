"""Puts a warm engine together on an open backend: loads its models, sizes its KV pool, and compiles its steps."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from rich.console import Console
from rich.progress import track

from ekiden_engine.backends.cuda.launcher import KernelError
from ekiden_engine.backends.ops import KvCache, Ops
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.checkpoint.config import ModelConfig
from ekiden_engine.config import EngineConfig
from ekiden_engine.engine import Engine
from ekiden_engine.fingerprint import take_fingerprint
from ekiden_engine.grammar import Grammars
from ekiden_engine.group.group_kv import GroupPool
from ekiden_engine.group.leader import Group, LeadingModel
from ekiden_engine.handoff.links import open_links
from ekiden_engine.host import available_cores, memory_for_pools_bytes
from ekiden_engine.loading import Source, load_model
from ekiden_engine.models.model import Model, Progress
from ekiden_engine.models.vision import VisionTower
from ekiden_engine.phases import timed_phase
from ekiden_engine.rounding import ceil_div
from ekiden_engine.runner.images import ImageInputs
from ekiden_engine.runner.runner import Runner
from ekiden_engine.runner.warm_up import capture_graphs, exercise, rehearse, warm_up
from ekiden_engine.speculation.drafters import ModelDrafter, NgramDrafter
from ekiden_engine.speculation.speculator import Speculator
from ekiden_transport.errors import StartupError
from ekiden_transport.kv.peers import Peers
from ekiden_transport.protocol.messages import EngineInfo

logger = logging.getLogger(__name__)

_DEFAULT_KV_BYTES = 4 << 30


@dataclass(frozen=True)
class _Models:
    """All that an engine has loaded. `config` is that of `served`."""

    config: ModelConfig
    served: Model
    draft: Model | None
    images: ImageInputs | None

    def kv_block_bytes(self, ops: Ops) -> int:
        """What one block takes, in all layers of both models."""
        models = [self.served] if self.draft is None else [self.served, self.draft]
        return sum(each.num_layers * ops.kv_block_bytes(each.heads, BLOCK_SIZE) for each in models)


def load_engine(
    config: EngineConfig,
    sources: list[Source],
    peers: Peers,
    ops: Ops,
    engines_on_host: int = 1,
    grammars: Grammars | None = None,
    group: Group | None = None,
    has_tokenizer: bool = False,
) -> Engine:
    """An engine that is ready to serve. `sources` are the model, and any draft model."""
    source = sources[0]
    info = config.describe(
        source.config,
        ops.default_batched_tokens,
        backend=ops.name,
        threads=config.threads or available_cores(),
        pid=os.getpid(),
        rank_pids=tuple(group.pids) if group else (),
        kv_tokens=config.context_len(source.config),  # This and the fingerprint are replaced once they are known.
        fingerprint={},
        has_tokenizer=has_tokenizer,
    )
    try:
        with timed_phase("Loaded the weights"):
            torch.set_num_threads(info.threads)
            progress = _show_progress if engines_on_host == 1 else iter  # Several bars would garble one terminal.
            models = _load_models(config, sources, ops, group, progress)
            torch.set_num_threads(1)  # From here on, torch's pool must not compete with the kernels' threads.

        with timed_phase("Compiled or loaded the kernels"):
            device_bytes = _test_and_measure(models, ops, info, group)
            block_bytes = models.kv_block_bytes(ops)
            num_blocks = _size_kv_pool(config, info, block_bytes, device_bytes, engines_on_host)
            info = replace(info, kv_tokens=num_blocks * BLOCK_SIZE)
            kv = ops.allocate_kv(models.served.num_layers, models.served.heads, num_blocks, BLOCK_SIZE)
            if group is not None:
                kv = KvCache(kv.tensor, GroupPool(group, kv.pool, models.served.num_layers, source.config.num_kv_heads))
            runner, draft_runner = _warm_runners(models, kv, ops, info, group)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{config.model} does not fit in the free memory of GPU {config.device_ids}; try a smaller model"
        ) from None
    except KernelError as error:
        raise StartupError(f"the GPU could not run the kernel {error}") from error

    weights = source.checkpoint.contents()
    fingerprint = take_fingerprint(config, source.config, weights, ops.numerics, ops.fallbacks, str(kv.tensor.dtype))
    info = replace(info, fingerprint=fingerprint.flatten())
    logger.info(
        "Engine: %s, %d threads, context of %d tokens, KV pool of %d tokens (up to %.2f GiB)",
        ops.name,
        info.threads,
        info.max_model_len,
        info.kv_tokens,
        num_blocks * block_bytes / 2**30,
    )
    if grammars is not None:
        grammars.wait_until_ready()
    speculator = None
    if config.speculative:
        drafter = NgramDrafter() if draft_runner is None else ModelDrafter(draft_runner, info)
        speculator = Speculator(drafter, info, is_fixed=config.num_speculative_tokens is not None)
    links = open_links(config, info, kv.pool, peers)
    return Engine(info, runner, peers, links, grammars=grammars, speculator=speculator, traces=config.enable_debug)


def _load_models(
    config: EngineConfig, sources: list[Source], ops: Ops, group: Group | None, progress: Progress
) -> _Models:
    """Only the served model is shared out among the ranks. The draft model and the vision tower stay on rank 0."""
    source, *draft_sources = sources
    if group is None:
        served = load_model(config, source, ops, progress=progress)
    else:
        ranks = group.join()
        served = LeadingModel(load_model(config, source, ops, ranks, progress=progress), group, ranks)
    draft = None
    if draft_sources:
        draft = load_model(config, draft_sources[0], ops, drafts_for=source.config, progress=progress)
    images = None
    if source.config.vision is not None:
        images = ImageInputs(VisionTower(source.config.vision, source.config.hidden_size, source.checkpoint, ops), ops)
    return _Models(source.config, served, draft, images)


def _show_progress(layers: range) -> Iterable[int]:
    console = Console(stderr=True)
    return track(layers, "Loading layers", console=console, transient=True) if console.is_terminal else layers


def _test_and_measure(models: _Models, ops: Ops, info: EngineInfo, group: Group | None) -> int | None:
    """Run the self-test on every rank, and return the bytes that their GPUs have left for KV. None on the CPU."""

    def exercise_models() -> None:
        exercise(models.served, ops, info, models.config.pooling, models.images)
        if models.draft is not None:
            exercise(models.draft, ops, info, None, None)

    def rehearse_model() -> None:
        rehearse(models.served, ops, info)

    if group is None:
        ops.self_test(exercise_models, info.max_num_batched_tokens)
        return ops.kv_budget_bytes(rehearse_model)
    group.self_test(ops, exercise_models, info.max_num_batched_tokens)
    return group.kv_budget_bytes(ops, rehearse_model)


def _size_kv_pool(
    config: EngineConfig, info: EngineInfo, block_bytes: int, device_bytes: int | None, engines_on_host: int
) -> int:
    """How many blocks the pool gets.

    By default that is all that a GPU has left. On the host it is 4 GiB or one context, within half of a rank's share.
    """
    if device_bytes is None:
        num_processes = engines_on_host * config.tensor_parallel_size
        available = memory_for_pools_bytes(num_processes) // num_processes // block_bytes
    else:
        available = device_bytes // block_bytes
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
        wanted = max(_DEFAULT_KV_BYTES // block_bytes, context_blocks)
        available = min(wanted, max(1, available // 2))
    return min(available, config.max_num_seqs * context_blocks * 4)


def _warm_runners(
    models: _Models, kv: KvCache, ops: Ops, info: EngineInfo, group: Group | None
) -> tuple[Runner, Runner | None]:
    """The runners of the served model and of any draft model, once each has run a step."""
    runner = Runner(models.served, ops, kv, info, models.config.pooling, models.images, group)
    draft_runner = None
    if models.draft is not None:
        draft_kv = ops.allocate_kv(models.draft.num_layers, models.draft.heads, kv.pool.num_blocks, BLOCK_SIZE)
        draft_runner = Runner(models.draft, ops, draft_kv, info)
    runners = [runner] if draft_runner is None else [runner, draft_runner]
    capture_graphs(runners, ops, info)
    for each in runners:
        warm_up(each, info)
    return runner, draft_runner
