import gc
import os
import shutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

# Without bytecode, each of the hundreds of processes that the tests start would compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# numpy's threads would spin between the interpreter's small products, on the core that the other worker needs.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A shell's background job ignores SIGINT, and so would the processes that the tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("tests.support")

import tests.support.gpu  # noqa: E402, F401 (before anything imports Triton)
from ekiden_engine.checkpoint.files import locate_model  # noqa: E402
from tests.support.cpus import hide_bfloat16  # noqa: E402
from tests.support.ordering import FromBothEnds, is_heavy, kind_of  # noqa: E402

hide_bfloat16()
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before -m reads the markers.
def pytest_collection_modifyitems(items):
    kinds = {module: kind_of(module) for module in {item.module for item in items}}
    items.sort(key=lambda item: kinds[item.module])
    for item in items:
        if is_heavy(item, kinds[item.module]):
            item.add_marker(pytest.mark.heavy)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of torch and transformers.


def pytest_xdist_make_scheduler(config, log):
    return FromBothEnds(config, log) if config.getoption("dist") == "loadfile" else None


# These import torch and Triton late: xdist's main process reads this file too, and the workers wait for it.
@pytest.fixture(scope="session")
def smollm_folder():
    from tests.support.models import SMOLLM

    return locate_model(SMOLLM)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.support.models import save_random_model

    return save_random_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat_folder(tmp_path_factory, smollm_folder):
    """A random model with a real tokenizer and chat template."""
    from tests.support.models import copy_tokenizer, save_random_model

    folder = save_random_model(tmp_path_factory.mktemp("tiny-chat"), vocab_size=49152, max_position_embeddings=32768)
    return copy_tokenizer(smollm_folder, folder)


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    from tests.support.driver import build_driver

    if not shutil.which("gcc"):
        pytest.skip("the stand-in for the driver is compiled with gcc")
    return build_driver(tmp_path_factory.mktemp("driver"))
