"""The interface between models and hardware.

A backend that serves must be batch-invariant: a token's result may depend on its own inputs and absolute position,
never on the other rows, the chunk boundaries or the thread count.

Shapes use T for the step's tokens, R for its rows and S for the choices that sample.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import msgspec
import torch
from torch import Tensor

from ekiden_engine.activations import Activation
from ekiden_engine.weight import Weight, join
from ekiden_transport.kv.pool import Completion, Done, HostPool, KvPool


@dataclass(frozen=True)
class Linear:
    """A weight matrix and its bias, in the layout of the backend that prepared them."""

    weight: Tensor
    bias: Tensor | None
    num_inputs: int
    num_outputs: int
    gated: bool = False
    activation: Activation = "none"  # Of a gated layer's gate.
    scales: Tensor | None = None  # With int8 weights, a float32 for each output.
    num_experts: int = 1  # This many matrices, one after another.


@dataclass(frozen=True)
class Experts:
    """A mixture of experts: a router that chooses some for each token, and all of their gated MLPs."""

    router: Linear
    gate_up: Linear
    down: Linear
    num_chosen: int
    renormalizes: bool  # Whether the chosen experts' weights are scaled to add up to 1.


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias, a layer norm. Both tensors are float32."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None
    replaces_residual: bool = False


@dataclass(frozen=True)
class Heads:
    """How many attention heads one rank has, and how wide each is."""

    num_query: int
    num_kv: int
    dim: int


@dataclass(frozen=True)
class KvCache:
    """The KV blocks: a tensor for the kernels, and the same memory as a pool for the KV links.

    The order within a block is the backend's own.
    """

    tensor: Tensor  # [layers, KV heads, blocks, block_size, width]
    pool: KvPool

    def copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        """Copy each (source, target) pair of blocks, in order."""
        for source, target in pairs:
            self.tensor[:, :, target] = self.tensor[:, :, source]

    @classmethod
    def on_host(cls, dtype: torch.dtype, *shape: int) -> Self:
        """A cache in host memory that other engines can map."""
        num_layers, num_heads, num_blocks, block_size, width = shape
        pool = HostPool(num_layers * num_heads, num_blocks, block_size * width * dtype.itemsize)
        return cls(torch.from_numpy(pool.blocks).view(dtype).view(shape), pool)


class Insert(NamedTuple):
    """Embeddings that take the place of some tokens' own, as those of an image tile do."""

    embeddings: Tensor
    rows: Tensor  # [T] int32: each token's row of `embeddings`, or -1 if it keeps its own.


class _BatchHeader(msgspec.Struct):
    """All of a serialized `Batch` but the contents of its tensors."""

    lengths: dict[str, int]  # Of the tensor fields, by name, in the order in which they are joined.
    scalars: dict[str, Any]
    insert_shapes: list[tuple[int, ...]]


@dataclass(frozen=True)
class Batch:
    """The whole input of a forward pass: a step's tokens, row after row, and where their KV goes.

    Each tensor field is a vector of int32. A new one, or a new scalar, reaches the other ranks with no more code.
    """

    token_ids: Tensor  # [T]: -1 - i stands for `drawn[i]`.
    drawn: Tensor  # The tokens of the step before, which the host may not have seen yet. A failed draw is -1.
    positions: Tensor  # [T]: -1 in the rows that pad a step to one of `Ops.decode_sizes`.
    token_rows: Tensor  # [T]: the row that each token is in.
    row_starts: Tensor  # [R + 1]
    table_starts: Tensor  # [R]: where each row's blocks start in `block_ids`.
    block_ids: Tensor
    num_decodes: int  # This many rows at the start have one token each. It may be an undercount.
    max_len: int  # No position reaches it.
    ends_only: bool = False  # Whether the only hidden states wanted are those of each row's last token.
    num_block_ids: int = 0  # How many were in use when the batch was made.
    inserts: tuple[Insert, ...] = ()

    def serialize(self) -> tuple[bytes, list[Tensor]]:
        """A header, and the tensors to send after it, in order. They stay on their device."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "inserts"}
        values["block_ids"] = self.block_ids[: max(1, self.num_block_ids)]
        vectors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        header = _BatchHeader(
            lengths={name: len(vector) for name, vector in vectors.items()},
            scalars={name: value for name, value in values.items() if name not in vectors},
            insert_shapes=[tuple(insert.embeddings.shape) for insert in self.inserts],
        )
        tensors = [torch.cat(list(vectors.values()))]
        for insert in self.inserts:
            tensors += [insert.embeddings.float().contiguous(), insert.rows]
        return msgspec.msgpack.encode(header), tensors

    @classmethod
    def deserialize(cls, data: bytes, receive: Callable[[tuple[int, ...], torch.dtype], Tensor], ops: "Ops") -> Self:
        """Rebuild a batch from its header. `receive` is told the shape and type of each tensor in turn."""
        header = msgspec.msgpack.decode(data, type=_BatchHeader)
        lengths = list(header.lengths.values())
        parts = torch.split(receive((sum(lengths),), torch.int32), lengths)
        # Each is copied out, since kernels are compiled for aligned addresses.
        vectors: dict[str, Any] = {name: part.clone() for name, part in zip(header.lengths, parts, strict=True)}
        inserts = []
        for shape in header.insert_shapes:
            embeddings = ops.matrix(receive(shape, torch.float32))
            inserts.append(Insert(embeddings, receive((header.lengths["token_ids"],), torch.int32)))
        return cls(**vectors, **header.scalars, inserts=tuple(inserts))


@dataclass(frozen=True)
class Sampling:
    """How each of S choices samples.

    Masked tokens are ruled out, and then edits applied: add `bias`, shrink by `repetition`, subtract `penalty`. A
    choice's edits come in `EDIT_PASSES` passes, one after the other. Each is a range, which choices may share.
    Then come temperature, min-p, top-k and top-p; tokens that tie at a cut-off are all kept.
    The winner is the token with the largest `log(p) - log(-log(1 - u))`, where `u` is in (0, 1) and hashes
    `noise_keys + token id * NOISE_STRIDE`.
    """

    logit_rows: Tensor  # [S] int32
    settings: Tensor  # [S, 3] float32: temperature (0 is greedy), min_p, top_p.
    top_k: Tensor  # [S] int32: 0 is off.
    noise_keys: Tensor  # [S] int64
    edit_ranges: Tensor  # [S, EDIT_PASSES, 2] int32: start and end.
    edit_token_ids: Tensor  # [edits] int32, distinct within a range.
    edits: Tensor  # [edits, 3] float32: bias, repetition, penalty.
    mask_rows: Tensor  # [S] int32: a row of `masks`, or -1 for none.
    masks: Tensor  # [masks, words] int32: bit i % 32 of word i // 32 allows token i.


EDIT_PASSES = 4
# The constants of the SplitMix64 generator. `u` is the top 52 bits of its output, plus a half, over 2**52.
NOISE_STRIDE = 0x9E3779B97F4A7C15
NOISE_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # (shift, multiplier)


@dataclass(frozen=True)
class Scores:
    """The logprob and rank of each of S tokens, and the likeliest alternatives to it."""

    logprobs: Tensor  # [S] float32
    ranks: Tensor  # [S] int32: 1 + the number of likelier tokens.
    top_token_ids: Tensor  # [S, k] int32, likeliest first, and lowest id first among equals.
    top_logprobs: Tensor  # [S, k] float32


class Ops(ABC):
    """A backend: every operation that a model or the runner may ask of the hardware.

    The defaults suit one that computes on the host, as it is called.
    """

    name: str
    device = torch.device("cpu")
    is_reproducible = True
    fallbacks: frozenset[str] = frozenset()  # The variants that it does without.
    runs_ahead = False  # Whether operations return before their results exist.
    logit_rows_at_once = 96  # Logits are as wide as the vocabulary, so a long prompt is scored in parts.
    default_batched_tokens = 512
    max_decode_blocks = 1 << 17  # The most that the tables of `Batch.num_decodes` rows may hold between them.

    @property
    def numerics(self) -> str:
        """Its name in the fingerprint. Backends that share it give the same bits."""
        return self.name

    @abstractmethod
    def prepare_linear(self, weight: Weight, bias: Tensor | None = None, activation: Activation = "none") -> Linear:
        """Pack a layer for `linear`. `weight` is [outputs, inputs], or with no bias, [experts, outputs, inputs]."""

    @abstractmethod
    def prepare_gated_linear(
        self, gate: Weight, up: Weight, biases: tuple[Tensor, Tensor] | None = None, activation: Activation = "silu"
    ) -> Linear:
        """A layer that computes activation(gate(x)) * up(x)."""

    @abstractmethod
    def kv_block_bytes(self, heads: Heads, block_size: int) -> int:
        """The size of one block in one layer."""

    @abstractmethod
    def allocate_kv(self, num_layers: int, heads: Heads, num_blocks: int, block_size: int) -> KvCache:
        """Make the KV cache of a model."""

    @abstractmethod
    def embed(self, table: Linear, batch: Batch, scale: float = 1) -> Tensor:
        """Look up the batch's tokens. The table is a `Linear`, so that a tied output layer is stored once."""

    @abstractmethod
    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        """Multiply by the layer's weight, add its bias, and apply its activation or gate."""

    @abstractmethod
    def mix_experts(self, x: Tensor, experts: Experts) -> Tensor:
        """Each token's likeliest experts, the lowest first among equals, weighted and added in that order."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to `residual` in place, and return the sum normalised."""

    @abstractmethod
    def rotate_and_cache(
        self, qkv: Tensor, kv: Tensor, batch: Batch, heads: Heads, rope: Tensor, norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Normalise and rotate the queries and keys, write keys and values to one layer's `kv`, return the queries.

        `rope` is [positions, dim], cosines then sines. `qkv` may be overwritten.
        """

    @abstractmethod
    def attention(
        self, queries: Tensor, kv: Tensor, batch: Batch, heads: Heads, window: int | None, causal: bool = True
    ) -> Tensor:
        """Attention over the cache. With a window, a token sees that many positions, its own included.

        If it is not causal, each token sees what the last of its row does.
        """

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]`, as a matrix that the other operations can take."""

    @abstractmethod
    def mix_rows(self, residual: Tensor, source: Tensor, rows: Tensor, replaces: bool) -> None:
        """Add row `rows[t]` of `source` to row t, or put it there. A negative one changes nothing."""

    @abstractmethod
    def matrix(self, values: Tensor, is_residual: bool = False) -> Tensor:
        """A copy that the other operations can take, as a layer's input or as a residual."""

    @abstractmethod
    def sample(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """Draw [S] int32 token ids, with -1 where the logits have no finite maximum. `logits` is left as it is."""

    @abstractmethod
    def score(self, logits: Tensor, logit_rows: Tensor, token_ids: Tensor, k: int) -> Scores:
        """Score each token in its row of logits, with k alternatives. The -1 of a failed draw is scored as id 0."""

    def prepare_joined_linear(self, parts: Sequence[Weight], bias: Tensor | None = None) -> Linear:
        """A layer with the outputs of each of `parts` in turn. A backend may keep those of different forms apart."""
        return self.prepare_linear(join(parts), bias)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a faster way to call `compute` again, on new values in the same input tensors.

        `compute` may only call these operations. A result is valid until any captured function is next called.
        """
        return compute

    def decode_sizes(self, max_rows: int) -> list[int]:
        """The sizes of decode step to capture at the start, ascending. A step is padded up to the next one.

        If there are none, no step is padded, and each size is captured when it first occurs.
        """
        return []

    def logits(self, x: Tensor, layer: Linear) -> Tensor:
        """`linear`, with a float32 result."""
        return self.linear(x, layer)

    def upload(self, values: Tensor, target: Tensor | None = None) -> Tensor:
        """Bring a host tensor to the operations, without waiting. `target` is part of an earlier result."""
        return values if target is None else target.copy_(values)

    def download(self, tensors: list[Tensor]) -> tuple[list[Tensor], Completion]:
        """Start copying tensors to the host. The copies hold the values once the completion says so."""
        return tensors, Done()

    def kv_budget_bytes(self, rehearse: Callable[[], object]) -> int | None:
        """What a device has left after `rehearse`, the largest step. None if the pool is in host memory."""
        return None

    def self_test(self, exercise: Callable[[], object], max_tokens: int) -> None:  # noqa: B027
        """Compile and check what `exercise` uses, for every step of up to `max_tokens`. It may compute garbage.

        This adds to `fallbacks`, or raises `StartupError`. A backend that the test suite runs as it is needs none.
        """

    def use_fallbacks(self, fallbacks: frozenset[str]) -> None:
        """From now on, do without these variants."""
        self.fallbacks = fallbacks

    def check_device(self) -> None:  # noqa: B027
        """Raise if an error has left the device unusable, which no retry can mend."""
