"""Works out an engine's fingerprint, and declares the version of its arithmetic."""

import hashlib
from typing import Any

import msgspec

from ekiden_engine.backends.cuda.fallbacks import Fallbacks, format_fallbacks
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.checkpoint.config import ModelConfig
from ekiden_engine.config import EngineConfig
from ekiden_transport.protocol.fingerprint import CacheLayout, Fingerprint, Numerics, Weights

# Raise this with any change that can alter a bit of an answer, or the order of the bytes within a KV block. Old and
# new engines then refuse to pair. tests/engine/golden notices such a change to the answers of one CPU rank; nothing
# does for the GPU kernels or for the sum over ranks.
NUMERICS_VERSION = 4


def take_fingerprint(
    config: EngineConfig,
    model: ModelConfig,
    weights: list[tuple[str, bytes]],
    backend: str,
    fallbacks: Fallbacks,
    kv_dtype: str,
) -> Fingerprint:
    """The fingerprint of a loaded engine. `weights` is its checkpoint's `contents()`."""
    return Fingerprint(
        Weights(weights=digest(weights), model_config=digest(model), quantization=config.quantization or "none"),
        CacheLayout(kv_dtype=kv_dtype, block_size=str(BLOCK_SIZE)),
        Numerics(
            backend=backend,
            gpu_fallbacks=format_fallbacks(fallbacks),
            tensor_parallel_size="mixed" if config.allow_mixed_tensor_parallel else str(config.tensor_parallel_size),
            rope_factors="long" if model.rope.is_long(config.context_len(model)) else "usual",
            kernel_version=str(NUMERICS_VERSION),
            logprobs_mode=None if config.logprobs_mode == "raw_logprobs" else config.logprobs_mode,
        ),
    )


def digest(value: Any) -> str:
    """A short hash of anything that msgspec can encode."""
    return hashlib.sha256(msgspec.msgpack.encode(value)).hexdigest()[:16]
