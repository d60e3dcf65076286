"""Whole models against transformers in float32."""

import pytest
import torch
import transformers

from ekiden_engine.backends.reference import ReferenceOps
from tests.support.engines import answer, make_engine, random_tokens
from tests.support.models import PROSE, all_logprobs, edit_json, load_in_float32, next_token_logprobs, save_random_model

MEAN_BOUND, WORST_BOUND = 0.005, 0.15
BFLOAT16_BOUND, INT8_BOUND = 0.02, 0.09  # On the mean error that rounding the inputs adds.
PERPLEXITY_BOUND = 0.005
NEAR_TIE = 0.02


def prompt_logprobs(engine, prompt):
    return torch.tensor(
        [each.logprob for each in answer(engine, prompt, max_tokens=0, prompt_logprobs=0).prompt_logprobs]
    )


def is_within_bounds(logprobs, expected, num_exceptions=0):
    errors = (logprobs - expected).abs()
    return errors.mean() <= MEAN_BOUND and (errors > WORST_BOUND).sum() <= num_exceptions


@pytest.fixture(scope="module")
def smollm(smollm_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    return make_engine(smollm_folder), load_in_float32(smollm_folder), tokenizer


@pytest.mark.slow
def test_smollm_scores_a_long_prompt_as_transformers_does(smollm):
    engine, model, tokenizer = smollm
    prompt = tokenizer.encode(PROSE[:12000])[:2000]
    logprobs, expected = prompt_logprobs(engine, prompt), next_token_logprobs(model, prompt)
    assert len(logprobs) == 1999
    assert is_within_bounds(logprobs, expected)
    assert is_within_bounds(logprobs[1500:], expected[1500:])


@pytest.mark.parametrize("text", ["The history of the relay race", "def quicksort(items):\n", "1, 1, 2, 3, 5,"])
def test_smollm_picks_transformers_greedy_token_except_at_near_ties(smollm, text):
    engine, model, tokenizer = smollm
    prompt = tokenizer.encode(text)
    output = answer(engine, prompt, max_tokens=48, temperature=0, ignore_eos=True).token_ids
    expected = all_logprobs(model, prompt + output)[len(prompt) - 1 : -1]
    assert (expected.max(-1).values - expected[torch.arange(48), output]).max() <= NEAR_TIE


def assert_rounding_is_within(bound, folder, **options):
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE[:5000])[:700]
    rounded, exact = (
        prompt_logprobs(make_engine(folder, dtype=each, **options), prompt) for each in ("auto", "float32")
    )
    assert 0 < (rounded - exact).abs().mean() < bound
    assert (rounded - exact).mean().abs() < PERPLEXITY_BOUND


def test_smollm_in_int8_loses_little_by_rounding_its_inputs(smollm_folder):
    assert_rounding_is_within(INT8_BOUND, smollm_folder, quantization="int8")


def rope(rope_type, **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **values}}


def reset(part, value):
    def ablate(model):
        chosen = [parameter for name, parameter in model.named_parameters() if part in name]
        assert chosen
        for parameter in chosen:
            parameter.data.fill_(value)
        return model

    return ablate


def reconfigure(**changes):
    def ablate(model):
        config = type(model.config)(**model.config.to_dict() | changes)
        return type(model).from_pretrained(model.name_or_path, config=config, dtype=torch.float32)

    return ablate


UNSCALED = reconfigure(**rope("default"))
SCALED = {"factor": 8.0, "original_max_position_embeddings": 512}
# The options of each checkpoint, and the features whose loss the test must notice.
CHECKPOINTS = {
    "llama": ({"shard_size": "40KB"}, [reset("input_layernorm", 1), reset("model.norm", 1)]),
    "llama-biases": (
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "dtype": torch.float16},
        [reset(f"{name}_proj.bias", 0) for name in ("q", "v", "o", "gate", "up", "down")],
    ),
    "llama3-rope": (rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED), [UNSCALED]),
    "yarn-rope": (rope("yarn", **SCALED), [UNSCALED, reconfigure(**rope("yarn", attention_factor=1.0, **SCALED))]),
    "linear-rope": (rope("linear", factor=4.0) | {"dtype": torch.float32}, [UNSCALED]),
    "mistral": (
        {"family": "Mistral", "sliding_window": 37, "head_dim": 20},
        [reconfigure(sliding_window=None), reconfigure(sliding_window=38)],
    ),
    "qwen2": ({"family": "Qwen2"}, [reset(f"{name}_proj.bias", 0) for name in "qkv"]),
    "qwen2-window": (
        {"family": "Qwen2", "use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
        [reconfigure(layer_types=["full_attention"] * 2)],
    ),
    "qwen3": ({"family": "Qwen3", "head_dim": 32}, [reset("q_norm", 1), reset("k_norm", 1)]),
    "gemma3": (
        {"family": "Gemma3", "head_dim": 16, "sliding_window": 40, "query_pre_attn_scalar": 200}
        | {"layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": False},
        [reconfigure(sliding_window=41), reconfigure(query_pre_attn_scalar=16), reset("post_feedforward", 0)],
    ),
    "phi3": (
        {"family": "Phi3", "sliding_window": 90, "pad_token_id": 0, "original_max_position_embeddings": 512}
        | rope("longrope", partial_rotary_factor=0.67, short_factor=[1.0] * 4, long_factor=[1.0, 2.0, 5.0, 9.0]),
        [reconfigure(sliding_window=None), reconfigure(original_max_position_embeddings=4096)],
    ),
    "mixtral": (
        {"family": "Mixtral", "num_local_experts": 4, "intermediate_size": 44, "sliding_window": 70},
        [reconfigure(num_experts_per_tok=3)],
    ),
    "qwen3-moe": (
        {"family": "Qwen3Moe", "num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
        | {"mlp_only_layers": [0]},
        [reconfigure(norm_topk_prob=True)],
    ),
}


@pytest.mark.parametrize(("options", "ablations"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_an_architecture_matches_transformers_and_needs_each_of_its_features(tmp_path, options, ablations):
    folder, prompt = save_random_model(tmp_path, **options), random_tokens(0, 1600)
    assert (folder / "model.safetensors.index.json").exists() == ("shard_size" in options)
    expected = next_token_logprobs(load_in_float32(folder), prompt)
    logprobs = prompt_logprobs(make_engine(folder), prompt)
    # Rounding the KV to float16 can tip a near tie between two experts.
    assert is_within_bounds(logprobs, expected, num_exceptions=4 * any("experts" in name for name in options))
    assert is_within_bounds(prompt_logprobs(make_engine(folder, ReferenceOps()), prompt), expected)
    for ablate in ablations:
        assert not is_within_bounds(logprobs, next_token_logprobs(ablate(load_in_float32(folder)), prompt))


def test_a_stored_head_wins_over_a_config_that_ties_it(tmp_path):
    folder, prompt = save_random_model(tmp_path), random_tokens(0, 100)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    expected = next_token_logprobs(load_in_float32(folder), prompt)
    assert is_within_bounds(prompt_logprobs(make_engine(folder), prompt), expected)
