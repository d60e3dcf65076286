import json
import os
import shutil
import subprocess

import openai
import pytest

from tests.support.live import update
from tests.support.models import MINILM, SMOLLM, copy_tokenizer, load_in_float32, save_random_model
from tests.support.processes import EKIDEN, serve


@pytest.fixture(scope="session")
def server():
    with serve(SMOLLM, "--max-model-len", 4096, "--embedding-model", MINILM) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def single(tiny_chat_folder):
    """One engine, whose answers every fleet must repeat. It also plays the prefill server."""
    with serve(tiny_chat_folder, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="session")
def second(tiny_chat_folder):
    with serve(tiny_chat_folder, "--threads", 1) as running:
        yield running


@pytest.fixture(scope="session")
def cluster_key(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    subprocess.run([*EKIDEN, "keygen", path], check=True)
    return path


@pytest.fixture(scope="session")
def debug_fleet(tiny_chat_folder, tmp_path_factory):
    """A prefill and a decode engine, with debugging and KV events on."""
    folder = tmp_path_factory.mktemp("events")
    events = {"enable_kv_cache_events": True, "topic": "kv@test"}
    events |= {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}
    flags = "--prefill", 1, "--decode", 1, "--kv-tokens", 2048, "--max-model-len", 2048, "--enable-debug"
    with serve(tiny_chat_folder, *flags, "--kv-events-config", json.dumps(events)) as running:
        running.events_folder = folder
        yield running


@pytest.fixture(scope="session")
def new_folder(tiny_chat_folder, tmp_path_factory):
    """The tiny chat model, with other weights."""
    folder = tmp_path_factory.mktemp("new-weights")
    save_random_model(folder, seed=1, vocab_size=49152, max_position_embeddings=32768)
    return copy_tokenizer(tiny_chat_folder, folder)


@pytest.fixture(scope="session")
def adapter_folders(tiny_chat_folder, tmp_path_factory):
    from tests.support.adapters import save_adapter

    folders = {name: tmp_path_factory.mktemp(name) for name in ("red", "blue", "green")}
    for seed, folder in enumerate(folders.values()):
        save_adapter(load_in_float32(tiny_chat_folder), folder, seed)
    return folders


@pytest.fixture(scope="session")
def fresh(new_folder, adapter_folders):
    """A server that was started on the new weights, and takes no updates."""
    with serve(
        new_folder, "--threads", 1, "--enable-lora", "--lora-modules", f"red={adapter_folders['red']}"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def live_fleet(tiny_chat_folder, adapter_folders, tmp_path_factory):
    """A prefill and a decode engine that take updates. Their folder is gone, as a trainer's may be."""
    scratch = tmp_path_factory.mktemp("live")
    model = shutil.copytree(tiny_chat_folder, scratch / "model")
    modules = f"red={adapter_folders['red']}", json.dumps({"name": "blue", "path": str(adapter_folders["blue"])})
    flags = "--prefill", 1, "--decode", 1, "--threads", 1, "--served-model-name", "base", "--enable-weight-updates"
    flags += "--enable-lora", "--max-loras", 2, "--lora-modules", *modules
    with serve(model, *flags, env=os.environ | {"TMPDIR": str(scratch)}) as running:
        running.ok("/health")
        shutil.rmtree(model)
        running.snapshots = lambda: [each for each in scratch.glob("ekiden-snapshots-*/*") if each.name != "spare"]
        yield running
    assert not list(scratch.glob("ekiden-snapshots-*"))


@pytest.fixture
def live(live_fleet, tiny_chat_folder):
    """That fleet, on the first weights and not paused."""
    live_fleet.ok("/pause", {})
    update(live_fleet, tiny_chat_folder, weight_version="old")
    live_fleet.ok("/resume", {})
    return live_fleet
