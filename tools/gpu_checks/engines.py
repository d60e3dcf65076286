"""Whole engines on the Triton kernels: accuracy, the same answer, and graphs against eager launches."""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from ekiden_engine.backends.cuda.fallbacks import NO_GRAPHS
from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.engine import Engine
from ekiden_transport.protocol.messages import Submit

from .models import Answer, random_engine, request, run_requests, weight_type
from .shapes import Shape

Answers = dict[tuple[str, int], Answer]


class EagerOps(CudaOps):
    """No graphs, no padding, and the host in step with the GPU."""

    runs_ahead = False

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, fallbacks=frozenset({NO_GRAPHS}))


def subjects(vocab_size: int, length: int, num_tokens: int) -> list[Submit]:
    common = {"max_tokens": num_tokens, "logprobs": 2}
    return [
        request("greedy", length, vocab_size, temperature=0, **common),
        request("seeded", 5, vocab_size, seed=7, n=2, top_p=0.9, top_k=50, repetition_penalty=1.2, **common),
    ]


def run_alone(engine: Engine, requests: list[Submit]) -> Answers:
    engine.reset()
    return {key: answer for each in requests for key, answer in run_requests(engine, each).items()}


def check_accuracy(gpu: Gpu, shape: Shape, length: int, forms: tuple[str, ...] = ()) -> str:
    """Prompt logprobs, against the reference backend in float32 on the host."""

    def score(ops: Ops) -> Tensor:
        engine = random_engine(shape, ops, None, forms, **options)
        return torch.tensor([each.logprob for each in run_requests(engine, scored)["scored", 0].prompt_logprobs])

    scored = request("scored", length, shape["vocab_size"], max_tokens=0, prompt_logprobs=0)
    options: dict[str, Any] = {
        "max_model_len": 4096,
        "kv_tokens": 4096,
        "max_num_seqs": 1,
        "max_num_batched_tokens": length // 2 + 1,
    }
    ours, plain = score(CudaOps(gpu)), score(ReferenceOps())
    errors = (ours - plain).abs()
    result = f"mean error {errors.mean():.4f}, worst {errors.max():.4f}"
    # bfloat16 activations carry 8 bits, and float16 ones 11.
    assert errors.mean() <= (0.02 if weight_type(shape) == torch.bfloat16 else 0.005), result
    assert errors.max() <= 0.15, result
    return result


def check_same_answer(engine: Engine, requests: list[Submit], alone: Answers, num_others: int) -> None:
    vocab_size = engine.info.vocab_size
    others = [request(f"other {i}", 1 + 7 * i, vocab_size, max_tokens=2 + i, seed=i) for i in range(num_others)]
    engine.reset()
    for setting in ("in a crowd", "from the cache"):
        answers = run_requests(engine, *others[::2], *requests, *others[1::2])
        assert {key: answers[key] for key in alone} == alone, f"the answer differs {setting}"
        others = []

    # What preemption and failover rest on: a decoded position, computed again as part of a prefill.
    greedy, decoded = requests[0], alone["greedy", 0]
    sampling = replace(greedy.sampling, max_tokens=0, logprobs=None, prompt_logprobs=greedy.sampling.logprobs)
    again = replace(greedy, prompt_token_ids=greedy.prompt_token_ids + decoded.token_ids, sampling=sampling)
    scored = run_requests(engine, again)["greedy", 0].prompt_logprobs
    assert scored[-len(decoded.logprobs) :] == decoded.logprobs, "a prefill differs from the decodes"
