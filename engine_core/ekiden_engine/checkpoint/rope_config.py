"""A model's rotary embeddings, from the several ways in which configs spell them."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from ekiden_engine.checkpoint.settings import Finite, Positive, Size, convert, refuse_unsupported
from ekiden_transport.errors import StartupError
from ekiden_transport.support.nulls import without_nulls

_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "rope_interleaved": (False,),
    "rope_type": ("default", "linear", "llama3", "yarn", "longrope", "proportional"),
}
# The only rotary settings that may stand outside `rope_parameters`.
_OUTER_KEYS = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "rope_interleaved"


class RopeConfig(Struct, frozen=True):
    """The settings of rotary embeddings and their scaling, under their names in transformers."""

    rope_type: str
    original_max_position_embeddings: Size
    rope_theta: Positive = 10000.0
    factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # The YaRN paper's own multiplier, which vLLM reads and transformers does not.
    mscale: Finite | None = None
    mscale_all_dim: Finite | None = None
    truncate: bool = True
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    llama_4_scaling_beta: Finite | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    def is_long(self, max_len: int) -> bool:
        """Whether an engine with this context takes LongRoPE's long factors."""
        return bool(self.long_factor) and max_len > self.original_max_position_embeddings

    def num_rotated(self, head_dim: int) -> int:
        """How many of a head's dimensions the frequencies are spread over. A pair is half as many apart."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)

    def num_pairs(self, head_dim: int) -> int:
        """How many pairs turn. In a proportional rotation, the slower ones stand still."""
        return int(head_dim * self.partial_rotary_factor) // 2


def read_ropes(raw: dict[str, Any], path: Path, has_local_rope: bool) -> tuple[RopeConfig, RopeConfig]:
    """The rotary settings for layers without a sliding window, and those for layers with one.

    Older files have them in `rope_scaling`; newer ones, in `rope_parameters`.
    """
    scaling = convert(raw.get("rope_scaling") or raw.get("rope_parameters") or {}, dict[str, Any], path)
    is_by_layer = any(isinstance(value, dict) for value in scaling.values())
    if not has_local_rope:
        if is_by_layer:
            raise StartupError(
                "unsupported config option: rope_parameters that differ between layers; choose another model"
            )
        if original := raw.get("original_max_position_embeddings"):  # This one key wins from outside.
            scaling = scaling | {"original_max_position_embeddings": original}
        rope = _read_rope(raw, scaling, path)
        return rope, rope
    by_kind = convert(scaling if is_by_layer else {"full_attention": scaling}, dict[str, dict[str, Any] | None], path)
    local = raw | {"rope_theta": raw.get("rope_local_base_freq")}
    return (
        _read_rope(raw, by_kind.get("full_attention") or {}, path),
        _read_rope(local, by_kind.get("sliding_attention") or {}, path),
    )


def _read_rope(raw: dict[str, Any], scaling: dict[str, Any], path: Path) -> RopeConfig:
    outer = without_nulls({key: raw.get(key) for key in _OUTER_KEYS})
    values = outer | {"rope_type": scaling.get("type") or "default"} | without_nulls(scaling)
    if "long_factor" in values:  # Configs give this type three different names.
        values["rope_type"] = "longrope"
    values.setdefault("original_max_position_embeddings", raw["max_position_embeddings"])
    original = convert(values["original_max_position_embeddings"], Size, path)
    refuse_unsupported(values, _SUPPORTED)
    if values["rope_type"] in ("yarn", "longrope"):
        values.setdefault("factor", raw["max_position_embeddings"] / original)
    if values["rope_type"] not in ("default", "proportional") and "factor" not in values:
        raise StartupError(f"cannot read {path}: {values['rope_type']} rope scaling needs a factor")
    rope: RopeConfig = convert(values, RopeConfig, path)
    return rope
