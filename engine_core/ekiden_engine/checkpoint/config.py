"""Reads a checkpoint's configuration, and refuses by name whatever would be computed wrongly."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from ekiden_engine.activations import Activation
from ekiden_engine.checkpoint.families import FAMILIES, WRAPPERS, Family
from ekiden_engine.checkpoint.generation import read_eos_token_ids, read_generation_defaults
from ekiden_engine.checkpoint.gguf.config import translate_config, translate_generation_config
from ekiden_engine.checkpoint.gguf.model import GgufModel, is_gguf, read_gguf
from ekiden_engine.checkpoint.gguf.shapes import check_tensors
from ekiden_engine.checkpoint.pooling import Mode, Pooling, read_pooling
from ekiden_engine.checkpoint.quantized.settings import read_quantization
from ekiden_engine.checkpoint.rope_config import RopeConfig, read_ropes
from ekiden_engine.checkpoint.settings import Positive, Size, convert, read_json, read_optional, refuse_unsupported
from ekiden_engine.checkpoint.vision_config import VisionConfig, read_vision_config
from ekiden_transport.errors import StartupError
from ekiden_transport.protocol.messages import SamplingParams

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("hidden_act", "hidden_activation"), tuple(_ACTIVATIONS)),
    "dual_chunk_attention_config": (),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"), ()),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "position_embedding_type": ("absolute",),
}
_ARCHITECTURE = re.compile(r"(\w+?)(?:Text)?(ForCausalLM|ForMaskedLM|Model)")


class _ConfigFile(Struct):
    """The keys of config.json that are read, under their names in transformers."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str | None = None
    hidden_activation: str | None = None
    rms_norm_eps: float = 1e-6
    layer_norm_eps: float = 1e-12
    tie_word_embeddings: bool = False
    query_pre_attn_scalar: Positive | None = None
    sliding_window: int | None = None
    sliding_window_pattern: Size = 6
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    type_vocab_size: Size = 2
    num_experts: int | None = None
    num_local_experts: int | None = None
    num_experts_per_tok: Size = 1
    moe_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


@dataclass(frozen=True)
class ExpertsConfig:
    """Which layers have a mixture of experts in place of an MLP, and how large it is."""

    layers: tuple[int, ...]
    num_experts: int
    num_chosen: int
    intermediate_size: int
    renormalizes: bool


@dataclass(frozen=True)
class ModelConfig:
    """What the engine needs to know of a model, in the same terms for every family."""

    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    activation: Activation
    num_query_heads: int
    num_kv_heads: int
    head_dim: int
    query_scale: float  # On top of the usual 1 / sqrt(head_dim).
    windows: tuple[int | None, ...]  # One for each layer.
    max_positions: int
    norm_eps: float
    rope: RopeConfig
    window_rope: RopeConfig
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    experts: ExpertsConfig | None
    pooling: Pooling | None
    vision: VisionConfig | None
    first_position: int  # For an encoder: the row of its position embeddings that the first token takes.
    num_token_types: int  # For an encoder.
    eos_token_ids: tuple[int, ...]
    generation_defaults: SamplingParams

    @property
    def context_len(self) -> int:
        """The longest sequence that the model takes. An embedding model may declare less than its positions allow."""
        if self.pooling and self.pooling.max_len:
            return min(self.max_positions, self.pooling.max_len)
        return self.max_positions

    @property
    def num_weights(self) -> int:
        """An estimate of the number of parameters, which counts only the text model's matrices."""
        attention = 2 * (self.num_query_heads + self.num_kv_heads) * self.head_dim
        mlp_widths = [self.intermediate_size] * len(self.windows)
        if self.experts is not None:
            for layer in self.experts.layers:
                mlp_widths[layer] = self.experts.num_experts * self.experts.intermediate_size
        tables = self.vocab_size * (1 if self.tied_embeddings or self.pooling else 2)
        matrices_per_mlp = 2 if self.family.is_encoder else 3
        return self.hidden_size * (tables + len(self.windows) * attention + matrices_per_mlp * sum(mlp_widths))

    @property
    def kv_bytes_per_token(self) -> int:
        """What a token's keys and values take, in 16 bits. An encoder keeps only one layer's at a time."""
        num_layers = 1 if self.family.is_encoder else len(self.windows)
        return num_layers * 2 * self.num_kv_heads * self.head_dim * 2


def read_model_config(path: Path) -> ModelConfig:
    """Read a folder's JSON files, or a GGUF file's header.

    Raise `StartupError` if they are malformed, or describe a model or a format that is not supported.
    """
    config = read_architecture(path)
    check_format(path)
    return config


def check_format(path: Path) -> None:
    """Raise `StartupError` unless the weights are stored in a way that can be read."""
    if is_gguf(path):
        read_gguf(path).check_types()
    else:
        read_quantization(path, read_config_json(path))


def read_architecture(path: Path) -> ModelConfig:
    """The same as `read_model_config`, whatever format the weights are in."""
    if is_gguf(path):
        return _from_gguf(read_gguf(path))
    return _from_settings(read_config_json(path), path / "config.json", path)


def read_config_json(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{folder} has no config.json, so it is not a model in the transformers format; "
            "check the path, or name a GGUF file"
        )
    return read_json(folder / "config.json", dict[str, Any])


def _from_gguf(model: GgufModel) -> ModelConfig:
    settings, path = translate_config(model), Path(model.name)
    config = _from_settings(settings, path, None)
    check_tensors(model, settings, config.family)
    return replace(
        config,
        family=replace(config.family, norm_offset=0),  # GGUF's norms include it.
        eos_token_ids=tuple(each for each in model.end_token_ids if 0 <= each < config.vocab_size),
        generation_defaults=read_generation_defaults(path, translate_generation_config(model), config.vocab_size),
    )


def _from_settings(outer: dict[str, Any], path: Path, folder: Path | None) -> ModelConfig:
    """`outer` came from the file at `path`. `folder` has the model's other JSON files, if it has any."""
    name, family, has_head = _find_family(outer.get("architectures"))
    raw = family.defaults | (_text_config(outer, name, path) if name in WRAPPERS else outer)
    refuse_unsupported(outer | raw, _SUPPORTED)
    file: _ConfigFile = convert(raw, _ConfigFile, path)
    rope, window_rope = read_ropes(raw, path, has_local_rope=family.windows == "pattern")
    num_kv_heads = file.num_key_value_heads or file.num_attention_heads
    head_dim = file.head_dim or file.hidden_size // file.num_attention_heads
    if file.num_attention_heads % num_kv_heads:
        raise StartupError(
            "unsupported config: num_attention_heads is not a multiple of num_key_value_heads; check config.json"
        )
    _check_rotation(rope, head_dim, family)

    first_position = (file.pad_token_id or 0) + 1 if family.skips_padding_position else 0
    max_positions = file.max_position_embeddings - first_position
    if rope.rope_type == "yarn" and rope.factor:  # Qwen's recipe adds the scaling and leaves the old length.
        max_positions = max(max_positions, int(rope.original_max_position_embeddings * rope.factor))
    biases = {option for option in family.bias_options if raw.get(option)}
    pooling = _default_pooling(family, has_head)
    config = ModelConfig(
        family=family,
        vocab_size=file.vocab_size,
        hidden_size=file.hidden_size,
        intermediate_size=file.intermediate_size,
        activation=_ACTIVATIONS[file.hidden_activation or file.hidden_act or "silu"],
        num_query_heads=file.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        query_scale=(head_dim / (file.query_pre_attn_scalar or head_dim)) ** 0.5,
        windows=_windows(file, family),
        max_positions=max_positions,
        norm_eps=file.layer_norm_eps if family.is_encoder else file.rms_norm_eps,
        rope=rope,
        window_rope=window_rope,
        qkv_bias=family.qkv_bias or "attention_bias" in biases,
        output_bias="attention_bias" in biases,
        mlp_bias="mlp_bias" in biases,
        tied_embeddings=file.tie_word_embeddings,
        experts=_experts(file) if family.experts else None,
        pooling=Pooling(pooling) if pooling else None,
        vision=None,
        first_position=first_position,
        num_token_types=file.type_vocab_size,
        eos_token_ids=(),
        generation_defaults=SamplingParams(),
    )
    if folder is None:
        return config
    generation_path = folder / "generation_config.json"
    generation = read_optional(generation_path)
    return replace(
        config,
        pooling=read_pooling(folder, pooling),
        vision=read_vision_config(folder, outer) if name.startswith("Idefics3") else None,
        eos_token_ids=read_eos_token_ids(folder, file.eos_token_id, generation, file.vocab_size),
        generation_defaults=read_generation_defaults(generation_path, generation, file.vocab_size),
    )


def _find_family(architectures: Any) -> tuple[str, Family, bool]:
    """The architecture's name, its family, and whether it has a head for generating."""
    name = architectures[0] if isinstance(architectures, list) and architectures else architectures
    if isinstance(name, str):
        if name in WRAPPERS:
            return name, FAMILIES[WRAPPERS[name]], True
        parts = _ARCHITECTURE.fullmatch(name)
        if parts and parts[1] in FAMILIES:
            family = FAMILIES[parts[1]]
            has_head = parts[2] == "ForCausalLM"
            if not (has_head and family.is_encoder):
                return name, family, has_head
    multimodal = [wrapper.removesuffix("ForConditionalGeneration") for wrapper in WRAPPERS]
    supported = ", ".join(sorted({*FAMILIES, *multimodal}))
    raise StartupError(f"unsupported architecture {name!r}; the supported families are {supported}")


def _default_pooling(family: Family, has_head: bool) -> Mode | None:
    """How a model that declares no pooling is pooled. None for one that generates."""
    if family.is_encoder:
        return "cls"
    return None if has_head else "last"


def _text_config(outer: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    """The settings of the decoder inside a multimodal model."""
    inner: dict[str, Any] = convert(outer.get("text_config") or {}, dict[str, Any], path)
    refuse_unsupported(inner, {"model_type": (WRAPPERS[name].lower(), f"{WRAPPERS[name].lower()}_text")})
    return inner | {"tie_word_embeddings": True} if outer.get("tie_word_embeddings") else inner


def _check_rotation(rope: RopeConfig, head_dim: int, family: Family) -> None:
    num_rotated = rope.num_rotated(head_dim)
    if head_dim % 2 or num_rotated % 2 or num_rotated == 0:
        raise StartupError(
            f"unsupported config: head_dim is {head_dim}, and rotary embeddings need an even size; check config.json"
        )
    if num_rotated < head_dim and not family.fuses_projections:  # transformers ignores it in the others.
        raise StartupError(
            f"unsupported config option: partial_rotary_factor = {rope.partial_rotary_factor}; choose another model"
        )
    if rope.rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == num_rotated // 2:
        raise StartupError(
            f"unsupported config: longrope needs {num_rotated // 2} short and long factors; check config.json"
        )


def _experts(file: _ConfigFile) -> ExpertsConfig:
    count = file.num_experts or file.num_local_experts or 0
    if count < max(2, file.num_experts_per_tok):
        raise StartupError(
            f"unsupported config: {count} experts, of which a token uses {file.num_experts_per_tok}; check config.json"
        )
    sparse = range(file.decoder_sparse_step - 1, file.num_hidden_layers, file.decoder_sparse_step)
    layers = tuple(layer for layer in sparse if layer not in (file.mlp_only_layers or ()))
    width = file.moe_intermediate_size or file.intermediate_size
    return ExpertsConfig(layers, count, file.num_experts_per_tok, width, file.norm_topk_prob)


def _windows(file: _ConfigFile, family: Family) -> tuple[int | None, ...]:
    """Each layer's sliding window, or None where a layer attends to everything."""
    layers = range(file.num_hidden_layers)
    is_sliding = {
        "none": lambda layer: False,
        "all": lambda layer: True,
        "switched": lambda layer: file.use_sliding_window,
        "chosen": lambda layer: file.use_sliding_window and layer >= file.max_window_layers,
        "pattern": lambda layer: (layer + 1) % file.sliding_window_pattern != 0,
    }[family.windows]
    sliding = list(map(is_sliding, layers))
    if file.layer_types is not None:
        may_choose = family.windows in ("chosen", "pattern")  # The other families ignore `layer_types`.
        known = {"full_attention", "sliding_attention"}
        chosen = [kind == "sliding_attention" for kind in file.layer_types]
        is_honoured = may_choose or not file.sliding_window or chosen == sliding
        if not known.issuperset(file.layer_types) or len(chosen) != len(layers) or not is_honoured:
            raise StartupError(
                f"unsupported config option: layer_types = {sorted(set(file.layer_types))}; choose another model"
            )
        if may_choose:
            sliding = chosen
    if any(sliding) and file.sliding_window is not None and file.sliding_window < 1:
        raise StartupError(f"unsupported config option: sliding_window = {file.sliding_window}; choose another model")
    return tuple(file.sliding_window if each else None for each in sliding)
