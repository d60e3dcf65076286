"""The models that the checks run, each as its config.json. Their weights are `--load-format dummy`'s."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ekiden_engine.checkpoint.config import ModelConfig, read_model_config

Shape = dict[str, Any]


def llama(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int, vocab: int = 128256) -> Shape:
    return {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 131072,
    }


def with_layers(shape: Shape, count: int) -> Shape:
    return shape | {"num_hidden_layers": count}


def read_shape(shape: Shape) -> ModelConfig:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        return read_model_config(Path(folder))


def _family(name: str, shape: Shape, **options: Any) -> Shape:
    return shape | {"architectures": [name]} | options


SHAPES = {
    "1B": llama(2048, 8192, 16, 32, 8),
    "8B": llama(4096, 14336, 32, 32, 8),
    "70B": llama(8192, 28672, 80, 64, 8),
    "30B-A3B": _family(
        "Qwen3MoeForCausalLM",
        llama(2048, 6144, 48, 32, 4, vocab=151936),
        head_dim=128,
        num_experts=128,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}


class Variant(NamedTuple):
    """One layer of a model, and the options that change which kernels it launches."""

    shape: Shape
    reproducible: bool = True
    quantization: str | None = None
    forms: tuple[str, ...] = ()  # For a `QuantizedCheckpoint`.


def _layer(family: str, *sizes: int, **options: Any) -> Shape:
    hidden, intermediate, heads, kv_heads = sizes
    return _family(family, llama(hidden, intermediate, 1, heads, kv_heads, vocab=32000), **options)


Q4_K_M = ("Q4_K", "Q6_K")
# Between them, they launch every kernel in every way.
VARIANTS = {
    **{name: Variant(with_layers(SHAPES[name], 1)) for name in ("1B", "8B", "30B-A3B")},
    "70B": Variant(with_layers(SHAPES["70B"], 1) | {"vocab_size": 32000}),  # Its own would take 11 GiB to load.
    "float16, biases, 7 heads to one": Variant(_layer("Qwen2ForCausalLM", 3584, 18944, 28, 4, dtype="float16")),
    "int8, experts, 64-wide heads, a window": Variant(
        _layer("MixtralForCausalLM", 2048, 1024, 32, 8, num_local_experts=8, sliding_window=300), quantization="int8"
    ),
    "cuBLAS, 256-wide heads, Gemma": Variant(
        _layer("Gemma3ForCausalLM", 2560, 10240, 8, 4, sliding_window=70), reproducible=False
    ),
    "96-wide heads, Phi-3": Variant(_layer("Phi3ForCausalLM", 3072, 8192, 32, 32, sliding_window=2047)),
    "Q4_K_M": Variant(_layer("LlamaForCausalLM", 4096, 14336, 32, 8), forms=Q4_K_M),
    "MXFP4 experts": Variant(_layer("MixtralForCausalLM", 2880, 1440, 45, 5, num_local_experts=8), forms=("MXFP4",)),
    "AWQ, float16, biases, cuBLAS": Variant(
        _layer("Qwen2ForCausalLM", 1536, 8960, 12, 2, dtype="float16"), reproducible=False, forms=("AWQ",)
    ),
    "an encoder": Variant(_layer("BertModel", 384, 1536, 12, 12, max_position_embeddings=512, dtype="float16")),
}
