"""Models with states, windows and latents on the Triton kernels, with graphs and the host one step ahead."""

from contextlib import nullcontext

import pytest
import torch

from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test.ops import SelfTestingOps
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.runner import graph_check, warm_up
from tests.support.engines import answer, make_engine, random_tokens, request, run
from tests.support.families import FAMILIES, FULL, LINEAR, save_family
from tests.support.gpu import HAS_GPU, open_gpu

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64, "kv_tokens": 512}
# The interpreter's time goes with the number of heads.
FEW_HEADS = {
    "qwen3.5": {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "linear_num_value_heads": 2},
    "gemma4-e": {"sliding_window": 5, "num_attention_heads": 2, "num_key_value_heads": 1},
    "deepseek-v3": {"num_hidden_layers": 1},
}


def logprobs(result):
    return torch.tensor([each.logprob for each in result.prompt_logprobs + result.logprobs])


def assert_matches_the_reference(engine, folder, length):
    options = {"max_tokens": 2, "allowed_token_ids": (5,), "logprobs": 0, "prompt_logprobs": 0}
    ours, plain = (
        logprobs(answer(each, random_tokens(0, length), **options))
        for each in (engine, make_engine(folder, ReferenceOps()))
    )
    assert (ours - plain).abs().median() < 0.01  # A near tie between experts may fall either way.


def assert_same_answer_in_a_crowd(engine, gpu, length):
    """The crowd has other chunks, a hit in the prefix cache, and choices that copy a state."""
    subject = request("subject", random_tokens(1, length), max_tokens=3, seed=1, logprobs=1, n=2, ignore_eos=True)
    alone = run(engine, subject)
    with nullcontext() if HAS_GPU else gpu.running_late():
        cached = run(engine, request("other", [7, 8, 9], max_tokens=2), subject)
    assert {key: cached[key] for key in alone} == alone


@pytest.mark.parametrize("name", FEW_HEADS)
def test_each_kind_of_cache_serves_the_references_answer(name, tmp_path, monkeypatch):
    monkeypatch.setattr(warm_up, "find_wrong_graph", lambda *_: None)
    folder = save_family(name, tmp_path, **FEW_HEADS[name])
    engine = make_engine(folder, CudaOps(open_gpu(), dtype=torch.float16), **SMALL | {"max_num_seqs": 1})
    assert_matches_the_reference(engine, folder, 23)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_passes_the_self_test_and_gives_the_same_answer(name, tmp_path):
    folder, ops = save_family(name, tmp_path), SelfTestingOps(gpu := open_gpu(), dtype=torch.float16)
    ops.num_runs = 1
    engine = make_engine(folder, ops, **SMALL)
    assert not ops.fallbacks
    assert_matches_the_reference(engine, folder, 55)
    assert_same_answer_in_a_crowd(engine, gpu, 19)


@pytest.mark.slow
@pytest.mark.parametrize("name", FEW_HEADS)
def test_graphs_pass_their_check_on_real_numbers_and_rejected_drafts_leave_no_trace(name, tmp_path, monkeypatch):
    def agree(replayed, launched, is_exact):
        assert launched.isfinite().all()  # NaN would agree with NaN, whatever the graph had read.
        return torch.equal(replayed, launched)

    monkeypatch.setattr(graph_check, "_agree", agree)
    folder, prompt = save_family(name, tmp_path, **FEW_HEADS[name]), [5, 6, 7, 5, 7, 6, 6, 5, 5, 7, 7]
    plain, drafting = (
        make_engine(folder, CudaOps(open_gpu()), **SMALL | options)
        for options in ({}, {"speculative": "ngram", "num_speculative_tokens": 3})
    )
    options = {"max_tokens": 14, "allowed_token_ids": (5, 6, 7), "temperature": 2, "seed": 0, "logprobs": 0}
    assert answer(drafting, prompt, **options) == answer(plain, prompt, **options)
    assert drafting.info.fingerprint["gpu_fallbacks"] == "none"
    assert drafting.metrics().draft_tokens > drafting.metrics().accepted_tokens
