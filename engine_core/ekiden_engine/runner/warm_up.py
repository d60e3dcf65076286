"""Steps that serve no request: one to measure memory, and some to compile kernels before any request waits."""

from array import array

import torch
from msgspec.structs import replace

from ekiden_engine.backends.ops import Ops
from ekiden_engine.models.model import Model
from ekiden_engine.runner.inputs import BatchInputs
from ekiden_engine.runner.runner import Runner
from ekiden_engine.scheduling.plan import Row, StepPlan
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_engine.scheduling.tiles import Tile
from ekiden_transport.errors import StartupError
from ekiden_transport.messages import EngineInfo, SamplingParams, Submit


def rehearse(model: Model, ops: Ops, info: EngineInfo) -> None:
    """Allocate what the largest step does. Its rows are all padding, so one block of KV is enough."""
    num_tokens = info.max_num_batched_tokens
    inputs = BatchInputs(replace(info, max_num_seqs=num_tokens, kv_tokens=info.block_size), ops)
    inputs.fill([], num_tokens)
    kv = ops.allocate_kv(model.num_layers, model.heads, 1, info.block_size)
    hidden = model.forward(inputs.batch(num_tokens, num_tokens, 0), kv.tensor)
    # Sampling copies the logits, and one part is computed while the part before is still held.
    logits = hidden if info.embedding_size else model.logits(hidden[: ops.logit_rows_at_once])
    _held = [torch.empty_like(logits) for _ in range(2)]
    ops.check_device()  # The pool goes with this call, so nothing may still be queued on it.


def warm_up(runner: Runner, info: EngineInfo) -> None:
    """A prefill and a decode, with every feature of sampling, and the copies that choices and links make."""
    if info.max_sequence_len < 2:
        raise StartupError("--max-model-len must be at least 2")
    sampling = SamplingParams(seed=0, logprobs=1, logit_bias={0: 1})
    for length in (min(8, info.max_num_batched_tokens, info.max_sequence_len - 1), 1):
        sequence = Sequence(Submit("warm-up", [0] * length, sampling), 0, 0, info)
        sequence.lead([])
        row = Row(sequence, array("i", [0]), 0, length, False, range(0), (0,))
        step = runner.forward(StepPlan([row], [(0, 1)] if runner.pool.num_blocks > 1 else []), lambda: None)
        runner.sample(step)
        if error := runner.collect(step, lambda: None)[0].error:
            raise StartupError(
                f"the model failed its first step: {error}; try another --device, or download the model again"
            )
    if (format := info.image_format) is not None and runner.runs_ahead:  # A CPU has every kernel by now.
        sequence.tiles = [Tile(b"warm-up", bytes(3 * format.tile_size**2), [0])]
        runner.forward(StepPlan([row]), lambda: None)
    runner.pool.read([0])[1].synchronize()
