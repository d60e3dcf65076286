import json
import subprocess

import openai
import pytest

from tests.support.models import MINILM, SMOLLM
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
