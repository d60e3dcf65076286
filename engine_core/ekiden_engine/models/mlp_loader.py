"""Loads a rank's share of a layer's MLP or experts."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ekiden_engine.backends.parts import Experts, Linear, Routing
from ekiden_engine.checkpoint.families import ExpertStyle
from ekiden_engine.checkpoint.layers import ExpertsConfig
from ekiden_engine.models.mlps import Mixture, Mlp, MlpBesideExperts
from ekiden_engine.models.weight_reader import WeightReader, split_rows
from ekiden_engine.weight import Weight, join

_USUAL_PARTS = ExpertStyle().parts
_FUSED = "gate_up_proj"


class _Matrix(NamedTuple):
    """A rank's share of a matrix, and of its bias."""

    weight: Weight
    bias: Tensor | None


def load_mlp(reader: WeightReader, module: str, width: int) -> Mlp:
    config = reader.config
    names = (_FUSED,) if config.family.fuses_projections else _up_names(reader, _USUAL_PARTS)
    ups = _read_ups(reader, module, names, width, config.hidden_size, config.mlp_bias)
    share = reader.ranks.share_of_width(width)
    up = reader.adaptable(_prepare_up(reader, ups), [each.weight.origin for each in ups])
    return Mlp(up, reader.row_parallel_linear(f"{module}.down_proj", width, share, config.mlp_bias))


def load_mixture(reader: WeightReader, layer: str, shape: ExpertsConfig) -> Mixture:
    style = _style(reader)
    module = reader.checkpoint.find_prefix(f".{style.router}.weight", f"{layer}.{style.module}", f"{layer}.mlp")
    latent = None
    if shape.latent_width is not None:
        down = reader.matrix(f"{module}.fc1_latent_proj", shape.latent_width)
        up = reader.matrix(f"{module}.fc2_latent_proj", reader.config.hidden_size, shape.latent_width)
        latent = reader.linear(down), reader.linear(up)
    shared = shared_gate = None
    if shape.shared_width:
        shared = load_mlp(reader, f"{module}.{style.shared}", shape.shared_width)
        if style.gates_shared:
            gate = reader.matrix(f"{module}.{style.shared}_gate", 1)
            shared_gate = reader.adaptable(reader.ops.prepare_linear(gate, None, "sigmoid"), [gate.origin])
    scales = None if shape.scale == 1 else torch.full((shape.num_experts,), shape.scale)
    return Mixture(_load_experts(reader, module, shape, scales), latent, shared, shared_gate)


def load_mlp_beside_experts(reader: WeightReader, layer: str, width: int, shape: ExpertsConfig) -> MlpBesideExperts:
    hidden, vector = reader.config.hidden_size, reader.checkpoint.vector
    return MlpBesideExperts(
        mlp=load_mlp(reader, f"{layer}.mlp", width),
        mlp_output_norm=reader.norm(f"{layer}.post_feedforward_layernorm_1"),
        router_norm=reader.norm_of(vector(f"{layer}.router.scale", hidden) * hidden**-0.5),
        experts_norm=reader.norm(f"{layer}.pre_feedforward_layernorm_2"),
        experts=_load_experts(reader, layer, shape, vector(f"{layer}.router.per_expert_scale", shape.num_experts)),
        experts_output_norm=reader.norm(f"{layer}.post_feedforward_layernorm_2"),
    )


def _style(reader: WeightReader) -> ExpertStyle:
    assert reader.config.family.experts is not None
    return reader.config.family.experts


def _load_experts(reader: WeightReader, module: str, shape: ExpertsConfig, scales: Tensor | None) -> Experts:
    style, checkpoint, count = _style(reader), reader.checkpoint, shape.num_experts
    # Some quantized files of Gemma 4 have them a level down.
    experts = checkpoint.find_prefix(".0.down_proj.weight", f"{module}.experts", f"{module}.moe.experts")
    up_names, down_name = _find_expert_parts(reader, experts, shape)
    names = [f"{experts}.{index}" for index in range(count)]
    # One after the other, since a matrix takes a byte for each value until it is packed.
    up = _prepare_up(reader, _stack_ups(reader, names, up_names, shape))
    down = reader.ops.prepare_linear(*_stack([_read_down(reader, f"{each}.{down_name}", shape) for each in names]))
    router = f"{module}.{style.router}"
    router_bias = checkpoint.vector(f"{router}.bias", count) if style.has_biases else None
    routing = Routing(
        shape.num_chosen,
        shape.renormalizes,
        is_sigmoid=style.choice_bias is not None,
        bias=reader.upload(checkpoint.vector(f"{module}.{style.choice_bias}", count)) if style.choice_bias else None,
        num_groups=shape.num_groups,
        num_chosen_groups=shape.num_chosen_groups,
        scales=None if scales is None else reader.upload(scales),
    )
    return Experts(reader.ops.prepare_linear(reader.matrix(router, count), router_bias), up, down, routing)


def _up_names(reader: WeightReader, parts: tuple[str, str, str]) -> tuple[str, ...]:
    gate, up, _ = parts
    return (gate, up) if reader.config.family.has_mlp_gates else (up,)


def _find_expert_parts(reader: WeightReader, experts: str, shape: ExpertsConfig) -> tuple[tuple[str, ...], str]:
    """The names of one expert's matrices. Experts that are stored stacked are first made readable one by one."""
    style, checkpoint = _style(reader), reader.checkpoint
    down_shape = checkpoint.stacked_shape(experts, "down_proj")
    if down_shape is None:
        return _up_names(reader, style.parts), style.parts[-1]
    up_name = _FUSED if reader.config.family.has_mlp_gates else "up_proj"
    up_shape = checkpoint.stacked_shape(experts, up_name) or ()
    num_inputs = shape.latent_width or reader.config.hidden_size
    # gpt-oss and Qwen3-VL publish theirs as [experts, inputs, outputs]. One of the two is never square, so shapes tell.
    is_transposed = down_shape[1:] == (shape.width, num_inputs) and up_shape[1:] == (num_inputs, 2 * shape.width)
    for name in (up_name, "down_proj"):
        checkpoint.unstack(experts, name, shape.num_experts, is_transposed)
    return (up_name,), "down_proj"


def _stack_ups(reader: WeightReader, experts: list[str], names: tuple[str, ...], shape: ExpertsConfig) -> list[_Matrix]:
    num_inputs, has_biases = shape.latent_width or reader.config.hidden_size, _style(reader).has_biases
    by_expert = [_read_ups(reader, each, names, shape.width, num_inputs, has_biases) for each in experts]
    return [_stack(list(each)) for each in zip(*by_expert, strict=True)]


def _read_down(reader: WeightReader, module: str, shape: ExpertsConfig) -> _Matrix:
    num_outputs = shape.latent_width or reader.config.hidden_size
    share = reader.ranks.share_of_width(shape.width)
    return _Matrix(*reader.row_parallel(module, num_outputs, shape.width, share, _style(reader).has_biases))


def _read_ups(
    reader: WeightReader, module: str, names: tuple[str, ...], width: int, num_inputs: int, has_bias: bool
) -> list[_Matrix]:
    """This rank's share of an MLP's gate, if it has one, and of its up-projection. One name is that of both, fused."""
    family, share = reader.config.family, reader.ranks.share_of_width(width)
    height = 2 * width if names == (_FUSED,) else width
    weights = [reader.matrix(f"{module}.{name}", height, num_inputs) for name in names]
    biases = [reader.checkpoint.vector(f"{module}.{name}.bias", height) for name in names if has_bias]
    if names == (_FUSED,):
        num_groups = width if family.experts and family.experts.is_interleaved else 1
        weights = split_rows(weights[0], [width, width], num_groups)
        biases = [half.flatten() for each in biases for half in each.view(num_groups, 2, -1).unbind(1)]
    return [
        _Matrix(reader.served(weight.rows(share)), biases[index][share] if biases else None)
        for index, weight in enumerate(weights)
    ]


def _stack(matrices: list[_Matrix]) -> _Matrix:
    biases = [each.bias for each in matrices if each.bias is not None]
    return _Matrix(join([each.weight for each in matrices], torch.stack), torch.stack(biases) if biases else None)


def _prepare_up(reader: WeightReader, ups: list[_Matrix]) -> Linear:
    config = reader.config
    if len(ups) == 1:
        return reader.ops.prepare_linear(*ups[0], config.activation)
    gate, up = ups
    biases = None if gate.bias is None or up.bias is None else (gate.bias, up.bias)
    layer = reader.ops.prepare_gated_linear(gate.weight, up.weight, biases, config.activation)
    return replace(layer, limit=config.activation_limit)
