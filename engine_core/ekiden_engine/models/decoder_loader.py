"""Finds a decoder's weights under their family's names, takes this rank's share, and prepares it for the backend."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from ekiden_engine.backends.ops import Experts, Heads, Linear, Norm, Ops
from ekiden_engine.checkpoint.config import ExpertsConfig, ModelConfig
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.models.preparing import as_served
from ekiden_engine.models.ranks import Ranks
from ekiden_engine.models.rope import rotary_order
from ekiden_engine.weight import Weight, join

_BODY_PREFIXES = ("model.", "", "model.text_model.", "language_model.model.", "model.language_model.")


class Mlp(NamedTuple):
    """The weights of a gated MLP."""

    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    """The weights of one decoder layer, prepared for the backend, and its sliding window."""

    attention_norm: Norm
    qkv: Linear
    qk_norms: tuple[Norm, Norm] | None
    window: int | None
    output: Linear
    mlp_norm: Norm
    mlp: Mlp | Experts
    output_norms: tuple[Norm, Norm] | None


class DecoderLoader:
    """Loads a decoder's weights piece by piece, for one rank and one backend.

    `vocab_size` pads or cuts the vocabulary, for a draft model whose target pads its own differently.
    """

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        ops: Ops,
        int8: bool = False,
        ranks: Ranks | None = None,
        vocab_size: int | None = None,
    ) -> None:
        self.config = config
        self.ops = ops
        self.ranks = ranks or Ranks()
        size = self.ranks.size
        self.heads = Heads(config.num_query_heads // size, max(1, config.num_kv_heads // size), config.head_dim)
        self._checkpoint = checkpoint
        self._int8 = int8
        self._vocab_size = vocab_size or config.vocab_size
        self._body = checkpoint.find_prefix("embed_tokens.weight", *_BODY_PREFIXES)

    def embedding(self) -> Linear:
        return self._table(f"{self._body}embed_tokens.weight")

    def head(self) -> Linear | None:
        """The output layer, or None if it is tied to the embedding or this rank computes no logits.

        As in transformers, a stored head that differs wins over a config that ties it.
        """
        config = self.config
        if self.ranks.rank > 0 or config.pooling:
            return None
        name = self._checkpoint.find_prefix("lm_head.weight", "", "language_model.") + "lm_head.weight"
        tied = f"{self._body}embed_tokens.weight"
        if config.tied_embeddings and not self._checkpoint.has_own(name, tied, config.vocab_size, config.hidden_size):
            return None
        return self._table(name)

    def final_norm(self) -> Norm:
        return self._norm(f"{self._body}norm")

    def layer(self, index: int) -> Layer:
        config = self.config
        prefix = f"{self._body}layers.{index}"
        mlp_norm = self._norm(f"{prefix}.post_attention_layernorm")
        qk_norms = output_norms = None
        if config.family.qk_norm:
            query_norm = self._norm(f"{prefix}.self_attn.q_norm", config.head_dim, config.query_scale)
            qk_norms = query_norm, self._norm(f"{prefix}.self_attn.k_norm", config.head_dim)
        if config.family.has_output_norms:
            output_norms = mlp_norm, self._norm(f"{prefix}.post_feedforward_layernorm")
            mlp_norm = self._norm(f"{prefix}.pre_feedforward_layernorm")
        experts = config.experts if config.experts and index in config.experts.layers else None
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=self._qkv(f"{prefix}.self_attn"),
            qk_norms=qk_norms,
            window=config.windows[index],
            output=self._row_parallel_linear(
                f"{prefix}.self_attn.o_proj", config.num_query_heads, config.head_dim, config.output_bias
            ),
            mlp_norm=mlp_norm,
            mlp=self._experts(prefix, experts) if experts else self._mlp(f"{prefix}.mlp"),
            output_norms=output_norms,
        )

    def _table(self, name: str) -> Linear:
        """A matrix with a row for each token, padded or cut to the vocabulary that is served."""
        weight = self._checkpoint.matrix(name, self.config.vocab_size, self.config.hidden_size)
        if extra := self._vocab_size - self.config.vocab_size:
            weight = weight.rearrange(lambda tensor: functional.pad(tensor, (0, 0, 0, extra)))
        return self.ops.prepare_linear(self._served(weight))

    def _served(self, weight: Weight) -> Weight:
        return as_served(weight, self.ops, self._int8)

    def _norm(self, name: str, width: int | None = None, scale: float = 1) -> Norm:
        weight = self._checkpoint.vector(f"{name}.weight", width or self.config.hidden_size)
        return Norm(self.ops.upload((weight + self.config.family.norm_offset) * scale), self.config.norm_eps)

    def _projections(self, prefix: str, fused_name: str, widths: dict[str, int]) -> list[Weight]:
        """The weights that `widths` names, whether they are stored apart or as one matrix called `fused_name`."""
        read, hidden = self._checkpoint.matrix, self.config.hidden_size
        if self.config.family.fuses_projections:
            fused = read(f"{prefix}.{fused_name}.weight", sum(widths.values()), hidden)
            edges = itertools.accumulate(widths.values(), initial=0)
            return [fused.rows(slice(*pair)) for pair in itertools.pairwise(edges)]
        return [read(f"{prefix}.{name}.weight", width, hidden) for name, width in widths.items()]

    def _qkv(self, prefix: str) -> Linear:
        config, dim = self.config, self.config.head_dim
        heads = {"q_proj": config.num_query_heads, "k_proj": config.num_kv_heads, "v_proj": config.num_kv_heads}
        shares = [self.ranks.share(count, dim) for count in heads.values()]
        weights = self._projections(prefix, "qkv_proj", {name: count * dim for name, count in heads.items()})
        if config.rope.num_rotated(dim) < dim:
            order = rotary_order(config.rope, dim)
            weights[:2] = (
                each.rows(torch.arange(each.num_outputs).view(-1, dim)[:, order].flatten()) for each in weights[:2]
            )
        bias = None
        if config.qkv_bias:
            biases = (self._checkpoint.vector(f"{prefix}.{name}.bias", count * dim) for name, count in heads.items())
            bias = torch.cat([each[share] for each, share in zip(biases, shares, strict=True)])
        parts = [self._served(each.rows(share)) for each, share in zip(weights, shares, strict=True)]
        return self.ops.prepare_joined_linear(parts, bias)

    def _row_parallel_linear(self, name: str, count: int, unit: int, has_bias: bool) -> Linear:
        """This rank's share of a projection from `count` units of `unit` inputs each down to the hidden size.

        The ranks' results are added up, so only the first has the bias.
        """
        hidden = self.config.hidden_size
        weight = self._checkpoint.matrix(f"{name}.weight", hidden, count * unit).columns(self.ranks.share(count, unit))
        bias = self._checkpoint.vector(f"{name}.bias", hidden) if has_bias and self.ranks.rank == 0 else None
        return self.ops.prepare_linear(self._served(weight), bias)

    def _mlp(self, prefix: str) -> Mlp:
        config, width = self.config, self.config.intermediate_size
        share = self.ranks.share(width)
        widths = {"gate_proj": width, "up_proj": width}
        gate, up = (self._served(each.rows(share)) for each in self._projections(prefix, "gate_up_proj", widths))
        biases = None
        if config.mlp_bias:
            gate_bias, up_bias = (self._checkpoint.vector(f"{prefix}.{name}.bias", width)[share] for name in widths)
            biases = gate_bias, up_bias
        gate_up = self.ops.prepare_gated_linear(gate, up, biases, config.activation)
        return Mlp(gate_up, self._row_parallel_linear(f"{prefix}.down_proj", width, 1, config.mlp_bias))

    def _experts(self, prefix: str, experts: ExpertsConfig) -> Experts:
        assert self.config.family.experts is not None
        module, gate_name, up_name, down_name = self.config.family.experts
        read = self._checkpoint.matrix
        hidden, width = self.config.hidden_size, experts.intermediate_size
        share = self.ranks.share(width)
        names = [f"{prefix}.{module}.experts.{index}" for index in range(experts.num_experts)]
        gate, up = (
            join(
                [self._served(read(f"{name}.{part}.weight", width, hidden).rows(share)) for name in names], torch.stack
            )
            for part in (gate_name, up_name)
        )
        downs = [self._served(read(f"{name}.{down_name}.weight", hidden, width).columns(share)) for name in names]
        return Experts(
            self.ops.prepare_linear(read(f"{prefix}.{module}.gate.weight", experts.num_experts, hidden)),
            self.ops.prepare_gated_linear(gate, up, None, self.config.activation),
            self.ops.prepare_linear(join(downs, torch.stack)),
            experts.num_chosen,
            experts.renormalizes,
        )
