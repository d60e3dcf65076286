"""The decoder of every generating family, written against `Ops`."""

from collections.abc import Callable

from torch import Tensor

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.kv_cache import KvCache
from ekiden_engine.models.decoder_loader import DecoderLoader
from ekiden_engine.models.model import Progress
from ekiden_engine.models.step import NO_NORM, Step


class Decoder:
    """A `Model` that generates. What differs between families is data in its blocks."""

    def __init__(self, loader: DecoderLoader, progress: Progress = iter) -> None:
        self._config, self._ops, self._ranks = loader.config, loader.ops, loader.ranks
        self.cache_specs = list(self._config.cache_specs(self._ranks.size).values())
        self._embedding = loader.embedding()
        self._layers = [loader.layer(index) for index in progress(range(len(self._config.layers)))]
        self._norm = loader.final_norm()
        self._head = loader.head(self._embedding)
        self._last_writer = [block for layer in self._layers for block in layer if block.writes_cache][-1]

    def forward(self, batch: Batch, cache: KvCache, after_layer: Callable[[], None] = lambda: None) -> Tensor:
        """Write what the layers keep of the batch to `cache`, and return its final hidden states."""
        ops = self._ops
        residual = ops.embed(self._embedding, batch, self._config.embedding_scale)
        for insert in batch.inserts:
            ops.mix_rows(residual, insert.embeddings, insert.rows, replaces=True)
        embeddings = ops.add_norm(residual, None, NO_NORM) if self._config.layer_input_size else None
        step = Step(ops, self._ranks, batch, cache.layers, residual, embeddings)
        update = None  # Each norm first adds the last block's output to the residual.
        for layer in self._layers:
            for block in layer:
                update = block.body(ops.add_norm(step.residual, update, block.norm), step)
                if block.output_norm is not None:
                    update = ops.add_norm(update, None, block.output_norm)
                if batch.ends_only and block is self._last_writer:
                    update = _keep_last_tokens(step, update)
            after_layer()
        return ops.add_norm(step.residual, update, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """Each rank computes those of its share of the vocabulary, and only rank 0 is sure to get them all."""
        own = self._ops.logits(hidden, self._head)
        if self._ranks.size == 1:
            return own
        parts, end = [], 0
        shares = self._ranks.vocabulary_shares(self._config.vocab_size)
        for part, share in zip(self._ranks.collect(own), shares, strict=False):
            if share.stop > end:
                parts.append(part[:, end - share.start :])
                end = share.stop
        return self._ops.concat(parts) if parts else own


def _keep_last_tokens(step: Step, update: Tensor) -> Tensor:
    """Go on with only each row's last token, now that the others have left all that they must in the cache."""
    ops, ends = step.ops, step.batch.row_starts[1:] - 1
    step.batch = step.batch.last_tokens()
    step.residual = ops.take_rows(step.residual, ends)
    if step.embeddings is not None:
        step.embeddings = ops.take_rows(step.embeddings, ends)
    return ops.take_rows(update, ends)
