"""Each Triton kernel against the plain torch backend, at sizes that fill no tile exactly."""

import dataclasses
import itertools
from typing import Any, TypeVar

import torch
from torch import Tensor

from ekiden_engine.backends.cuda import matmul
from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.ops import Batch, Experts, Heads, Linear, Norm, Ops, Sampling
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.models.rope import unrotated_table

T = TypeVar("T")
Span = tuple[int, int, int]  # (sequence, start, end)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
ATTENTION_CASES = {
    "64 wide": (Heads(6, 2, 64), None),
    "128 wide, window": (Heads(4, 1, 128), 70),
    "256 wide": (Heads(2, 1, 256), None),
    "96 wide, window": (Heads(7, 1, 96), 300),
}
_REFERENCE = ReferenceOps()


def _ops(gpu: Gpu, dtype: torch.dtype, reproducible: bool = True) -> CudaOps:
    torch.manual_seed(0)
    ops = CudaOps(gpu, reproducible)
    ops.prepare_linear(torch.zeros(1, 1, dtype=dtype))  # The first weight sets the type.
    return ops


def _uploaded(ops: Ops, value: T) -> T:
    fields: dict[str, Any] = {name: ops.upload(each) for name, each in vars(value).items() if isinstance(each, Tensor)}
    return dataclasses.replace(value, **fields)  # type: ignore[type-var]


def _assert_close(actual: Tensor, expected: Tensor, steps: float = 2) -> None:
    """Within a few rounding steps of the result's own type."""
    tolerance = steps * max(torch.finfo(actual.dtype).eps, 1e-4)
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=tolerance, atol=tolerance)


def _ints(values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def _batch(spans: list[Span], tables: Tensor) -> Batch:
    lengths = [end - start for _, start, end in spans]
    return Batch(
        token_ids=_ints([0] * sum(lengths)),
        drawn=_ints([0]),
        positions=_ints(at for _, start, end in spans for at in range(start, end)),
        token_rows=_ints(row for row, length in enumerate(lengths) for _ in range(length)),
        row_starts=_ints(itertools.accumulate(lengths, initial=0)),
        table_starts=_ints(row * tables.shape[1] for row in range(len(spans))),
        block_ids=tables[[sequence for sequence, _, _ in spans]].flatten(),
        num_decodes=len(list(itertools.takewhile(lambda length: length == 1, lengths))),
        max_len=16 * tables.shape[1],
    )


def check_matmul(gpu: Gpu, dtype: torch.dtype, reproducible: bool = True, num_inputs: int = 200) -> None:
    """Every tile must give the same bits."""
    ops = _ops(gpu, dtype, reproducible)
    x, biases = torch.randn(150, num_inputs).to(dtype), torch.randn(2, 270).to(dtype).float()
    weights = (torch.randn(2, 270, num_inputs) * num_inputs**-0.5).to(dtype)

    def layers(backend: Ops) -> list[Linear]:
        gated = backend.prepare_gated_linear(weights[0], weights[1], (biases[0], biases[1]))
        return [backend.prepare_linear(weights[0]), backend.prepare_linear(weights[1], biases[1]), gated]

    for layer, plain in zip(layers(ops), layers(_REFERENCE), strict=True):
        y = ops.linear(ops.upload(x), layer)
        _assert_close(y, _REFERENCE.linear(x.float(), plain), steps=2 if reproducible else 6)
        if reproducible:
            assert torch.equal(ops.linear(ops.upload(x[-1:]), layer), y[-1:]), "a row differs alone"
            for tile in matmul.TILES:
                assert torch.equal(ops.multiply(ops.upload(x), layer, dtype, tile.fitted(gpu.shared_bytes)), y), tile
    head = layers(ops)[0]
    if reproducible:
        _assert_close(ops.logits(ops.upload(x), head), x.float() @ weights[0].float().T)
    tokens = dataclasses.replace(
        _batch([(0, 0, 4)], _ints([0])[None]), token_ids=_ints([269, 0, -2, -1]), drawn=_ints([-1, 7])
    )
    assert torch.equal(ops.embed(head, _uploaded(ops, tokens)).cpu(), weights[0, [269, 0, 7, 0]].float())


def check_norm(gpu: Gpu, dtype: torch.dtype) -> None:
    ops = _ops(gpu, dtype)
    for width, has_update in ((72, False), (1100, True), (4096, True)):
        expected, update, norm = torch.randn(3, width), torch.randn(3, width).to(dtype), Norm(torch.rand(width), 1e-5)
        residual = ops.upload(expected)
        y = ops.add_norm(residual, ops.upload(update) if has_update else None, _uploaded(ops, norm))
        _assert_close(y, _REFERENCE.add_norm(expected, update.float() if has_update else None, norm))
        assert torch.equal(residual.cpu(), expected)
        assert torch.equal(ops.take_rows(y, ops.upload(_ints([2, 2, 0]))).cpu(), y.cpu()[[2, 2, 0]])


def check_attention(gpu: Gpu, dtype: torch.dtype, heads: Heads, window: int | None, length: int = 290) -> None:
    """With rotary and the KV write, on scattered blocks. A position must get the same bits from any kind of row."""
    ops, lengths = _ops(gpu, dtype), (length, 37, 1)
    qkv = torch.randn(3, length, (heads.num_query + 2 * heads.num_kv) * heads.dim).to(dtype)
    angles, tables = torch.randn(length, heads.dim // 2), torch.randperm(3 * (length // 16 + 1)).int().view(3, -1)
    rope, norms = torch.cat([angles.cos(), angles.sin()], 1), [Norm(torch.rand(heads.dim) + 0.5, 1e-6) for _ in "qk"]

    def attend(backend: Ops, kv: Tensor, spans: list[Span]) -> Tensor:
        batch, x = _uploaded(backend, _batch(spans, tables)), torch.cat([qkv[s, start:end] for s, start, end in spans])
        own_norms = (_uploaded(backend, norms[0]), _uploaded(backend, norms[1])) if window else None
        x = backend.upload(x.float() if backend is _REFERENCE else x)
        queries = backend.rotate_and_cache(x, kv, batch, heads, backend.upload(rope), own_norms)
        return backend.attention(queries, kv, batch, heads, window).cpu()

    cache, plain_cache = (backend.allocate_kv(1, heads, tables.numel(), 16) for backend in (ops, _REFERENCE))
    cache.tensor.fill_(torch.nan)  # Nothing may be read that has not been written.
    whole = [(sequence, 0, end) for sequence, end in enumerate(lengths)]
    y = attend(ops, cache.tensor[0], whole)
    _assert_close(y, attend(_REFERENCE, plain_cache.tensor[0], whole), steps=4)

    decodes = [(0, length - 1, length), (1, 16, 17), (0, 255, 256), (0, 256, 257)]
    for spans in (decodes, [*decodes[:2], (0, 253, 258), (2, 0, 1), (0, 51, 75)]):
        expected = torch.cat([y[sum(lengths[:s]) + start : sum(lengths[:s]) + end] for s, start, end in spans])
        assert torch.equal(attend(ops, cache.tensor[0], spans), expected), f"the rows {spans} differ from the prefill"


def check_sampling(gpu: Gpu, vocab_size: int) -> None:
    ops = _ops(gpu, torch.bfloat16)
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0.05, 1, 0), (2, 0, 0.8, 0), (3, 0, 1, 5), (1.5, 0.01, 0.9, 40)] * 3
    count, num_edits = len(settings), vocab_size // 3
    logits = torch.randn(4, vocab_size) * 2
    logits[3, 5] = torch.nan
    sampling = Sampling(
        logit_rows=_ints([index % 3 for index in range(count - 1)] + [3]),
        settings=torch.tensor([each[:3] for each in settings], dtype=torch.float32),
        top_k=_ints(each[3] for each in settings),
        noise_keys=torch.randint(-(2**63), 2**63 - 1, (count,)),
        edit_starts=_ints(min(index, 7) * num_edits for index in range(count + 1)),
        edit_token_ids=torch.cat([torch.randperm(vocab_size)[:num_edits] for _ in range(7)]).int(),
        edits=torch.rand(7 * num_edits, 3) * 2 + 0.1,
        mask_rows=_ints(index % 2 if 4 < index < 12 else -1 for index in range(count)),
        masks=torch.randint(-(2**31), 2**31, (2, -(-vocab_size // 32))).int(),
    )
    drawn, expected = (
        ops.sample(ops.upload(logits), _uploaded(ops, sampling)).cpu(),
        _REFERENCE.sample(logits, sampling),
    )
    assert drawn.tolist() == expected.tolist(), f"drew {drawn.tolist()}, not {expected.tolist()}"

    logits = (logits[:3] * 4).round()  # Rounded, so that there are ties.
    rows, token_ids = _ints([2, 0, 0]), _ints([vocab_size - 1, 0, -1])
    for k in (0, 1, 20):
        scores = ops.score(ops.upload(logits), ops.upload(rows), ops.upload(token_ids), k)
        plain = _REFERENCE.score(logits, rows, token_ids, k)
        torch.testing.assert_close(vars(scores), vars(plain), rtol=1e-4, atol=1e-4, check_device=False)


def check_variants(gpu: Gpu, dtype: torch.dtype) -> None:
    """int8, the other activations, layer norms, mixed-in rows and attention without a mask."""
    ops = _ops(gpu, dtype)
    x, weight, bias = torch.randn(37, 96).to(dtype), (torch.randn(96, 96) / 10).to(dtype), torch.randn(96)
    rows, batch, heads = (
        _ints(range(-1, 36)),
        _batch([(0, 0, 30), (1, 0, 7)], _ints([2, 0, 1, 3]).view(2, 2)),
        Heads(2, 2, 16),
    )

    def compute(backend: Ops) -> list[Tensor]:
        own, residual, tokens = backend.matrix(x), backend.matrix(x, is_residual=True), _uploaded(backend, batch)
        rounded = backend.prepare_linear(weight, bias, "gelu", int8=True)
        gated = backend.prepare_gated_linear(weight, weight.flip(0), None, "gelu_tanh", int8=True)
        backend.mix_rows(residual, own, backend.upload(rows), replaces=False)
        normed = backend.add_norm(
            residual, own, _uploaded(backend, Norm(bias.abs(), 1e-5, bias, replaces_residual=True))
        )
        kv = backend.allocate_kv(1, heads, 4, 16).tensor[0]
        queries = backend.rotate_and_cache(own, kv, tokens, heads, backend.upload(unrotated_table(16, 32)), None)
        attended = backend.attention(queries, kv, tokens, heads, None, causal=False)
        embedded = backend.embed(rounded, tokens, 3)
        return [backend.linear(own, rounded), backend.linear(own, gated), normed, residual, attended, embedded]

    for actual, expected in zip(compute(ops), compute(_REFERENCE), strict=True):
        _assert_close(actual, expected, steps=4)


def check_experts(gpu: Gpu, dtype: torch.dtype, int8: bool = False) -> None:
    """Two experts always tie, one has more rows than a tile, and a token must get the same bits alone."""
    ops = _ops(gpu, dtype)
    # In eighths, so that the router's sums are exact in any order.
    x, router = ((8 * torch.randn(count, 40)).round().to(dtype) / 8 for count in (90, 3))
    router = router[[0, 1, 1, 2, 2]] / 8
    gate, up, down = ((torch.randn(5, *shape) / 6).to(dtype) for shape in ((24, 40), (24, 40), (40, 24)))

    def mix(backend: Ops, rows: Tensor) -> Tensor:
        layers = backend.prepare_gated_linear(gate, up, int8=int8), backend.prepare_linear(down, int8=int8)
        return backend.mix_experts(backend.matrix(rows), Experts(backend.prepare_linear(router), *layers, 3, int8))

    _assert_close(y := mix(ops, x), mix(_REFERENCE, x), steps=4)
    assert torch.equal(mix(ops, x[-1:]), y[-1:]), "a row differs alone"
