"""What does not fit the model, or is not plain LoRA, is refused by name."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ekiden_engine.adapters.files import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from ekiden_engine.backends.reference import ReferenceOps
from ekiden_transport.errors import InvalidRequestError
from tests.engine.adapters.test_adapted_families import load_adaptable
from tests.support.adapters import save_adapter
from tests.support.families import load_reference, save_family
from tests.support.models import edit_json, load_in_float32, save_random_model

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{QUERIES}.lora_A.weight", f"{QUERIES}.lora_B.weight"


@pytest.fixture(scope="module")
def store(tiny_folder):
    return load_adaptable(tiny_folder, ReferenceOps())[1]


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(load_in_float32(tiny_folder), folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def assert_refused(store, folder, words):
    with pytest.raises(InvalidRequestError, match=words) as refusal:
        store.load("bad", folder)
    assert "bad" not in store
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < 600


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "'bias' to 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3, 4], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights.*pissa"),
        ({"init_lora_weights": "olora"}, "init_lora_weights.*olora"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.*cannot be adapted"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*cannot be adapted"),
        ({"rank_pattern": {"v_proj": 17}}, "v_proj has rank 17.*--max-lora-rank 16"),
    ],
)
def test_what_peft_can_write_and_we_lack(store, tiny_folder, tmp_path, options, words):
    save_adapter(load_in_float32(tiny_folder), tmp_path, **options)
    assert_refused(store, tmp_path, words)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"hidden_size": 96}, "down_proj is 96 by 106.*72 by 106"), ({"num_hidden_layers": 3}, r"layers\.2\..*lacks")],
)
def test_an_adapter_of_another_model(store, tmp_path, options, words):
    save_adapter(load_in_float32(save_random_model(tmp_path / "base", **options)), tmp_path)
    assert_refused(store, tmp_path, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"use_something_new": True}, "use_something_new"),
        ({"newer_config": {"line": "one\ntwo" * 1000}}, "newer_config"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"q_proj[": 4}}, "no regular expression"),
        ({"alpha_pattern": {"(.*)*x": 4}}, "too complex"),
        ({"revision": "x" * (1 << 20)}, "over 1048576 bytes"),
    ],
)
def test_a_bad_config(store, folder, changes, words):
    edit_json(folder / CONFIG_FILE, **changes)
    assert_refused(store, folder, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({B: None}, r"q_proj needs.*\[8, 72\] and none"),
        ({B: torch.ones(72, 4)}, r"q_proj needs.*\[72, 4\]"),
        ({A: torch.ones(0, 72), B: torch.ones(72, 0)}, "q_proj needs"),
        ({A: torch.ones(8, 72, dtype=torch.int8)}, "I8"),
        ({A: torch.full((8, 72), torch.nan)}, "q_proj has a value that is not finite"),
        ({"model.norm.weight\n": torch.ones(72)}, r"model\.norm\.weight.*neither"),
        ({name.replace("base_model.model.", ""): torch.ones(8, 8) for name in (A, B)}, "q_proj twice"),
    ],
)
def test_bad_tensors(store, folder, changes, words):
    tensors = load_file(folder / WEIGHTS_FILE) | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS_FILE)
    assert_refused(store, folder, words)


def test_a_pickled_adapter_is_not_read(store, folder):
    (folder / WEIGHTS_FILE).rename(folder / "adapter_model.bin")
    assert_refused(store, folder, "no adapter_model.safetensors")


@pytest.mark.parametrize("name", [CONFIG_FILE, WEIGHTS_FILE])
def test_a_damaged_file_is_loaded_or_refused_and_raises_nothing_else(store, folder, name):
    data, rng, num_refused = (folder / name).read_bytes(), random.Random(0), 0
    for _ in range(100):
        at = rng.randrange(min(len(data), 4000))
        (folder / name).write_bytes(data[:at] + rng.choice([b"", bytes([rng.randrange(128)]) + data[at + 1 :]]))
        try:
            store.load("damaged", folder)
        except InvalidRequestError:
            num_refused += 1
        else:
            store.fill(0, "damaged")
            store.unload("damaged")
    assert num_refused > 50


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(original, folder, encoding):
    path = folder / CONFIG_FILE
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert read_adapter(folder, 16) == read_adapter(original, 16)


def test_a_vision_tower_may_be_among_the_targets_only_if_training_left_it_alone(tmp_path):
    base = save_family("qwen3-vl", tmp_path / "base")
    _, store = load_adaptable(base, ReferenceOps())
    save_adapter(load_reference(base), tmp_path, target_modules="all-linear")
    assert_refused(store, tmp_path, "model.visual.*cannot adapt")
    tensors = load_file(tmp_path / WEIGHTS_FILE)
    untrained = {name: each * 0 for name, each in tensors.items() if "visual" in name and "lora_B" in name}
    save_file(tensors | untrained, tmp_path / WEIGHTS_FILE)
    store.load("of text", tmp_path)
    assert "of text" in store
