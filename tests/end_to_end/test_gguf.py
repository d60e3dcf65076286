"""A quantized GGUF model from a Hub, served by real processes."""

import os
import subprocess
import sys

import pytest
import transformers

from tests.support.gguf_converter import convert
from tests.support.kills import call_through_a_kill
from tests.support.mock_hub import run_hub
from tests.support.models import PROSE, copy_tokenizer, save_random_model
from tests.support.processes import serve

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": PROSE[:500]}]
BODY = {"messages": MESSAGES, "max_tokens": 20, "seed": 3, "logprobs": True, "top_logprobs": 2}
FLAGS = "--dtype", "float32", "--kv-tokens", 1024, "--max-model-len", 512, "--threads", 1


@pytest.fixture(scope="module")
def root(tmp_path_factory, smollm_folder):
    root = tmp_path_factory.mktemp("gguf-hub")
    sizes = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 512, "num_attention_heads": 2}
    contents = convert(copy_tokenizer(smollm_folder, save_random_model(root / "original", **sizes)))
    types = {"ffn_down": "Q4_K", "attn_v": "Q8_0"}
    contents.quantize(lambda name: types.get(name.split(".")[-2], "Q5_0"))
    (root / "a/tiny").mkdir(parents=True)
    contents.write(root / "a/tiny/tiny-Q4_K_M.gguf", max_tensors=12)
    return root


@pytest.fixture(scope="module")
def fleet(root):
    with run_hub(root) as hub:
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(root / "home"), "HF_HUB_OFFLINE": "0"}
        environment["HF_HUB_CACHE"] = str(root / "home/hub")
        with serve("a/tiny:Q4_K_M", "--prefill", 1, "--decode", 1, *FLAGS, env=environment) as server:
            assert server.address
            hub.is_down = True  # A replacement must do without it.
            yield server


def test_a_chat_has_the_originals_tokens_and_is_the_same_with_handoff_and_through_a_kill(fleet, smollm_folder):
    original = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    prompt = original.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert fleet.ok("/tokenize", {"messages": MESSAGES})["tokens"] == prompt
    with fleet.counting("prefill_tokens") as growth:
        handed_off = fleet.ok(CHAT, BODY)
    assert growth["prefill_tokens"][0] > growth["prefill_tokens"][1]
    assert call_through_a_kill(fleet, 1, CHAT, BODY)["choices"] == handed_off["choices"]


def test_ranks_share_a_file_and_a_file_drafts(fleet, root):
    path = root / "a/tiny/tiny-Q4_K_M-00001-of-00002.gguf"
    body = BODY | {"temperature": 0}
    with serve(
        path, "--tensor-parallel-size", 2, "--speculative", path, "--num-speculative-tokens", 3, *FLAGS
    ) as group:
        with group.counting("accepted_tokens") as growth:
            shared = group.ok(CHAT, body)["choices"][0]["logprobs"]["content"]
        assert growth["accepted_tokens"][0] > 10
    alone = fleet.ok(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in shared] == [each["token"] for each in alone]
    assert [each["logprob"] for each in shared] == pytest.approx([each["logprob"] for each in alone], abs=0.02)


def test_numpy_is_not_imported_before_an_engine_has_limited_its_threads():
    imports = "import sys, ekiden._cli, ekiden._launch.engine_main, ekiden_engine.inspection"
    subprocess.run([sys.executable, "-c", f"{imports}; assert 'numpy' not in sys.modules"], check=True)
