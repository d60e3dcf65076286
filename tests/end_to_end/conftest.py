import subprocess

import openai
import pytest

from tests.support.models import SMOLLM
from tests.support.processes import EKIDEN, serve


@pytest.fixture(scope="session")
def server():
    with serve(SMOLLM, "--max-model-len", 4096) as running:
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
