"""`Ops.recur` in plain float32 torch. A page is its matrix's position, the matrix, and the log as a ring."""

import torch
from torch import Tensor
from torch.nn import functional

from ekiden_engine.backends.batch import Batch
from ekiden_engine.backends.kv_cache import LayerState
from ekiden_engine.backends.parts import Recurrence
from ekiden_engine.cache.specs import LOG_LEN, MAX_LAG, MAX_TAPS, StateSpec
from ekiden_engine.rounding import round_up


def page_bytes(spec: StateSpec) -> int:
    return round_up(4 * sum(_part_sizes(spec)), 64)


def recur(x: Tensor, state: LayerState, batch: Batch, recurrence: Recurrence) -> Tensor:
    assert batch.state_starts is not None
    assert batch.run_ends is not None
    assert batch.settled is not None
    spec = recurrence.spec
    y = x.new_zeros(len(x), spec.num_heads * spec.value_dim)
    inputs = _by_head(x, recurrence)
    pages = state.pages.view(torch.float32)[..., : sum(_part_sizes(spec))]
    numbers = state.first_page + torch.arange(spec.num_heads, device=x.device)
    for row, (first, end) in enumerate(zip(batch.row_starts.tolist(), batch.run_ends.tolist(), strict=False)):
        if first < end:
            own = batch.block_ids[batch.state_starts[row] + numbers // pages.shape[1]], numbers % pages.shape[1]
            start, settled = int(batch.positions[first]), int(batch.settled[row])
            y[first:end], pages[own] = _run(inputs[first:end], pages[own], start, settled, recurrence)
    return y


def _part_sizes(spec: StateSpec) -> list[int]:
    return [1, spec.key_dim * spec.value_dim, LOG_LEN * spec.log_width]


def _by_head(x: Tensor, recurrence: Recurrence) -> Tensor:
    """[rows, heads, log_width]: each head's own query, key, value and gates. Gates that `x` lacks are 0."""
    spec, num_keys = recurrence.spec, recurrence.num_key_heads
    widths = [num_keys * spec.key_dim] * 2 + [spec.num_heads * spec.value_dim] + [spec.num_heads] * 2
    queries, keys, *rest = torch.split(functional.pad(x, (0, sum(widths) - x.shape[1])), widths, 1)
    shared = [torch.unflatten(each, 1, (num_keys, -1)) for each in (queries, keys)]
    own = [torch.unflatten(each, 1, (spec.num_heads, -1)) for each in rest]
    return torch.cat([each.repeat_interleave(spec.num_heads // num_keys, 1) for each in shared] + own, 2)


def _run(inputs: Tensor, pages: Tensor, start: int, settled: int, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    """One run's outputs, and its heads' pages after it."""
    spec, end = recurrence.spec, start + len(inputs)
    header, stored, flat_log = torch.split(pages, _part_sizes(spec), 1)
    position, log = header.view(torch.int32), flat_log.view(spec.num_heads, LOG_LEN, -1)
    first = min(start, max(int(position[0]), start - MAX_LAG, 0))
    matrix = stored.view(-1, spec.key_dim, spec.value_dim).clone()
    if first == 0:
        matrix.zero_()
    earlier = [
        log[:, at % LOG_LEN] if at >= 0 else log[:, 0].clone().zero_() for at in range(first - MAX_TAPS + 1, start)
    ]
    history = torch.cat([torch.stack(earlier), inputs])
    taps, bias = _by_head(recurrence.taps, recurrence), _by_head(recurrence.tap_bias[None], recurrence)[0]
    outputs = []
    for index, at in enumerate(range(first, end)):
        if at == max(first, settled):
            stored.copy_(matrix.flatten(1))
            position.fill_(at)
        seen = history[index : index + MAX_TAPS]
        matrix, output = _step(matrix, functional.silu((seen * taps).sum(0) + bias), seen[-1, :, -2:], recurrence)
        outputs.append(output.flatten())
    for at in range(max(start, end - LOG_LEN), end):
        log[:, at % LOG_LEN] = inputs[at - start]
    return torch.stack(outputs[start - first :]), pages


def _step(matrix: Tensor, convolved: Tensor, gates: Tensor, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    """Take one token into each head's matrix, and read its output."""
    spec = recurrence.spec
    query, key, value, _ = torch.split(convolved[:, None], [spec.key_dim, spec.key_dim, spec.value_dim, 2], -1)
    step = functional.softplus(gates[:, 0] + recurrence.step_bias)[:, None, None]
    matrix = matrix * (-recurrence.decay_rates[:, None, None] * step).exp()
    if recurrence.skips is not None:
        matrix = matrix + key.mT * (step * value)
        return matrix, query @ matrix + recurrence.skips[:, None, None] * value
    query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    matrix = matrix + key.mT * (gates[:, 1, None, None].sigmoid() * (value - key @ matrix))
    return matrix, query @ matrix * spec.key_dim**-0.5
