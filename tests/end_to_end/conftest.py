import openai
import pytest

from tests.support.models import SMOLLM
from tests.support.processes import serve


@pytest.fixture(scope="session")
def server():
    with serve(SMOLLM, "--max-model-len", 4096) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused", max_retries=0) as client:
        yield client
