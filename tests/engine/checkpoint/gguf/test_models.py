"""Whole GGUF models: against transformers, against the checkpoints they came from, and against their expansions."""

import itertools

import numpy as np
import pytest
import torch

from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.config import EngineConfig
from ekiden_engine.speculation.draft_model import check_can_draft
from ekiden_transport.errors import StartupError
from ekiden_transport.protocol.messages import SamplingParams
from tests.support.engines import answer, make_engine, random_tokens
from tests.support.gguf_converter import convert
from tests.support.gguf_files import QUANTIZED_TYPES
from tests.support.models import load_in_float32, next_token_logprobs, save_random_model

PROMPT = random_tokens(0, 300)
SCALED = {"factor": 8.0, "original_max_position_embeddings": 128, "rope_theta": 5000.0}
MIXTRAL = {"family": "Mixtral", "num_local_experts": 4, "intermediate_size": 44}
CHECKPOINTS = {
    "llama": {},
    "llama-biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama3-rope": {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4, **SCALED}},
    "yarn": {"family": "Qwen2", "rope_parameters": {"rope_type": "yarn", "beta_fast": 4.0, **SCALED}},
    "mistral": {"family": "Mistral", "sliding_window": 37, "head_dim": 20},
    "mixtral": MIXTRAL,
    "qwen3": {"family": "Qwen3", "head_dim": 32},
    "qwen3-moe": {"family": "Qwen3Moe", "num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
    | {"mlp_only_layers": [0], "norm_topk_prob": True},
    "gemma3": {"family": "Gemma3", "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40}
    | {"layer_types": ["sliding_attention", "full_attention"], "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {"family": "Phi3", "sliding_window": 90, "pad_token_id": 0, "original_max_position_embeddings": 128}
    | {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 5000.0, "partial_rotary_factor": 0.67}
        | {"short_factor": [1.0, 1.5, 1.0, 2.0], "long_factor": [1.0, 2.0, 5.0, 9.0]}
    },
}


def prompt_logprobs(path, prompt=PROMPT, **options):
    engine = make_engine(path, dtype="float32", kv_tokens=512, threads=1, **options)
    scored = answer(engine, prompt, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    return torch.tensor([each.logprob for each in scored])


def is_close(logprobs, expected):
    """Rounding the KV to float16 can tip a near tie between two experts."""
    errors = (logprobs - expected).abs()
    return errors.mean() <= 0.005 and (errors > 0.15).sum() <= 1


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_an_architecture_matches_transformers(tmp_path, options):
    folder = save_random_model(tmp_path / "model", **options)
    path, model = convert(folder).write(tmp_path / "model.gguf"), load_in_float32(folder)
    assert is_close(prompt_logprobs(path), next_token_logprobs(model, PROMPT))
    if options.get("family") == "Phi3":
        short = PROMPT[:100]
        assert is_close(prompt_logprobs(path, short, max_model_len=128), next_token_logprobs(model, short))


@pytest.mark.parametrize("options", [{}, MIXTRAL], ids=["dense", "experts"])
def test_a_file_of_mixed_types_matches_its_expansion(tmp_path, options):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    types = itertools.cycle([*QUANTIZED_TYPES, "BF16", "F16"])
    contents = convert(save_random_model(tmp_path / "model", **options | sizes))
    # Each form of expert compiles a kernel, so they get few: one layer's gate and up are alike, and the other's differ.
    in_experts = {"blk.1.ffn_up_exps.weight": "Q6_K"} | {f"blk.{layer}.ffn_gate_inp.weight": "F32" for layer in (0, 1)}
    contents.quantize(lambda name: in_experts.get(name, "Q4_K") if options else next(types))
    expected = prompt_logprobs(contents.expanded().write(tmp_path / "expanded.gguf"))
    assert is_close(prompt_logprobs(contents.write(tmp_path / "mixed.gguf")), expected)


def test_splitting_or_joining_tensors_changes_no_bit_and_no_fingerprint(tmp_path):
    contents = convert(save_random_model(tmp_path / "model", **MIXTRAL))
    paths = [contents.write(tmp_path / "whole.gguf"), contents.write(tmp_path / "split.gguf", max_tensors=9)]
    paths.append(tmp_path / "split-00002-of-00003.gguf")
    for block in ("blk.0", "blk.1"):
        for joined, parts in {
            "attn_qkv": "attn_q attn_k attn_v",
            "ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps",
        }.items():
            arrays = [contents.tensors.pop(f"{block}.{part}.weight") for part in parts.split()]
            contents.tensors[f"{block}.{joined}.weight"] = np.concatenate(arrays, -2)
    paths.append(contents.write(tmp_path / "joined.gguf"))
    engines = [make_engine(path, kv_tokens=512, threads=1) for path in paths]
    results = [(each.info.fingerprint, answer(each, PROMPT, max_tokens=8, seed=1, logprobs=2)) for each in engines]
    assert all(each == results[0] for each in results)


def test_a_file_gives_its_end_token_its_sampling_defaults_and_a_config_for_dummy_weights(tiny_folder, tmp_path):
    contents = convert(tiny_folder)
    contents.metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    info = make_engine(contents.write(tmp_path / "a.gguf"), kv_tokens=64, load_format="dummy").info
    assert info.generation_defaults == SamplingParams(temperature=0.6, top_k=20)
    assert (info.eos_token_ids, info.max_model_len, info.has_tokenizer) == ((2,), 4096, False)


def test_last_token_pooling_makes_an_embedding_model(tiny_folder, tmp_path):
    contents = convert(tiny_folder)
    contents.metadata["llama.pooling_type"] = 3
    assert read_model_config(contents.write(tmp_path / "a.gguf")).pooling.mode == "last"


def test_the_largest_gemma_has_its_own_scale_for_queries(tmp_path):
    sizes = {"hidden_size": 24, "intermediate_size": 2, "num_hidden_layers": 62, "head_dim": 2}
    folder = save_random_model(tmp_path / "model", "Gemma3", query_pre_attn_scalar=24 // 6, **sizes)
    converted, original = read_model_config(convert(folder).write(tmp_path / "a.gguf")), read_model_config(folder)
    for ours, theirs in zip(converted.layers, original.layers, strict=True):
        assert (ours.mixer.scale, ours.mixer.window) == (theirs.mixer.scale, theirs.mixer.window)


def test_a_folder_and_a_file_draft_for_each_other_if_their_vocabularies_agree(tiny_chat_folder, tmp_path):
    contents, config = convert(tiny_chat_folder), EngineConfig(model="target", speculative="draft")
    same = contents.write(tmp_path / "same.gguf")
    check_can_draft(config, tiny_chat_folder, same)
    check_can_draft(config, same, tiny_chat_folder)
    contents.metadata["tokenizer.ggml.tokens"][5000] = "other"
    with pytest.raises(StartupError, match="another vocabulary"):
        check_can_draft(config, tiny_chat_folder, contents.write(tmp_path / "other.gguf"))
