"""`--load-format dummy`: a config alone makes a model, and the same one wherever it is made."""

import json
import math

import pytest
import torch
import xxhash

from ekiden_engine.checkpoint.dummy import DummyCheckpoint
from ekiden_transport.errors import StartupError
from gpu_checks.checkpoint import write_checkpoint
from gpu_checks.shapes import SHAPES, llama, read_shape
from tests.support.engines import answer, make_engine, random_tokens

TINY = llama(64, 96, 2, 4, 2, vocab=300) | {"max_position_embeddings": 256}
SAMPLING = {"max_tokens": 8, "seed": 1, "logprobs": 2}


def config_alone(folder, shape):
    (folder / "config.json").write_text(json.dumps(shape))
    return folder


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("Qwen3MoeForCausalLM", {"num_experts": 8, "moe_intermediate_size": 32, "torch_dtype": "float32"}),
        ("Gemma3ForCausalLM", {"head_dim": 16, "dtype": "float16"}),
        ("Phi3ForCausalLM", {}),
    ],
)
def test_two_engines_get_the_same_weights_and_answers(tmp_path, architecture, options):
    folder = config_alone(tmp_path, TINY | {"architectures": [architecture]} | options)
    first, second = (make_engine(folder, load_format="dummy", threads=threads) for threads in (1, 2))
    ours = answer(first, random_tokens(0, 20), **SAMPLING)
    assert (ours, first.info.fingerprint) == (answer(second, random_tokens(0, 20), **SAMPLING), second.info.fingerprint)
    assert all(math.isfinite(each.logprob) for each in ours.logprobs)
    assert len(set(ours.token_ids)) > 2


def test_an_encoder_gives_distinct_embeddings(tmp_path):
    folder = config_alone(tmp_path, TINY | {"architectures": ["BertModel"], "num_key_value_heads": 4})
    engine = make_engine(folder, load_format="dummy")
    assert len({answer(engine, random_tokens(seed, 9), max_tokens=0).embedding for seed in range(2)}) == 2


def test_the_values_are_the_same_on_every_host():
    weight = DummyCheckpoint(torch.bfloat16).read("model.layers.0.mlp.up_proj.weight", 300, 1000)
    assert xxhash.xxh3_64_hexdigest(weight.view(torch.uint8).numpy()) == "5896cc4d5fe7baf6"
    assert float(weight.float().std()) == pytest.approx(1000**-0.5, rel=0.01)


def test_they_are_those_of_a_checkpoint_that_was_written_from_them(tmp_path):
    write_checkpoint(tmp_path, TINY)
    assert make_engine(tmp_path).info.fingerprint == make_engine(tmp_path, load_format="dummy").info.fingerprint


def test_they_do_not_pair_with_real_weights(tiny_folder):
    real, dummy = (make_engine(tiny_folder, load_format=each).info.fingerprint for each in ("auto", "dummy"))
    assert [name for name in real if real[name] != dummy[name]] == ["weights"]


def test_a_model_too_large_for_memory_is_refused_before_any_is_made(tmp_path):
    folder = config_alone(tmp_path, llama(16384, 53248, 4000, 128, 8))
    with pytest.raises(StartupError, match=r"the weights need \d+\.\d GiB"):
        make_engine(folder, load_format="dummy")


@pytest.mark.parametrize(("name", "billions"), [("8B", 8.03), ("70B", 70.55), ("30B-A3B", 30.53)])
def test_a_models_size_is_known_from_its_config(name, billions):
    assert read_shape(SHAPES[name]).num_weights / 1e9 == pytest.approx(billions, abs=0.02)
