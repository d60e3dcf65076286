"""The table of rotary angles, with the scalings that stretch a model's context."""

import math

import numpy as np
import torch
from torch import Tensor

from ekiden_engine.checkpoint.rope_config import RopeConfig

_POSITIONS_AT_ONCE = 4096


def query_scales(rope: RopeConfig, num_positions: int) -> Tensor | None:
    """The factor on each position's queries, which grows with each original context's length, if there is one."""
    if rope.llama_4_scaling_beta is None:
        return None
    num_contexts = np.arange(num_positions) // rope.original_max_position_embeddings
    return torch.from_numpy(1 + rope.llama_4_scaling_beta * np.log1p(num_contexts)).float()


def rope_table(rope: RopeConfig, head_dim: int, num_positions: int) -> Tensor:
    """[positions, 2 * pairs] float32: the cosines of each position's angles, then their sines."""
    dim = rope.num_rotated(head_dim)
    frequencies = 1 / _powers(rope.rope_theta, torch.arange(0, dim, 2).float() / dim)
    if rope.rope_type == "longrope":  # Chosen once, since a position must not depend on how long its sequence gets.
        frequencies = frequencies / torch.tensor(rope.long_factor if rope.is_long(num_positions) else rope.short_factor)
    elif rope.rope_type != "default" and rope.factor is not None:
        slowed = _share_slowed(rope, frequencies, dim)
        frequencies = frequencies / rope.factor * slowed + frequencies * (1 - slowed)
    magnitude = _magnitude(rope)
    frequencies = frequencies[: rope.num_pairs(head_dim)]
    table = torch.empty(num_positions, 2 * len(frequencies))
    rotated = table.numpy().reshape(num_positions, 2, -1)
    for start in range(0, num_positions, _POSITIONS_AT_ONCE):
        # Angles round to float32, as in training. Their cosines are then exact enough not to depend on the library.
        positions = np.arange(start, min(num_positions, start + _POSITIONS_AT_ONCE), dtype=np.float32)
        angles = np.outer(positions, frequencies.numpy()).astype(np.float64)
        rotated[start : start + len(angles)] = np.stack([np.cos(angles), np.sin(angles)], 1) * magnitude
    return table


def _powers(base: float, exponents: Tensor) -> Tensor:
    """In float32, by way of float64. The last bit of torch's own float32 power depends on the CPU's vectors."""
    return torch.tensor([float(np.float32(base)) ** exponent for exponent in exponents.tolist()], dtype=torch.float32)


def _share_slowed(rope: RopeConfig, frequencies: Tensor, dim: int) -> Tensor:
    """For each frequency, how much of the scaling applies to it, from 0 to 1.

    Those that turn often within the original context are left alone.
    """
    context = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = frequencies * context / math.tau
        return ((rope.high_freq_factor - turns) / max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)).clamp(0, 1)
    if rope.rope_type == "yarn":
        first, last = (
            dim / 2 * math.log(context / (turns * math.tau), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        return ((torch.arange(dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
    return torch.ones_like(frequencies)


def _magnitude(rope: RopeConfig) -> float:
    """The factor on the cosines and sines. YaRN and LongRoPE sharpen attention by lengthening queries and keys."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor or 1, 1), max(2, rope.original_max_position_embeddings)))
    growth = 0.1 * math.log(max(rope.factor or 1, 1))
    if rope.mscale and rope.mscale_all_dim:
        return rope.attn_factor * (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return rope.attn_factor * (1 + growth)
