"""Idefics3's vision tower and connector: from one tile of a picture to the embeddings of its tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.parts import Heads
from ekiden_engine.cache.layout import BLOCK_SIZE
from ekiden_engine.checkpoint.vision_config import VisionConfig
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.models.encoder import EncoderLoader, EncoderStack
from ekiden_engine.rounding import ceil_div
from ekiden_engine.weight import Weight

_BODY = "model.vision_model"
_PARTS = (*(f"self_attn.{each}_proj" for each in ("q", "k", "v", "out")), "layer_norm2", "mlp.fc1", "mlp.fc2")


class VisionTower:
    """Encodes image tiles, one at a time.

    Patches are ordered by the token that they end up in, so that the pixel shuffle is only a reshape.
    """

    def __init__(self, config: VisionConfig, text_width: int, checkpoint: Checkpoint, ops: Ops) -> None:
        self._config = config
        self._ops = ops
        hidden = config.hidden_size
        patch = config.patch_size
        num_patches = config.side**2
        weight = checkpoint.read(f"{_BODY}.embeddings.patch_embedding.weight", hidden, 3, patch, patch).flatten(1)
        self._patches = ops.prepare_linear(
            Weight(weight), checkpoint.vector(f"{_BODY}.embeddings.patch_embedding.bias", hidden)
        )
        positions = checkpoint.read(f"{_BODY}.embeddings.position_embedding.weight", num_patches, hidden)
        self._positions = ops.upload(positions[self._by_token(_position_ids(config.side).numpy())[:, 0]].float())

        sizes = hidden, config.intermediate_size
        loader = EncoderLoader(
            checkpoint, ops, *sizes, "gelu_tanh", config.layer_norm_eps, norms_replace_residual=False
        )
        prefixes = [f"{_BODY}.encoder.layers.{index}" for index in range(config.num_hidden_layers)]
        first_norm, *norms = [*(f"{prefix}.layer_norm1" for prefix in prefixes), f"{_BODY}.post_layernorm"]
        layers = [loader.layer(prefix, _PARTS, norm) for prefix, norm in zip(prefixes, norms, strict=True)]
        heads = Heads(config.num_attention_heads, config.num_attention_heads, hidden // config.num_attention_heads)
        self._stack = EncoderStack(ops, heads, num_patches, loader.norm(first_norm), layers)
        shape = text_width, hidden * config.scale_factor**2
        self._connector = ops.prepare_linear(
            checkpoint.matrix("model.connector.modality_projection.proj.weight", *shape)
        )

        self._kv = ops.allocate_kv(ops.place([heads.kv_spec()]), ceil_div(num_patches, BLOCK_SIZE))
        self._batch = _one_row(ops, num_patches)

    def encode(self, tile: bytes, after_layer: Callable[[], None]) -> Tensor:
        """The embeddings of an image tile's tokens. `tile` is RGB bytes, row after row."""
        config, ops = self._config, self._ops
        side, patch = config.side, config.patch_size
        pixels = np.frombuffer(tile, np.uint8).reshape(config.image_size, -1, 3)[: side * patch, : side * patch]
        pixels = ((pixels * config.rescale_factor - config.image_mean) / config.image_std).astype(np.float32)
        # This stays in NumPy: glibc fails to reuse torch's aligned blocks, and the heap would grow with every tile.
        patches = self._by_token(pixels.reshape(side, patch, side, patch, 3).transpose(0, 2, 4, 1, 3))
        update = ops.linear(ops.matrix(torch.from_numpy(patches)), self._patches)
        x = self._stack.run(ops.matrix(self._positions, is_residual=True), update, self._batch, self._kv, after_layer)
        return ops.linear(ops.matrix(x.reshape(-1, self._connector.num_inputs)), self._connector)

    def _by_token(self, grid: NDArray[Any]) -> NDArray[Any]:
        """[side, side, ...] to [patches, width]."""
        scale, side = self._config.scale_factor, self._config.side
        return grid.reshape(side // scale, scale, side // scale, scale, -1).swapaxes(1, 2).reshape(side * side, -1)


def _one_row(ops: Ops, length: int) -> Batch:
    """A batch of one row, in blocks 0, 1, 2 and so on. Its token ids are never read."""
    zeros, counting, row_starts = (
        ops.upload(torch.tensor(values, dtype=torch.int32)) for values in ([0] * length, range(length), [0, length])
    )
    return Batch(
        token_ids=zeros,
        drawn=zeros,
        positions=counting,
        token_rows=zeros,
        row_starts=row_starts,
        table_starts=zeros[:1],
        block_ids=counting,
        num_decodes=0,
        max_len=length,
    )


def _position_ids(side: int) -> Tensor:
    """Each patch's row in the table of positions, as [side, side].

    The model was trained with positions found by comparing floats, which round oddly for some sides.
    """
    steps = torch.arange(side, dtype=torch.float32) * (1 / torch.tensor(float(side)))
    along = torch.bucketize(steps, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return along[:, None] * side + along
