"""Reads a checkpoint's configuration, and refuses by name whatever the decoder would compute wrongly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ekiden_transport.errors import InvalidRequestError, StartupError
from ekiden_transport.messages import SamplingParams
from ekiden_transport.validation import check_sampling

T = TypeVar("T")
Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class _Family:
    """How an architecture departs from Llama. `defaults` are those of transformers, for keys that a file omits."""

    defaults: dict[str, Any]
    qkv_bias: bool = False
    qk_norm: bool = False
    bias_options: tuple[str, ...] = ()
    window_on_all_layers: bool = False
    window_on_chosen_layers: bool = False


_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_FAMILIES = {
    "LlamaForCausalLM": _Family({"max_position_embeddings": 2048}, bias_options=("attention_bias", "mlp_bias")),
    "MistralForCausalLM": _Family(
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        window_on_all_layers=True,
    ),
    "Qwen2ForCausalLM": _Family(_QWEN_DEFAULTS, qkv_bias=True, window_on_chosen_layers=True),
    "Qwen3ForCausalLM": _Family(
        _QWEN_DEFAULTS | {"head_dim": 128}, qk_norm=True, bias_options=("attention_bias",), window_on_chosen_layers=True
    ),
}
# Options that change the result, with the values that the decoder implements. Null always means the default.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "dual_chunk_attention_config": (),
    "llama_4_scaling_beta": (),
    "rope_type": ("default", "linear", "llama3", "yarn"),
}
_SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class RopeConfig(Struct, frozen=True):
    rope_type: str
    original_max_position_embeddings: Size
    rope_theta: Positive = 10000.0
    factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class _ConfigFile(Struct):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_query_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One for each layer.
    max_positions: int
    norm_eps: float
    rope: RopeConfig
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    generation_defaults: SamplingParams


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    if not path.is_file():
        raise StartupError(
            f"{folder} has no config.json, so it is not a model in the transformers format; check the path"
        )
    raw = read_json(path, dict[str, Any])
    family = _find_family(raw.get("architectures"))
    raw = family.defaults | raw
    file = _convert(raw, _ConfigFile, path)
    rope = _read_rope(raw, path)
    num_kv_heads = file.num_key_value_heads or file.num_attention_heads
    head_dim = file.head_dim or file.hidden_size // file.num_attention_heads
    if file.num_attention_heads % num_kv_heads:
        raise StartupError(
            "unsupported config: num_attention_heads is not a multiple of num_key_value_heads; check config.json"
        )
    if head_dim % 2 or head_dim == 0:
        raise StartupError(
            f"unsupported config: head_dim is {head_dim}, and rotary embeddings need an even size; check config.json"
        )

    max_positions = file.max_position_embeddings
    if rope.rope_type == "yarn" and rope.factor:  # Qwen's recipe adds the scaling and leaves the old length.
        max_positions = max(max_positions, int(rope.original_max_position_embeddings * rope.factor))
    biases = {option for option in family.bias_options if raw.get(option)}
    generation = _read_optional(folder / "generation_config.json")
    return ModelConfig(
        vocab_size=file.vocab_size,
        hidden_size=file.hidden_size,
        intermediate_size=file.intermediate_size,
        num_query_heads=file.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_windows(file, family),
        max_positions=max_positions,
        norm_eps=file.rms_norm_eps,
        rope=rope,
        qkv_bias=family.qkv_bias or "attention_bias" in biases,
        output_bias="attention_bias" in biases,
        mlp_bias="mlp_bias" in biases,
        qk_norm=family.qk_norm,
        tied_embeddings=file.tie_word_embeddings,
        eos_token_ids=_eos_token_ids(folder, file, generation),
        generation_defaults=_generation_defaults(folder, generation, file.vocab_size),
    )


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise StartupError(f"cannot read {path}: {error}; fix it, or download the model again") from None


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path, dict[str, Any]) if path.is_file() else {}


def _convert(values: Any, kind: Any, path: Path) -> Any:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"cannot read {path}: {error}; fix it, or download the model again") from None


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _find_family(architectures: Any) -> _Family:
    name = architectures[0] if isinstance(architectures, list) and architectures else architectures
    if not isinstance(name, str) or name not in _FAMILIES:
        raise StartupError(f"unsupported architecture {name!r}; the supported ones are {', '.join(_FAMILIES)}")
    return _FAMILIES[name]


def _read_rope(raw: dict[str, Any], path: Path) -> RopeConfig:
    """Older files have `rope_theta` and `rope_scaling`; newer ones have `rope_parameters`."""
    scaling = _convert(raw.get("rope_scaling") or raw.get("rope_parameters") or {}, dict[str, Any], path)
    if any(isinstance(value, dict) for value in scaling.values()):
        raise StartupError(
            "unsupported config option: rope_parameters that differ between layers; choose another model"
        )
    values = _without_nulls(raw) | {"rope_type": scaling.get("type") or "default"} | _without_nulls(scaling)
    values.setdefault("original_max_position_embeddings", raw["max_position_embeddings"])
    for option, supported in _SUPPORTED_VALUES.items():
        if option in values and values[option] not in supported:
            shown = "" if isinstance(values[option], dict) else f" = {values[option]!r}"
            raise StartupError(f"unsupported config option: {option}{shown}; choose another model")
    if values["rope_type"] == "yarn":
        original = _convert(values["original_max_position_embeddings"], Size, path)
        values.setdefault("factor", raw["max_position_embeddings"] / original)
    if values["rope_type"] != "default" and "factor" not in values:
        raise StartupError(f"cannot read {path}: {values['rope_type']} rope scaling needs a factor; add one")
    rope: RopeConfig = _convert(values, RopeConfig, path)
    return rope


def _windows(file: _ConfigFile, family: _Family) -> tuple[int | None, ...]:
    layers = range(file.num_hidden_layers)
    sliding = [family.window_on_all_layers for _ in layers]
    if family.window_on_chosen_layers and file.use_sliding_window:
        sliding = [layer >= file.max_window_layers for layer in layers]
    if file.layer_types is not None:
        known = {"full_attention", "sliding_attention"}
        chosen = [kind == "sliding_attention" for kind in file.layer_types]
        is_honoured = family.window_on_chosen_layers or not file.sliding_window or chosen == sliding
        if not known.issuperset(file.layer_types) or len(chosen) != len(layers) or not is_honoured:
            raise StartupError(
                f"unsupported config option: layer_types = {sorted(set(file.layer_types))}; choose another model"
            )
        sliding = chosen if family.window_on_chosen_layers else sliding
    if any(sliding) and file.sliding_window is not None and file.sliding_window < 1:
        raise StartupError(f"unsupported config option: sliding_window = {file.sliding_window}; check config.json")
    return tuple(file.sliding_window if is_sliding else None for is_sliding in sliding)


class _AddedToken(Struct):
    content: str
    id: int = -1


class _TokenizerFile(Struct):
    added_tokens: list[_AddedToken] = []


class _TokenizerConfigFile(Struct):
    eos_token: str | _AddedToken | None = None
    added_tokens_decoder: dict[int, _AddedToken] | None = None


def _eos_token_ids(folder: Path, file: _ConfigFile, generation: dict[str, Any]) -> tuple[int, ...]:
    """Chat models often name their end-of-turn token in only one of the three files that can."""
    declared = generation.get("eos_token_id")
    declared = _convert(declared, int | list[int] | None, folder / "generation_config.json")
    token_ids: set[int] = set()
    for each in (file.eos_token_id, declared):
        token_ids.update([each] if isinstance(each, int) else each or [])
    if (folder / "tokenizer.json").is_file() and (folder / "tokenizer_config.json").is_file():
        settings = read_json(folder / "tokenizer_config.json", _TokenizerConfigFile)
        text = settings.eos_token.content if isinstance(settings.eos_token, _AddedToken) else settings.eos_token
        added = {token.id: token for token in read_json(folder / "tokenizer.json", _TokenizerFile).added_tokens}
        token_ids.update(
            id for id, token in ((settings.added_tokens_decoder or {}) | added).items() if token.content == text
        )
    return tuple(sorted(token_id for token_id in token_ids if 0 <= token_id < file.vocab_size))


def _generation_defaults(folder: Path, generation: dict[str, Any], vocab_size: int) -> SamplingParams:
    path = folder / "generation_config.json"
    values = {name: generation.get(name) for name in _SAMPLING_DEFAULTS}
    values["max_tokens"] = generation.get("max_new_tokens")
    defaults: SamplingParams = _convert(_without_nulls(values), SamplingParams, path)
    try:
        check_sampling(defaults, vocab_size)
    except InvalidRequestError as error:
        raise StartupError(f"cannot read {path}: {error}; fix it, or download the model again") from None
    return defaults
