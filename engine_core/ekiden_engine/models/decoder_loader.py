"""Puts a decoder's blocks together from a checkpoint, under their family's names."""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.parts import Linear, Norm
from ekiden_engine.checkpoint.families import BODY_PREFIXES
from ekiden_engine.checkpoint.layers import AttentionConfig, LatentConfig, LayerConfig, MixerConfig
from ekiden_engine.models.attention_loader import AttentionLoader
from ekiden_engine.models.mlp_loader import load_mixture, load_mlp, load_mlp_beside_experts
from ekiden_engine.models.mlps import LayerInput
from ekiden_engine.models.recurrence_loader import load_recurrent
from ekiden_engine.models.step import NO_NORM, Block, Step
from ekiden_engine.models.weight_reader import WeightReader
from ekiden_engine.weight import Weight


class DecoderLoader:
    """Loads a decoder piece by piece, for one rank and one backend.

    `vocab_size` pads or cuts the vocabulary, for a draft model whose target pads its own differently.
    """

    def __init__(self, reader: WeightReader, max_len: int, vocab_size: int) -> None:
        self.config, self.ops, self.ranks = reader.config, reader.ops, reader.ranks
        self._reader = reader
        self._attention = AttentionLoader(reader, max_len)
        self._vocab_size = vocab_size
        self._cache_indexes = {layer: index for index, layer in enumerate(self.config.cache_specs())}
        embedding = "embeddings" if self.config.family.has_single_blocks else "embed_tokens"
        self._body = reader.checkpoint.find_prefix(f"{embedding}.weight", *BODY_PREFIXES)
        self._embedding = f"{self._body}{embedding}"

    def embedding(self) -> Linear:
        return self._table(self._reader.matrix(self._embedding, self.config.vocab_size))

    def head(self, embedding: Linear) -> Linear:
        """This rank's share of the output layer. A lone rank's is `embedding`, if the two are tied.

        As in transformers, a stored head that differs wins over a config that ties it.
        """
        config, checkpoint = self.config, self._reader.checkpoint
        if config.pooling:
            return embedding
        module = checkpoint.find_prefix("lm_head.weight", "", "language_model.") + "lm_head"
        names, shape = (f"{module}.weight", f"{self._embedding}.weight"), (config.vocab_size, config.hidden_size)
        is_tied = config.tied_embeddings and not checkpoint.has_own(*names, *shape)
        if self.ranks.size > 1:
            weight = self._reader.matrix(self._embedding if is_tied else module, config.vocab_size)
            head = self._reader.table(weight.rows(self.ranks.vocabulary_shares(config.vocab_size)[self.ranks.rank]))
        else:
            head = embedding if is_tied else self._table(self._reader.matrix(module, config.vocab_size))
        return replace(head, activation="soft_cap", limit=config.logit_cap) if config.logit_cap else head

    def final_norm(self) -> Norm:
        name = "norm_f" if self.config.family.has_single_blocks else "norm"
        norm = self._reader.norm_of(self._reader.norm_weight(f"{self._body}{name}") * self.config.logit_scale)
        scalar = self._scalar_before(len(self.config.layers))
        return replace(norm, update_scale=self.config.update_scale, residual_scale=scalar)

    def layer(self, index: int) -> list[Block]:
        """The blocks of a layer, in order."""
        config, shape, prefix = self.config, self.config.layers[index], f"{self._body}layers.{index}"
        norm = self._reader.norm
        if config.family.has_single_blocks:
            if shape.mixer is not None:
                blocks = [self._mixer(norm(f"{prefix}.norm"), f"{prefix}.mixer", shape.mixer, index)]
            else:
                blocks = [Block(norm(f"{prefix}.norm"), self._mlp(prefix, "mixer", shape))]
        else:
            assert shape.mixer is not None
            module = "self_attn" if isinstance(shape.mixer, AttentionConfig | LatentConfig) else "linear_attn"
            mixer = self._mixer(norm(f"{prefix}.input_layernorm"), f"{prefix}.{module}", shape.mixer, index)
            between, mlp = norm(f"{prefix}.post_attention_layernorm"), self._mlp(prefix, "mlp", shape)
            if config.family.has_output_norms:
                before, after = (norm(f"{prefix}.{each}_feedforward_layernorm") for each in ("pre", "post"))
                blocks = [mixer._replace(output_norm=between), Block(before, mlp, after)]
            else:
                blocks = [mixer, Block(between, mlp)]
        if config.layer_input_size:
            blocks.append(Block(NO_NORM, self._layer_input(prefix, index), norm(f"{prefix}.post_per_layer_input_norm")))

        blocks = [each._replace(norm=replace(each.norm, update_scale=config.update_scale)) for each in blocks]
        blocks[0] = blocks[0]._replace(norm=replace(blocks[0].norm, residual_scale=self._scalar_before(index)))
        return blocks

    def _table(self, weight: Weight) -> Linear:
        """A matrix with a row for each token, padded or cut to the vocabulary that is served."""
        if extra := self._vocab_size - self.config.vocab_size:
            weight = weight.rearrange(lambda tensor: functional.pad(tensor, (0, 0, 0, extra)))
        return self._reader.table(weight)

    def _scalar_before(self, index: int) -> float:
        """What the layer before this one multiplies the residual by. The next norm does that."""
        if index == 0 or not self.config.family.scales_layers:
            return 1
        return float(self._reader.checkpoint.vector(f"{self._body}layers.{index - 1}.layer_scalar", 1))

    def _mixer(self, norm: Norm, module: str, shape: MixerConfig, index: int) -> Block:
        if isinstance(shape, AttentionConfig):
            cache_index = self._cache_indexes[index if shape.kv_layer is None else shape.kv_layer]
            attention = self._attention.attention(module, shape, cache_index)
            return Block(norm, attention, writes_cache=attention.has_own_kv)
        cache_index = self._cache_indexes[index]
        if isinstance(shape, LatentConfig):
            return Block(norm, self._attention.latent_attention(module, shape, cache_index), writes_cache=True)
        return Block(norm, load_recurrent(self._reader, module, shape, cache_index), writes_cache=True)

    def _mlp(self, prefix: str, module: str, shape: LayerConfig) -> Callable[[Tensor, Step], Tensor]:
        if shape.experts is None:
            return load_mlp(self._reader, f"{prefix}.{module}", shape.mlp_width)
        if shape.mlp_width:
            return load_mlp_beside_experts(self._reader, prefix, shape.mlp_width, shape.experts)
        return load_mixture(self._reader, prefix, shape.experts)

    def _layer_input(self, prefix: str, index: int) -> LayerInput:
        """The model multiplies the sum of the two embeddings by sqrt(1/2), which here goes into each of them."""
        reader, config, size = self._reader, self.config, self.config.layer_input_size
        own = slice(index * size, (index + 1) * size)
        tables, projections = self._layer_input_weights
        if index == len(config.layers) - 1:
            del self._layer_input_weights  # They map gigabytes of their file.
        norm = reader.norm_of(reader.norm_weight(f"{self._body}per_layer_projection_norm", size) * 0.5**0.5)
        return LayerInput(
            table=self._table(tables.columns(own)),
            table_scale=(size / 2) ** 0.5,
            projection=reader.linear(projections.rows(own)),
            projection_norm=replace(norm, eps=norm.eps * config.hidden_size),  # For an input times hidden_size**-0.5.
            gate=reader.linear(reader.matrix(f"{prefix}.per_layer_input_gate", size), activation=config.activation),
            output=reader.linear(reader.matrix(f"{prefix}.per_layer_projection", config.hidden_size, size)),
        )

    @functools.cached_property
    def _layer_input_weights(self) -> tuple[Weight, Weight]:
        """The table and the projection that all layers' inputs are stored in."""
        width = len(self.config.layers) * self.config.layer_input_size
        tables = self._reader.matrix(f"{self._body}embed_tokens_per_layer", self.config.vocab_size, width)
        return tables, self._reader.matrix(f"{self._body}per_layer_model_projection", width)
