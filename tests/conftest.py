import shutil

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

import tests.support.gpu  # noqa: E402, F401 (before anything imports Triton)
from ekiden_engine.checkpoint.files import locate_model  # noqa: E402
from tests.support.driver import build_driver  # noqa: E402
from tests.support.models import SMOLLM, copy_tokenizer, save_random_model  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm_folder():
    return locate_model(SMOLLM)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat_folder(tmp_path_factory, smollm_folder):
    """A random model with a real tokenizer and chat template."""
    folder = save_random_model(tmp_path_factory.mktemp("tiny-chat"), vocab_size=49152, max_position_embeddings=32768)
    return copy_tokenizer(smollm_folder, folder)


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in for the driver is compiled with gcc")
    return build_driver(tmp_path_factory.mktemp("driver"))
