"""Everything that the bits of an answer depend on. Engines pair only if theirs are equal."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from ekiden_engine.backends.cuda.fallbacks import Fallbacks, format_fallbacks
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.checkpoint.config import ModelConfig
from ekiden_engine.config import EngineConfig

_COMPUTING_PACKAGES = ("backends", "models", "runner")


def fingerprint(
    config: EngineConfig,
    model: ModelConfig,
    weights: list[tuple[str, bytes]],
    backend: str,
    fallbacks: Fallbacks,
    kv_dtype: str,
) -> dict[str, str]:
    sources = [path for name in _COMPUTING_PACKAGES for path in sorted((Path(__file__).parent / name).rglob("*.py"))]
    is_long = bool(model.rope.long_factor) and config.context_len(model) > model.rope.original_max_position_embeddings
    return {
        "weights": digest(weights),
        "model_config": digest(model),
        "quantization": config.quantization or "none",
        "rope_factors": "long" if is_long else "usual",
        "tensor_parallel_size": "mixed" if config.allow_mixed_tensor_parallel else str(config.tensor_parallel_size),
        "backend": backend,
        "gpu_fallbacks": format_fallbacks(fallbacks),
        "kernel_version": digest([path.read_bytes() for path in sources]),
        "kv_dtype": kv_dtype,
        "block_size": str(BLOCK_SIZE),
    }


def digest(value: Any) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]
