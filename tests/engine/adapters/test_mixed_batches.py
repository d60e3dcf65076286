"""Engines that serve adapters beside their base. Answers are compared with ==, so these hold bit for bit."""

import random

import pytest
import torch
import transformers
from msgspec.structs import replace

from ekiden_engine.backends.batch import StepSize
from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.runner.inputs import BatchInputs
from ekiden_engine.scheduling.held_request import hold
from ekiden_engine.scheduling.plan import next_prefill_row
from ekiden_engine.scheduling.sequence import Sequence
from tests.engine.models.test_accuracy import is_within_bounds
from tests.support.adapters import save_adapter
from tests.support.engines import make_engine, make_info, random_tokens, request, run
from tests.support.families import load_reference, save_family
from tests.support.models import PROSE, load_in_float32, next_token_logprobs, save_random_model
from tests.support.updates import load_adapter

ADAPTERS = {"a": {"r": 16}, "b": {"r": 3}, "c": {"target_modules": ["o_proj"]}}
COMMON = {"max_tokens": 20, "ignore_eos": True, "logprobs": 2}
SHAPES = [
    request("greedy", random_tokens(1, 105), temperature=0, allowed_token_ids=(5, 6, 7), **COMMON),
    request("forked", random_tokens(2, 40), seed=7, n=2, top_p=0.9, **COMMON),
    request("scored", random_tokens(3, 9), seed=8, prompt_logprobs=1, **COMMON),
]
# Each prompt comes with every adapter, so a cache that mixed them up would show.
REQUESTS = [
    replace(each, request_id=f"{each.request_id} {adapter}", adapter=adapter)
    for each in SHAPES
    for adapter in (None, *ADAPTERS)
]


class Served:
    """A base with its adapters, and the answer that each request gets from it alone."""

    def __init__(self, name, root):
        self.root, self.options = root, {"quantization": "int8"} if name == "int8" else {}
        self.folder = save_random_model(root / "base") if name == "int8" else save_family(name, root / "base")
        for seed, (digest, options) in enumerate(ADAPTERS.items()):
            save_adapter(load_reference(self.folder), root / digest, seed, **options)
        engine = self.engine(max_loras=1, enable_prefix_caching=False)
        self.alone = {key: answer for each in REQUESTS for key, answer in run(engine, each).items()}

    def engine(self, ops=None, **options):
        engine = make_engine(self.folder, ops, enable_lora=True, **self.options | options)
        for digest in ADAPTERS:
            load_adapter(engine, self.root / digest, digest)
        return engine


@pytest.fixture(scope="module", params=["int8", "qwen3.5", pytest.param("deepseek-v3", marks=pytest.mark.slow)])
def served(request, tmp_path_factory):
    return Served(request.param, tmp_path_factory.mktemp("served"))


def test_each_adapter_has_its_own_answer_and_the_base_keeps_its_bits(served):
    assert len({served.alone[f"greedy {each}", 0].logprobs[0].logprob for each in (None, *ADAPTERS)}) == 4
    plain = run(make_engine(served.folder, **served.options), *(each for each in REQUESTS if each.adapter is None))
    assert plain == {key: served.alone[key] for key in plain}


def test_in_one_batch_and_then_from_the_cache(served):
    engine = served.engine(max_lora_rank=40)
    assert run(engine, *REQUESTS) == served.alone
    assert engine.metrics().prefix_cache_hits == 0
    assert run(engine, *REQUESTS[::-1]) == served.alone
    assert engine.metrics().prefix_cache_hits > 0


@pytest.mark.parametrize(("max_loras", "chunk"), [(1, 100), (2, 7)])
def test_with_fewer_slots_than_adapters_and_the_host_a_step_ahead(served, max_loras, chunk):
    ops = CpuOps(3, "auto")
    ops.runs_ahead = True
    engine = served.engine(ops, max_loras=max_loras, max_num_batched_tokens=chunk)
    assert run(engine, *random.Random(0).sample(REQUESTS, len(REQUESTS))) == served.alone


def test_in_steps_that_are_padded_to_a_captured_size(served):
    ops = CpuOps(2, "auto")
    ops.decode_sizes = lambda max_rows: [max_rows]
    assert run(served.engine(ops, max_num_seqs=6), *REQUESTS) == served.alone


def test_the_padding_of_a_step_with_a_prefill_has_no_adapter():
    info, size = make_info(max_loras=2), StepSize(3, 6, 10)
    inputs = BatchInputs(info, CacheLayout(block_size=info.block_size), CpuOps(1))
    sequences = [Sequence(hold(request("r", [5] * length), info), 0, 0, info) for length in (1, 3, 2)]
    inputs.fill([next_prefill_row(each, 10) for each in sequences], size, num_decodes=1, slots=[1, 0, 1])
    batch = inputs.buffer.batch(size)
    assert batch.positions.tolist() == [0, -1, -1, 0, 1, 2, 0, 1, -1, -1]
    assert batch.adapter_slots.tolist() == [1, -1, -1, 0, 0, 0, 1, 1, -1, -1]


def test_across_preemption(served):
    engine = served.engine(kv_tokens=256, max_model_len=128)
    assert run(engine, *REQUESTS) == served.alone
    assert engine.metrics().preemptions > 0


@pytest.mark.parametrize("drafter", ["ngram", "the base"])
def test_with_speculation(served, drafter):
    engine = served.engine(speculative=drafter if drafter == "ngram" else str(served.folder), num_speculative_tokens=3)
    assert run(engine, *REQUESTS) == served.alone
    assert engine.metrics().draft_tokens > engine.metrics().accepted_tokens


def test_smollm_with_an_adapter_scores_a_prompt_as_peft_does(smollm_folder, tmp_path):
    prompt = transformers.AutoTokenizer.from_pretrained(smollm_folder).encode(PROSE[:1500])[:200]
    options = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
    adapted = save_adapter(load_in_float32(smollm_folder), tmp_path, strength=0.1, **options)
    engine = make_engine(smollm_folder, enable_lora=True, kv_tokens=1024)
    scoring = replace(
        request("r", prompt, max_tokens=0, prompt_logprobs=0), adapter=load_adapter(engine, tmp_path, "a")
    )
    logprobs = torch.tensor([each.logprob for each in run(engine, scoring)["r", 0].prompt_logprobs])
    assert is_within_bounds(logprobs, next_token_logprobs(adapted, prompt))
    with adapted.disable_adapter():
        assert not is_within_bounds(logprobs, next_token_logprobs(adapted, prompt))
