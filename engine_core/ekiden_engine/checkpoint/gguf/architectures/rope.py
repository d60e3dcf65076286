"""Reads the settings of rotary embeddings. Some kinds of scaling are stored as tensors, and not as keys."""

from typing import Annotated

from msgspec import Meta

from ekiden_engine.checkpoint.gguf.header import damaged
from ekiden_engine.checkpoint.gguf.keys import MAX_SIZE, Keys, Positive, Settings, Size
from ekiden_engine.checkpoint.gguf.model import ROPE_TENSORS

Theta = Annotated[float, Meta(gt=1, le=1e30)]


def read_rope(keys: Keys, head_dim: int, context_len: int) -> Settings:
    num_rotated = keys.take("rope.dimension_count", Annotated[int, Meta(gt=0, le=head_dim)], head_dim)
    settings = {
        "rope_theta": keys.take("rope.freq_base", Theta, 10000.0),
        "partial_rotary_factor": rotated_share(num_rotated, head_dim),
        "rope_scaling": (scaling := read_scaling(keys, context_len)),
    }
    if original := scaling.get("original_max_position_embeddings"):  # Or else Phi-3's default would win.
        settings["original_max_position_embeddings"] = original
    return settings


def rotated_share(num_rotated: int, head_dim: int) -> float:
    """A `partial_rotary_factor`. The half keeps its product with `head_dim` from being rounded down to one less."""
    return min(1.0, (num_rotated + 0.5) / head_dim)


def ignore_image_axes(keys: Keys) -> None:
    """M-RoPE shares the frequencies among three axes. Text has one position on them all, so it gets plain RoPE."""
    keys.ignore("rope.dimension_sections")


def read_scaling(keys: Keys, context_len: int) -> Settings:
    if keys.model.rope_factors:
        return _read_divisors(keys, context_len)
    if keys.take_if("rope.scaling.type", "yarn"):
        original = keys.take("rope.scaling.original_context_length", Size, context_len)
        return {
            "rope_type": "yarn",
            "factor": keys.take("rope.scaling.factor", Annotated[float, Meta(gt=0, le=MAX_SIZE / original)]),
            "original_max_position_embeddings": original,
            "beta_fast": keys.take("rope.scaling.yarn_beta_fast", Positive, None),
            "beta_slow": keys.take("rope.scaling.yarn_beta_slow", Positive, None),
            "truncate": keys.take("rope.scaling.yarn_truncate", bool, None),
        }
    for key in ("rope.scaling.factor", "rope.scale_linear"):  # The second is the older name.
        if keys.peek(key) and keys.peek("rope.scaling.type") != "none":
            return {"rope_type": "linear", "factor": keys.take(key, Positive)}
    return {}


def _read_divisors(keys: Keys, context_len: int) -> Settings:
    """Scaling by a divisor for each frequency.

    LongRoPE has one list for short contexts and one for long. Llama 3's scaling is stored as a single list, which is
    LongRoPE with no context counted as long.
    """
    model = keys.model
    for name, factors in model.rope_factors.items():
        if not all(0 < factor < float("inf") for factor in factors):
            raise damaged(model.name, f"tensor {name} has a value that is not a positive number")
    always, short, long = (model.rope_factors.get(name) for name in ROPE_TENSORS)
    original = context_len
    if always and not (short or long):
        short = long = always
    elif short and long and not always:
        keys.take_if("rope.scaling.type", "longrope")
        original = keys.take("rope.scaling.original_context_length", Size, context_len)
    else:
        raise damaged(model.name, f"its rotary factors are incomplete or clash: {', '.join(model.rope_factors)}")
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "attention_factor": keys.take("rope.scaling.attn_factor", Positive, 1.0),
    }
