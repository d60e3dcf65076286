"""Loads a rank's share of a layer of attention, plain or latent."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.parts import Heads, Linear, Norm, Rotation
from ekiden_engine.checkpoint.layers import AttentionConfig, LatentConfig
from ekiden_engine.checkpoint.rope_config import RopeConfig
from ekiden_engine.models.mixers import AcrossHeads, Attention, LatentAttention
from ekiden_engine.models.rope import query_scales, rope_table
from ekiden_engine.models.weight_reader import WeightReader, split_rows
from ekiden_engine.weight import Weight

_LATENT_NORM_EPS = 1e-6  # Whatever the config says.


class AttentionLoader:
    """Loads layers of attention, which share their rotary tables."""

    def __init__(self, reader: WeightReader, max_len: int) -> None:
        self._reader = reader
        self._max_len = max_len
        self._rotations: dict[tuple[RopeConfig | None, int], Rotation] = {}

    def attention(self, prefix: str, shape: AttentionConfig, cache_index: int) -> Attention:
        reader, config, family = self._reader, self._reader.config, self._reader.config.family
        num_heads, dim, size = shape.num_query_heads, shape.head_dim, reader.ranks.size
        weights, biases = self._projections(prefix, shape)
        gate = None
        if family.gates_attention:
            widths = [weights[0].num_outputs // 2] * 2
            weights[0], gate_weight = split_rows(weights[0], widths, num_heads // size)
            gate_bias = None
            if biases:
                biases[0], gate_bias = (each.flatten() for each in biases[0].view(-1, 2, dim).unbind(1))
            gate = reader.linear(gate_weight, gate_bias, "sigmoid")
        sinks = None
        if family.has_sinks:
            sinks = reader.upload(reader.checkpoint.vector(f"{prefix}.sinks", num_heads)[reader.ranks.share(num_heads)])
        qkv: Linear | AcrossHeads
        if family.qk_norm == "all heads":
            qkv = self._across_heads(prefix, shape, weights)
        else:
            qkv = reader.joined_linear(weights, torch.cat(biases) if biases else None)
        heads = Heads(num_heads // size, max(1, shape.num_kv_heads // size), dim, shape.scale)
        return Attention(
            qkv=qkv,
            heads=reader.ops.prepare_heads(heads),
            rotation=self._with_norms(self._rotation(shape.rope, dim), prefix, shape),
            cache_index=cache_index,
            has_own_kv=shape.kv_layer is None,
            window=shape.window,
            sinks=sinks,
            gate=gate,
            output=reader.from_heads(f"{prefix}.o_proj", num_heads, dim, config.output_bias),
        )

    def latent_attention(self, prefix: str, shape: LatentConfig, cache_index: int) -> LatentAttention:
        reader, ranks = self._reader, self._reader.ranks
        latent_dim, query_dim = shape.latent_dim, shape.plain_dim + shape.rotated_dim
        compress_queries = None
        if shape.query_rank is None:
            queries = reader.matrix(f"{prefix}.q_proj", shape.num_heads * query_dim)
        else:
            down = reader.linear(reader.matrix(f"{prefix}.q_a_proj", shape.query_rank))
            compress_queries = down, self._latent_norm(f"{prefix}.q_a_layernorm", shape.query_rank)
            queries = reader.matrix(f"{prefix}.q_b_proj", shape.num_heads * query_dim, shape.query_rank)
        key_dim = latent_dim + shape.rotated_dim
        latent, shared_key = split_rows(
            reader.matrix(f"{prefix}.kv_a_proj_with_mqa", key_dim), [latent_dim, shape.rotated_dim]
        )
        to_latents, from_latents = self._absorbed(f"{prefix}.kv_b_proj", shape)
        heads = Heads(shape.num_heads // ranks.size, 1, key_dim, shape.scale * key_dim**0.5, latent_dim)
        return LatentAttention(
            compress_queries=compress_queries,
            queries=reader.linear(queries.rows(ranks.share(shape.num_heads, query_dim))),
            to_latents=to_latents,
            latent=reader.linear(latent),
            latent_norm=self._latent_norm(f"{prefix}.kv_a_layernorm", latent_dim),
            shared_key=reader.linear(shared_key.rows(_rotary_order(shape))),
            heads=reader.ops.prepare_heads(heads),
            rotation=replace(self._rotation(shape.rope, shape.rotated_dim), first=latent_dim),
            cache_index=cache_index,
            from_latents=from_latents,
            output=reader.from_heads(f"{prefix}.o_proj", shape.num_heads, shape.value_dim),
        )

    def _projections(self, prefix: str, shape: AttentionConfig) -> tuple[list[Weight], list[Tensor]]:
        """This rank's weights for the queries and for any keys and values, and their biases if they have any."""
        reader, config, dim = self._reader, self._reader.config, shape.head_dim
        parts = [("q_proj", shape.num_query_heads, 2 * dim if config.family.gates_attention else dim)]
        if shape.kv_layer is None:
            names = "k_proj", "k_proj" if shape.values_are_keys else "v_proj"
            parts += [(name, shape.num_kv_heads, dim) for name in names]
        if config.family.fuses_projections:
            widths = [count * unit for _, count, unit in parts]
            whole = split_rows(reader.matrix(f"{prefix}.qkv_proj", sum(widths)), widths)
        else:
            whole = [reader.matrix(f"{prefix}.{name}", count * unit) for name, count, unit in parts]
        weights, biases = [], []
        for weight, (name, count, unit) in zip(whole, parts, strict=True):
            share = reader.ranks.share(count, unit)
            weights.append(weight.rows(share))
            if config.qkv_bias:
                biases.append(reader.checkpoint.vector(f"{prefix}.{name}.bias", count * unit)[share])
        return weights, biases

    def _across_heads(self, prefix: str, shape: AttentionConfig, weights: list[Weight]) -> AcrossHeads:
        reader, dim = self._reader, shape.head_dim
        queries, keys, values = map(reader.linear, weights)
        key_weight = reader.norm_weight(f"{prefix}.k_norm", shape.num_kv_heads * dim).view(-1, dim)
        # Where ranks share a KV head, it is gathered once for each of them.
        key_weight = key_weight.repeat_interleave(max(1, reader.ranks.size // shape.num_kv_heads), 0)
        query_norm = reader.norm(f"{prefix}.q_norm", shape.num_query_heads * dim)
        return AcrossHeads((queries, keys, values), (query_norm, reader.norm_of(key_weight.flatten())))

    def _rotation(self, rope: RopeConfig | None, dim: int) -> Rotation:
        if (rope, dim) not in self._rotations:
            ops = self._reader.ops
            rotation = Rotation(ops.upload(torch.empty(self._max_len, 0)), gap=0)
            if rope is not None:
                table = ops.upload_constant(lambda: rope_table(rope, dim, self._max_len))
                rotation = Rotation(table, gap=rope.num_rotated(dim) // 2)
                if (scales := query_scales(rope, self._max_len)) is not None:
                    rotation = replace(rotation, query_scales=ops.upload(scales))
            self._rotations[rope, dim] = rotation
        return self._rotations[rope, dim]

    def _with_norms(self, rotation: Rotation, prefix: str, shape: AttentionConfig) -> Rotation:
        reader, config, dim = self._reader, self._reader.config, shape.head_dim
        if not (config.qk_norm and config.family.qk_norm == "head"):
            return rotation
        rotation = replace(rotation, query_norm=reader.norm(f"{prefix}.q_norm", dim))
        if shape.kv_layer is not None:
            return rotation
        value_norm = reader.norm_of(torch.ones(dim)) if config.family.value_norm else None
        return replace(rotation, key_norm=reader.norm(f"{prefix}.k_norm", dim), value_norm=value_norm)

    def _latent_norm(self, module: str, width: int) -> Norm:
        return replace(self._reader.norm(module, width), eps=_LATENT_NORM_EPS)

    def _absorbed(self, module: str, shape: LatentConfig) -> tuple[Linear, Linear]:
        """Each head's matrices to the cache's keys and from its values, out of the one that expands the latents.

        The first is used transposed, so it cannot stay quantized. It also passes a query's rotated part through.
        """
        reader, unit = self._reader, shape.plain_dim + shape.value_dim
        weight = reader.matrix(module, shape.num_heads * unit, shape.latent_dim)
        own = weight.rows(reader.ranks.share(shape.num_heads, unit))
        by_head = own.rearrange(lambda tensor: torch.unflatten(tensor, 0, (-1, unit)))
        keys = by_head.rows(slice(shape.plain_dim))
        keys_dense = keys.codes if keys.is_dense else keys.expand()
        to_latents = functional.pad(keys_dense.mT, (0, shape.rotated_dim, 0, shape.rotated_dim))
        to_latents[:, shape.latent_dim :, shape.plain_dim :] = torch.eye(shape.rotated_dim)[_rotary_order(shape)]
        to_keys = reader.ops.prepare_linear(Weight(to_latents))
        from_values = reader.linear(by_head.rows(slice(shape.plain_dim, None)))
        if (origin := own.origin) is None:
            return to_keys, from_values
        key_origins, value_origins = (
            [origin._replace(rows=rows) for rows in half]
            for half in origin.rows.view(-1, unit).tensor_split([shape.plain_dim], 1)
        )
        return reader.adaptable(to_keys, key_origins, is_transposed=True), reader.adaptable(from_values, value_origins)


def _rotary_order(shape: LatentConfig) -> Tensor:
    """The order of the rotated dimensions in which the first of each pair comes in the first half."""
    order = torch.arange(shape.rotated_dim)
    return order.view(-1, 2).T.flatten() if shape.is_interleaved else order
