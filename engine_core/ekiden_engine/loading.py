"""How a process opens its backend and loads a model onto it. Rank 0 and the other ranks all do so here."""

from pathlib import Path
from typing import NamedTuple

from ekiden_engine.backends.cuda.fallbacks import parse_fallbacks
from ekiden_engine.backends.ops import Ops
from ekiden_engine.checkpoint.config import ModelConfig, read_model_config
from ekiden_engine.checkpoint.dummy import open_checkpoint
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.config import EngineConfig
from ekiden_engine.host import available_cores, return_freed_memory
from ekiden_engine.models.decoder import Decoder
from ekiden_engine.models.decoder_loader import DecoderLoader
from ekiden_engine.models.encoder import Bert
from ekiden_engine.models.model import Model, Progress
from ekiden_engine.models.ranks import Ranks
from ekiden_engine.models.weight_reader import WeightReader


class Source(NamedTuple):
    """What a model is loaded from."""

    config: ModelConfig
    checkpoint: Checkpoint


def open_source(config: EngineConfig, folder: Path, model: ModelConfig | None = None) -> Source:
    """Open a model's weights without reading them. Its config is read too, unless `model` gives it."""
    return Source(model or read_model_config(folder), open_checkpoint(folder, config.load_format))


def open_backend(config: EngineConfig, rank: int = 0) -> Ops:
    """The backend for one rank's GPU, or its share of the cores. Only that backend's compiler is imported."""
    if config.device == "cuda":
        from ekiden_engine.backends.cuda.gpu import Gpu
        from ekiden_engine.backends.cuda.kernel_cache import prepare_cache
        from ekiden_engine.backends.cuda.ops import FORCED_DTYPES
        from ekiden_engine.backends.cuda.self_test.ops import SelfTestingOps

        prepare_cache()
        index = int((config.device_ids or "0").split(",")[rank])
        fallbacks = parse_fallbacks(config.gpu_fallbacks)
        dtype = FORCED_DTYPES[config.dtype]
        return SelfTestingOps(Gpu(index), config.reproducible, config.gpu_memory_utilization, fallbacks, dtype)
    from ekiden_engine.backends.cpu.ops import CpuOps

    return CpuOps(max(1, (config.threads or available_cores()) // config.tensor_parallel_size), config.dtype)


def load_model(
    config: EngineConfig,
    source: Source,
    ops: Ops,
    ranks: Ranks | None = None,
    drafts_for: ModelConfig | None = None,
    progress: Progress = iter,
) -> Model:
    """Load a model, or one rank's share of it. A draft model takes the context and vocabulary size of `drafts_for`."""
    int8 = config.quantization == "int8"
    model: Model
    if source.config.family.is_encoder:
        model = Bert(source.config, source.checkpoint, ops, int8, progress)
    else:
        served = drafts_for or source.config
        reader = WeightReader(source.config, source.checkpoint, ops, int8, ranks or Ranks())
        model = Decoder(DecoderLoader(reader, config.context_len(served), served.vocab_size), progress)
    return_freed_memory()  # The copies that packing made would otherwise stay resident.
    return model
