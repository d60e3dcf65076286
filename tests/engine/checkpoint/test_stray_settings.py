"""Settings that transformers reads in its own way, or not at all."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.config import EngineConfig
from ekiden_engine.inspection import obtain_model
from ekiden_engine.models.rope import rope_table
from ekiden_transport.errors import StartupError
from tests.engine.models.test_accuracy import prompt_logprobs
from tests.support.engines import make_engine, random_tokens
from tests.support.families import load_reference, save_family
from tests.support.models import TINY, edit_json, next_token_logprobs, save_random_model

PROMPT = random_tokens(0, 40)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def write_config(folder, architecture="LlamaForCausalLM", **settings):
    (folder / "config.json").write_text(json.dumps(TINY | {"architectures": [architecture]} | settings))
    return folder


def assert_matches_transformers(folder):
    logprobs = prompt_logprobs(make_engine(folder, ReferenceOps(), kv_tokens=4096), PROMPT)
    torch.testing.assert_close(logprobs, next_token_logprobs(load_reference(folder), PROMPT), rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("family", "stray"),
    [
        ("Llama", {"hidden_activation": "gelu", "rope_parameters": YARN, "beta_fast": 2, "attention_factor": 3}),
        ("Llama", {"rope_parameters": YARN, "original_max_position_embeddings": 64}),
        ("Mixtral", {"norm_topk_prob": False}),
    ],
)
def test_a_key_in_an_unusual_place_counts_only_if_it_does_in_transformers(tmp_path, family, stray):
    edit_json(save_random_model(tmp_path, family, intermediate_size=48) / "config.json", **stray)
    assert_matches_transformers(tmp_path)


def test_nemotron_reads_only_its_own_name_for_epsilon(tmp_path):
    edit_json(save_family("nemotron-h", tmp_path) / "config.json", rms_norm_eps=0.1)
    assert read_model_config(tmp_path).norm_eps == 1e-5


@pytest.mark.parametrize(("name", "is_tied"), [("mistral3", True), ("mistral3-small", False), ("kimi-k2", True)])
def test_a_wrapper_with_no_tie_setting_uses_a_stored_head_or_else_the_embeddings(tmp_path, name, is_tied):
    settings = json.loads((save_family(name, tmp_path) / "config.json").read_text())
    for each in (settings, settings["text_config"]):
        each.pop("tie_word_embeddings", None)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    if is_tied:
        tensors = load_file(tmp_path / "model.safetensors")
        tensors = {key: value.clone() for key, value in tensors.items() if "lm_head" not in key}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_matches_transformers(tmp_path)


def test_attn_factor_multiplies_what_yarn_would_use(tmp_path):
    """DeepSeek-R1-0528-Qwen3 sets it so that the two cancel."""
    scaling = YARN | {"attn_factor": 1 / (1 + 0.1 * math.log(4))}
    rope = read_model_config(write_config(tmp_path, rope_scaling=scaling)).rope
    assert rope_table(rope, 12, 1)[0, 0] == pytest.approx(1)


def test_an_encoder_that_is_made_causal_is_refused(tmp_path):
    with pytest.raises(StartupError, match="is_decoder"):
        read_model_config(write_config(tmp_path, "BertModel", is_decoder=True))


def test_end_tokens_come_from_a_wrapper_and_from_an_older_tokenizer(tmp_path):
    write_config(tmp_path, "Gemma3ForConditionalGeneration", text_config=TINY, eos_token_id=[1, 106])
    (tmp_path / "tokenizer.json").write_text('{"added_tokens": [{"id": 7, "content": "<end>"}]}')
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": Infinity}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<end>"}}')
    assert read_model_config(tmp_path).eos_token_ids == (1, 7, 106)


@pytest.mark.parametrize("max_model_len", [None, 4096])
def test_a_start_says_where_answers_will_depart_from_transformers(tmp_path, caplog, max_model_len):
    scaling = {"type": "longrope", "short_factor": [1] * 6, "long_factor": [4] * 6}
    write_config(tmp_path, "Phi3ForCausalLM", rope_scaling=scaling, max_position_embeddings=8192)
    (tmp_path / "generation_config.json").write_text('{"num_beams": 1, "no_repeat_ngram_size": 3}')
    options = {"device": "cpu", "load_format": "dummy", "max_model_len": max_model_len}
    obtain_model(config := EngineConfig(model=str(tmp_path), **options), [config])
    assert ("--max-model-len 4096 gives the short ones" in caplog.text) == (max_model_len is None)
    assert "not applied: no_repeat_ngram_size\n" in caplog.text
