"""Loads a rank's share of a recurrent layer: a gated delta rule, or Mamba-2."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.parts import Recurrence
from ekiden_engine.cache.specs import MAX_TAPS
from ekiden_engine.checkpoint.layers import RecurrenceConfig
from ekiden_engine.models.mixers import Recurrent
from ekiden_engine.models.weight_reader import WeightReader, grouped_rows, split_rows
from ekiden_engine.weight import Origin, Weight


def load_recurrent(reader: WeightReader, prefix: str, shape: RecurrenceConfig, cache_index: int) -> Recurrent:
    ranks, is_mamba = reader.ranks, shape.kind == "mamba"
    gate, inputs = (_mamba_projections if is_mamba else _delta_projections)(reader, prefix, shape)
    if is_mamba:
        weight = reader.checkpoint.vector(f"{prefix}.norm.weight", gate.num_outputs)[ranks.share(gate.num_outputs)]
        num_groups = shape.num_key_heads // ranks.size
    else:
        num_groups = shape.num_heads // ranks.size
        weight = reader.checkpoint.vector(f"{prefix}.norm.weight", shape.value_dim).repeat(num_groups)
    return Recurrent(
        inputs=reader.joined_linear([each.rows(ranks.share(each.num_outputs)) for each in inputs]),
        recurrence=_recurrence(reader, prefix, shape),
        cache_index=cache_index,
        gate=reader.linear(gate.rows(ranks.share(gate.num_outputs)), activation="silu"),
        norm=replace(reader.norm_of(weight), num_groups=num_groups),
        gates_first=is_mamba,
        output=reader.from_heads(f"{prefix}.out_proj", shape.num_heads, shape.value_dim),
    )


def _delta_projections(reader: WeightReader, prefix: str, shape: RecurrenceConfig) -> tuple[Weight, list[Weight]]:
    """The output's gate, and the inputs in the order of `Recurrence`. Qwen3-Next fuses them, grouped by key head."""
    keys, values, heads = shape.num_key_heads * shape.key_dim, shape.num_heads * shape.value_dim, shape.num_heads
    if reader.checkpoint.has(f"{prefix}.in_proj_qkvz.weight"):
        fused = reader.matrix(f"{prefix}.in_proj_qkvz", 2 * keys + 2 * values)
        *qkv, gate = split_rows(fused, [keys, keys, values, values], shape.num_key_heads)
    else:
        qkv = split_rows(reader.matrix(f"{prefix}.in_proj_qkv", 2 * keys + values), [keys, keys, values])
        gate = reader.matrix(f"{prefix}.in_proj_z", values)
    if reader.checkpoint.has(f"{prefix}.in_proj_ba.weight"):
        if gate.origin is not None:  # A GGUF file may store apart what Qwen3-Next, and so its adapters, have fused.
            *qkv, gate = _as_parts_of(f"{prefix}.in_proj_qkvz", [*qkv, gate], shape.num_key_heads)
        strengths, steps = split_rows(
            reader.matrix(f"{prefix}.in_proj_ba", 2 * heads), [heads] * 2, shape.num_key_heads
        )
    else:
        strengths, steps = (reader.matrix(f"{prefix}.in_proj_{name}", heads) for name in "ba")
    return gate, [*qkv, steps, strengths]


def _as_parts_of(module: str, parts: list[Weight], num_groups: int) -> list[Weight]:
    """The same weights, with the origins that `split_rows` would have given them out of one fused module."""
    widths = [part.num_outputs for part in parts]
    shape = sum(widths), parts[0].num_inputs
    rows = grouped_rows(widths, num_groups)
    return [replace(part, origin=Origin(module, shape, own)) for part, own in zip(parts, rows, strict=True)]


def _mamba_projections(reader: WeightReader, prefix: str, shape: RecurrenceConfig) -> tuple[Weight, list[Weight]]:
    """The same for Mamba-2, which stores z, x, B, C and dt in one matrix."""
    keys, values = shape.num_key_heads * shape.key_dim, shape.num_heads * shape.value_dim
    widths = [values, values, keys, keys, shape.num_heads]
    gate, x, b, c, steps = split_rows(reader.matrix(f"{prefix}.in_proj", sum(widths)), widths)
    return gate, [c, b, x, steps]


def _recurrence(reader: WeightReader, prefix: str, shape: RecurrenceConfig) -> Recurrence:
    checkpoint, ranks = reader.checkpoint, reader.ranks
    keys, values = shape.num_key_heads * shape.key_dim, shape.num_heads * shape.value_dim
    num_channels = 2 * keys + values

    def own_channels(stored: Tensor) -> Tensor:
        if shape.kind == "mamba":
            parts = torch.split(stored, [values, keys, keys])[::-1]
        else:
            parts = torch.split(stored, [keys, keys, values])
        return torch.cat([each[ranks.share(len(each))] for each in parts])

    def own_heads(name: str) -> Tensor:
        return checkpoint.vector(f"{prefix}.{name}", shape.num_heads)[ranks.share(shape.num_heads)]

    taps = checkpoint.read(f"{prefix}.conv1d.weight", num_channels, 1, shape.num_taps)[:, 0]
    bias = checkpoint.vector(f"{prefix}.conv1d.bias", num_channels) if shape.has_tap_bias else torch.zeros(num_channels)
    # By way of float64, since the last bit of torch's float32 exponential depends on the CPU's vectors.
    decay_rates = torch.tensor([math.exp(min(each, 80)) for each in own_heads("A_log").tolist()])
    return Recurrence(
        spec=shape.cache_spec(ranks.size),
        num_key_heads=shape.num_key_heads // ranks.size,
        taps=reader.upload(functional.pad(own_channels(taps), (MAX_TAPS - shape.num_taps, 0)).T),
        tap_bias=reader.upload(own_channels(bias)),
        decay_rates=reader.upload(decay_rates),
        step_bias=reader.upload(own_heads("dt_bias")),
        skips=reader.upload(own_heads("D")) if shape.kind == "mamba" else None,
    )
