"""A cache that is damaged, full or read-only stops no start, and a cgroup's memory is not promised twice."""

import errno
import os
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import psutil
import pytest
from numba import types
from numba.core.caching import IndexDataCacheFile

from ekiden_engine import host
from ekiden_engine.backends.cpu import kernel_cache
from ekiden_engine.backends.cpu.compiler import compile_cached
from ekiden_engine.backends.cuda.kernel_cache import prepare_cache
from ekiden_engine.checkpoint.files import locate_model
from ekiden_engine.profiler import Profiler
from ekiden_transport.errors import StartupError

FULL = OSError(errno.ENOSPC, "No space left on device")
GIB = 1 << 30


def triple(number):
    return 3 * number


def is_from_cache():
    kernel = compile_cached(triple, types.int64(types.int64))
    assert kernel.ctypes(14) == 42
    return kernel.cache_hits == 1


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_cache_root", lambda: tmp_path)
    return tmp_path


def zero_the_middle(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 3] + bytes(8) + data[len(data) // 3 + 8 :] + b"\0")


def make_unreadable(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc", "sha256"])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 20), zero_the_middle, make_unreadable, os.unlink])
def test_a_damaged_kernel_is_compiled_again_and_then_cached(cache, pattern, damage):
    assert not is_from_cache()
    (path,) = cache.rglob(pattern)
    damage(path)
    assert (is_from_cache(), is_from_cache()) == (False, True)


def test_a_cache_that_fills_up_is_done_without_until_it_has_room(cache, caplog):
    with mock.patch.object(IndexDataCacheFile, "_save_data", side_effect=FULL):
        assert not is_from_cache()
    assert "No space left" in caplog.text
    assert (is_from_cache(), is_from_cache()) == (False, True)


def test_a_lock_that_cannot_be_opened_is_done_without(cache):
    (cache / "lock").mkdir()
    assert (is_from_cache(), is_from_cache()) == (False, True)


def test_a_full_folder_is_no_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(host, "tempfile", mock.Mock(TemporaryFile=mock.Mock(side_effect=FULL)))
    monkeypatch.setattr(kernel_cache, "_cache_root", kernel_cache._cache_root.__wrapped__)
    assert (is_from_cache(), is_from_cache()) == (False, False)
    assert not list(tmp_path.rglob("*.nb?"))

    with mock.patch.dict(os.environ):
        prepare_cache()
        assert os.environ["TRITON_CACHE_DIR"] != str(tmp_path)
    profiler = Profiler()
    profiler.start()
    profiler.stop()
    assert "The profile is lost" in caplog.text


def test_a_full_hugging_face_folder_is_named(monkeypatch):
    listing = SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename="config.json", size=2)])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=FULL))
    with pytest.raises(StartupError, match=r"Hugging Face folder .*No space left.*HF_HOME"):
        locate_model("nobody/nothing")


@pytest.mark.parametrize(
    ("files", "num_engines", "expected_gib"),
    [
        ({"memory.max": 16 * GIB, "memory.stat": f"anon {4 * GIB}"}, 3, 4),  # The others have yet to load.
        ({"memory.max": 16 * GIB, "memory.stat": f"anon {13 * GIB}\nfile {GIB}\nshmem {GIB}"}, 1, 3),
        ({"memory/memory.limit_in_bytes": 16 * GIB, "memory/memory.stat": f"total_rss {9 * GIB}"}, 2, 7),
        ({"memory.max": 8 * GIB}, 3, 0),
        ({"memory.max": "max"}, 3, 100),
    ],
)
def test_pools_get_what_a_cgroup_has_left_after_all_weights(tmp_path, monkeypatch, files, num_engines, expected_gib):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=4 * GIB))
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "4:memory:/\n0::/", **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.memory_for_pools_bytes(num_engines, tmp_path) == expected_gib * GIB
