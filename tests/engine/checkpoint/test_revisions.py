"""Which commit of a model or a tokenizer is read, and which of its files, with a Hub and without one."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

from ekiden_engine.checkpoint.files import weight_files
from ekiden_engine.config import EngineConfig
from ekiden_engine.inspection import inspect_model, obtain_model
from ekiden_engine.served_files import read_served_config, read_served_tokenizer
from ekiden_engine.speculation.draft_model import locate_draft_model
from ekiden_transport.errors import StartupError
from tests.support.gguf_converter import convert
from tests.support.mock_hub import COMMIT, use_hub
from tests.support.models import edit_json, save_random_model
from tests.support.small_tokenizers import trained_tokenizer

NEXT = "d" * 40


def save_tokenizer(folder, eos_token="</s>"):
    folder.mkdir(parents=True, exist_ok=True)
    trained_tokenizer("llama3").save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos_token}))
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    for seed, suffix in enumerate(("", f"@{NEXT}")):
        folder = save_random_model(root / f"a/model{suffix}", seed=seed)
        (root / f"a/gguf{suffix}").mkdir()
        convert(folder).write(root / f"a/gguf{suffix}/tiny-F16.gguf")
        save_tokenizer(folder)
        save_tokenizer(root / f"a/tokenizer{suffix}", "<s>" if suffix else "</s>")
    save_random_model(root / "a/bare")
    return root


@pytest.fixture
def hub(root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with use_hub(root, tmp_path, monkeypatch) as hub:
        yield hub


def obtain(model="a/model", **options):
    config = EngineConfig(model=str(model), device="cpu", tokens_only="gguf" in str(model), **options)
    return obtain_model(config, [config])


def commit_read(model="a/model", **options):
    config, path = obtain(model, **options)
    assert config.revision in path.parts
    return config.revision


@pytest.mark.parametrize("model", ["a/model", "a/gguf"])
def test_a_revision_is_kept_apart_from_the_default_branch_and_works_offline(hub, model):
    hub.refs["refs/pr/1"] = NEXT
    assert commit_read(model, revision="refs/pr/1") == NEXT
    assert commit_read(model) == COMMIT
    hub.requests.clear()
    assert (commit_read(model), commit_read(model, revision=NEXT)) == (COMMIT, NEXT)
    assert not hub.requests
    hub.is_down = True
    assert commit_read(model, revision="refs/pr/1") == commit_read(model, revision=NEXT[:8]) == NEXT
    with pytest.raises(StartupError, match="not cached at v2"):
        obtain(model, revision="v2")


@pytest.mark.parametrize("model", ["a/model", "a/gguf"])
def test_a_branch_that_moves_during_a_download_is_followed_only_when_it_is_next_named(hub, model):
    hub.moves_after_listing = {"main": NEXT}
    assert commit_read(model) == commit_read(model) == COMMIT
    assert commit_read(model, revision="main") == NEXT
    assert commit_read(model) == NEXT


def test_another_host_reads_the_commits_that_were_pinned(hub, root, tmp_path):
    pinned, _ = obtain("a/bare", tokenizer="a/tokenizer", speculative="a/model")
    hub.refs["main"] = NEXT
    shutil.rmtree(tmp_path / "hub")
    again, folder = obtain_model(pinned, [pinned])
    assert again == pinned
    assert locate_draft_model(again, folder).name == COMMIT
    assert read_served_config(again, folder).eos_token_ids == (1, 2)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cache_that_another_tool_pinned_to_a_commit_works_offline(hub, revision):
    for file in ("config.json", "model.safetensors", "tokenizer.json"):
        hf_hub_download("a/model", file, revision=COMMIT)
    hub.is_down = True
    assert commit_read(revision=revision) == COMMIT


def test_a_cached_model_is_completed_at_its_own_commit(hub):
    for file in ("config.json", "model.safetensors"):
        hf_hub_download("a/model", file)
    hub.refs["main"] = NEXT
    _, folder = obtain()
    assert folder.name == COMMIT
    assert (folder / "tokenizer.json").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"revision": "v9"}, "no branch, tag or commit 'v9'"),
        ({"revision": "../x"}, "--revision takes"),
        ({"revision": ""}, "--revision takes"),
        ({"revision": "x" * 256}, "--revision takes"),
        ({"tokenizer": "a/bare"}, "--tokenizer a/bare has no tokenizer.json"),
        ({"tokenizer": "./nowhere"}, "no folder or file"),
        ({"tokenizer_revision": "main"}, "needs --tokenizer"),
        ({"model": "a/bare"}, "no tokenizer.json; give --tokenizer"),
        ({"model": ".", "revision": "main"}, "--revision is for a Hub id"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, options, message):
    with pytest.raises(StartupError, match=message):
        obtain(**options)
    assert "model.safetensors" not in hub.downloaded


def test_a_damaged_tokenizer_is_refused_before_the_weights(hub, root):
    (shutil.copytree(root / "a/model", root / "a/damaged") / "tokenizer.json").write_text("{}")
    with pytest.raises(StartupError, match="cannot read the tokenizer"):
        obtain("a/damaged")
    assert "model.safetensors" not in hub.downloaded


def test_another_tokenizer_brings_its_own_files_and_end_token_and_no_weights(hub, root):
    config, folder = obtain(root / "a/bare", tokenizer="a/tokenizer", tokenizer_revision=NEXT)
    assert json.loads(read_served_tokenizer(config, folder)["tokenizer_config.json"]) == {"eos_token": "<s>"}
    assert read_served_config(config, folder).eos_token_ids == (0, 2)
    assert not inspect_model("a/bare", tokenizer="a/model").missing
    assert "model.safetensors" not in hub.downloaded
    assert obtain(tokenizer="a/model", revision=NEXT)[0].tokenizer_revision == NEXT


def test_a_single_file_wins_over_a_stale_index(hub, root):
    folder = shutil.copytree(root / "a/model", root / "a/stale")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "model-00001-of-00002.safetensors"}}')
    assert [each.name for each in weight_files(obtain("a/stale")[1])] == ["model.safetensors"]


def test_weights_are_where_the_config_says(hub, root):
    folder = save_tokenizer(save_random_model(root / "a/named", shard_size="100KB"))
    (folder / "model.safetensors.index.json").rename(folder / "other.safetensors.index.json")
    edit_json(folder / "config.json", transformers_weights="other.safetensors.index.json")
    files = weight_files(obtain("a/named")[1])
    assert len(files) > 1
    assert all(each.is_file() for each in files)
    edit_json(folder / "config.json", transformers_weights="../model/model.safetensors")
    with pytest.raises(StartupError, match="transformers_weights"):
        obtain(folder)


def test_a_pooling_stage_is_fetched_from_wherever_it_is(hub, root):
    folder = shutil.copytree(root / "a/model", root / "a/embeds")
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling", "path": "pool"}]')
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"pooling_mode": "max"}')
    assert read_served_config(*obtain("a/embeds")).pooling.mode == "max"
