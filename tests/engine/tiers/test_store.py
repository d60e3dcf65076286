"""The files' format, and the folder: its bound, its privacy, and what kills and a full disk leave of it."""

import contextlib
import hashlib
import os
import random
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.config import EngineConfig
from ekiden_engine.tiers.files import DamagedFileError, Naming, is_own_name, make_header, parse_file
from ekiden_engine.tiers.memory import hold_memory_tier, join_memory_tier, memory_folder
from ekiden_engine.tiers.store import Store
from ekiden_engine.tiers.tier import open_tiers
from ekiden_transport.errors import StartupError
from tests.support.processes import is_gone, wait_until
from tests.support.tiers import kv_files

NAMING = Naming({"weights": "w"}, CacheLayout(), 5000)
FILE_BYTES = 8192  # What a payload of 5,000 bytes takes.
NAME = NAMING.name(bytes(32), "main")
quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)

# It writes for ever, and says when it has begun.
WRITER = """
import hashlib, itertools, pathlib, sys, time
from ekiden_engine.tiers.store import Store
store = Store(pathlib.Path(sys.argv[1]), 20 * 8192)
for number in itertools.count(int(sys.argv[2])):
    name = f"{'0' * 32}-{number % 50:064x}.main"
    store.write(name, [hashlib.shake_128(name.encode()).digest(5000)], time.time_ns())
    if number == int(sys.argv[2]):
        print(flush=True)
"""


def name_of(number):
    return NAMING.name(number.to_bytes(32), "main")


def fill(store, numbers):
    return [store.write(name_of(each), [bytes(5000)], time.time_ns()) for each in numbers]


def test_the_format_is_the_documented_one_and_stays_so():
    assert NAME == "d05f64336c2a5a4c0d130d88e32546fd-" + "00" * 32 + ".main"
    header = make_header(NAME, [b"ab", b"c"])
    assert header == b"EKIDENKV" + (1).to_bytes(8, "little") + (3).to_bytes(8, "little") + bytes.fromhex(
        "155a72d7d7e2ae248427b9f28e39a2ed"
    )


@quick
@given(st.binary(max_size=100), st.booleans(), st.integers(0, 80))
def test_arbitrary_bytes_are_damage_and_nothing_worse(data, starts_well, payload_bytes):
    start = make_header(NAME, [bytes(payload_bytes)])[:24] if starts_well else b""
    with pytest.raises(DamagedFileError):
        parse_file(NAME, memoryview(start + data), payload_bytes)


@quick
@given(st.binary(min_size=1, max_size=100), st.data())
def test_a_file_gives_its_payload_back_and_any_change_to_it_is_found(payload, data):
    whole = make_header(NAME, [payload]) + payload
    assert parse_file(NAME, memoryview(whole), len(payload)) == payload
    start = data.draw(st.integers(0, len(whole)))
    changed = whole[:start] + data.draw(st.binary(max_size=4)) + whole[start + data.draw(st.integers(0, 200)) :]
    cases = [(name_of(1), whole), (NAME, whole[:8] + b"\2" + whole[9:]), (NAME, changed)]
    for name, contents in cases[: 2 if changed == whole else 3]:
        with pytest.raises(DamagedFileError):
            parse_file(name, memoryview(contents), len(payload))


def test_the_folder_and_its_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        (tier,) = open_tiers(EngineConfig(model="m", kv_cache_dir=str(tmp_path / "new" / "folder")))
        fill(tier.store, [0])
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (tier.store.folder, *tier.store.folder.iterdir())]
    assert modes == [0o700, 0o600, 0o600]


@pytest.mark.parametrize("fault", ["open to others", "a link", "a file"])
def test_a_folder_that_is_not_private_is_refused(tmp_path, fault):
    own = tmp_path / f"ekiden-kv-{os.getuid()}"
    if fault == "open to others":
        own.mkdir()
        own.chmod(0o755)
    elif fault == "a link":
        own.symlink_to(tmp_path)
    else:
        own.touch(mode=0o600)
    with pytest.raises(StartupError, match=r"--kv-cache-dir cannot use .*mode 700"):
        open_tiers(EngineConfig(model="m", kv_cache_dir=str(tmp_path)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_offloading_size": 0}, "--kv-offloading-size must be from"),
        ({"kv_offloading_size": float("nan")}, "--kv-offloading-size must be from"),
        ({"kv_offloading_size": 100_000}, "--shm-size"),
        ({"kv_cache_dir": "d", "kv_cache_dir_size": -1}, "--kv-cache-dir-size must be from"),
        ({"kv_cache_dir_size": 1}, "needs --kv-cache-dir"),
        ({"kv_cache_dir": ""}, "needs the path of a folder"),
        ({"kv_cache_dir": __file__}, "Not a directory"),
        ({"kv_cache_dir": "d", "enable_prefix_caching": False}, "extend the prefix cache"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(StartupError, match=message):
        open_tiers(EngineConfig(model="m", **options))


def test_only_our_own_files_are_counted_read_evicted_or_cleared(tmp_path):
    store = Store(tmp_path / "kv", 4 * FILE_BYTES)
    outside = tmp_path / "outside"
    outside.write_bytes(make_header(name_of(100), [bytes(5000)]) + bytes(5000))
    for name in ("notes.txt", f"{name_of(0)}.bak", "a.main", "a.tmp"):
        (store.folder / name).write_bytes(bytes(100_000))
    (store.folder / name_of(100)).symlink_to(outside)
    (store.folder / name_of(101)).mkdir()
    os.mkfifo(store.folder / name_of(102))
    before, stamp_ns = set(store.folder.iterdir()), outside.stat().st_mtime_ns
    assert all(fill(store, range(10)))
    assert {each.name for each in set(store.folder.iterdir()) - before} == {name_of(each) for each in range(6, 10)}
    for number in (100, 101, 102):
        store.touch(name_of(number), 5000, time.time_ns())
        with pytest.raises((OSError, DamagedFileError)):
            store.read(name_of(number), 5000)
    store.clear(NAMING.prefix)
    assert (set(store.folder.iterdir()), outside.stat().st_mtime_ns) == (before, stamp_ns)


def test_a_prefix_that_is_larger_than_the_folder_keeps_its_start(tmp_path):
    store, now_ns = Store(tmp_path / "kv", 8 * FILE_BYTES), time.time_ns()
    written = [store.write(name_of(place), [bytes(5000)], now_ns - 100 * place) for place in range(20)]
    assert written == [True] * 8 + [False] * 12


@pytest.mark.parametrize("meddling", ["size cut", "size flipped", "files removed", "folder removed", "future stamps"])
def test_it_fills_to_its_bound_and_no_further_whatever_was_done_to_it(tmp_path, meddling):
    store = Store(tmp_path / "kv", 8 * FILE_BYTES)
    fill(store, range(8))
    size_file = store.folder / "ekiden-size"
    if meddling == "size cut":
        size_file.write_bytes(b"")
    elif meddling == "size flipped":
        size_file.write_bytes(bytes(8) + size_file.read_bytes()[8:])
    elif meddling == "folder removed":
        shutil.rmtree(store.folder)
    for path in kv_files(tmp_path):
        if meddling == "files removed":
            path.unlink()
        elif meddling == "future stamps":
            os.utime(path, (time.time() + 10**6,) * 2)
    assert all(fill(store, range(10, 18)))
    assert {each.name for each in kv_files(tmp_path)} == {name_of(each) for each in range(10, 18)}


def test_a_lower_bound_takes_effect_at_the_first_write(tmp_path):
    fill(Store(tmp_path / "kv", 30 * FILE_BYTES), range(30))
    fill(Store(tmp_path / "kv", 3 * FILE_BYTES), [30])
    assert [each.name for each in kv_files(tmp_path)] == [name_of(each) for each in (30, 29, 28)]


def test_a_write_that_the_disk_refuses_leaves_nothing_and_a_nearly_full_one_is_spared(tmp_path, monkeypatch):
    store = Store(tmp_path / "kv", 100 * FILE_BYTES)
    fill(store, range(4))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            fill(store, [4])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(kv_files(tmp_path)) == 4

    usage = shutil.disk_usage(tmp_path)._replace(total=20 * FILE_BYTES)  # One file's room is to be left free.
    room = [5]
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage._replace(free=(room[0] - len(kv_files(tmp_path))) * FILE_BYTES)
    )
    assert all(fill(store, range(4, 10)))
    assert [each.name for each in kv_files(tmp_path)] == [name_of(each) for each in (9, 8, 7, 6)]
    room[0] = 1
    with pytest.raises(OSError, match="nearly full"):
        fill(store, [10])


def test_writers_that_are_killed_at_random_leave_only_whole_files_within_the_bound(tmp_path):
    rng, store = random.Random(0), Store(tmp_path / "kv", 20 * FILE_BYTES)
    with contextlib.ExitStack() as stack:
        writers = []
        for index in range(4):
            command = [sys.executable, "-c", WRITER, store.folder, str(13 * index)]
            writers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(writers[-1].kill)
        assert all(each.stdout.readline() for each in writers)
        while writers:
            for _ in range(10):  # Writers that are stopped have left just what a kill at that moment would.
                for _ in range(rng.randrange(300)):
                    store.has(NAME)
                for each in writers:
                    each.send_signal(signal.SIGSTOP)
                wait_until(lambda: all(psutil.Process(each.pid).status() == "stopped" for each in writers))
                assert sum(bool(each.stat().st_size) for each in kv_files(tmp_path)) <= 20
                for path in kv_files(tmp_path, "main"):
                    assert store.read(path.name, 5000) == hashlib.shake_128(path.name.encode()).digest(5000)
                for each in writers:
                    each.send_signal(signal.SIGCONT)
            writers.pop().kill()
    assert all(fill(store, range(40)))
    assert {each.name for each in store.folder.iterdir() if is_own_name(each.name)} == set(map(name_of, range(20, 40)))


def test_the_memory_tier_lasts_until_its_last_holder_has_gone_even_by_a_kill():
    holder = """
import sys
from ekiden_engine.config import EngineConfig
from ekiden_engine.tiers.memory import join_memory_tier
print(join_memory_tier(EngineConfig(model="m", kv_offloading_size=0.01, kv_offloading_id=sys.argv[1])), flush=True)
sys.stdin.read()
"""
    plain = EngineConfig(model="m", kv_offloading_size=0.01)
    with contextlib.ExitStack() as stack:
        with hold_memory_tier(plain) as config:
            folder = memory_folder(config)
            fill(Store(folder, 1 << 20), [0])
            command = [sys.executable, "-c", holder, config.kv_offloading_id]
            other = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert other.stdout.readline()
        abandoned = folder.with_name(f"{folder.name}-abandoned")
        abandoned.mkdir(mode=0o700)
        with hold_memory_tier(plain) as second:
            assert (second != config, abandoned.exists(), len(kv_files(folder))) == (True, False, 1)
        other.kill()
    wait_until(lambda: not folder.exists() and not memory_folder(second).exists())


def janitor_of(folder):
    """The one that this process has started, since the folder is its own."""
    (found,) = (each for each in psutil.process_iter(["cmdline"]) if str(folder) in (each.info["cmdline"] or ()))
    return found


@pytest.mark.parametrize("mishap", ["deleted", "terminated"])
def test_the_janitor_frees_a_tier_that_was_deleted_and_made_again_or_whose_service_is_stopped(mishap):
    config = EngineConfig(model="m", kv_offloading_size=0.01, kv_offloading_id=f"test-{os.getpid()}-{mishap}")
    lock, folder = join_memory_tier(config), memory_folder(config)
    store = Store(folder, 1 << 20)
    if mishap == "deleted":
        shutil.rmtree(folder)
    else:
        janitor_of(folder).terminate()
    assert fill(store, [0]) == [True]
    os.close(lock)
    wait_until(lambda: not folder.exists())


def test_a_server_that_ends_frees_its_tier_even_with_no_janitor():
    with hold_memory_tier(EngineConfig(model="m", kv_offloading_size=0.01)) as config:
        janitor = janitor_of(memory_folder(config))
        janitor.kill()
        wait_until(lambda: is_gone(janitor))
    assert not memory_folder(config).exists()


def test_a_new_tier_must_fit_in_free_memory_and_one_in_use_can_still_be_joined(monkeypatch):
    with hold_memory_tier(EngineConfig(model="m", kv_offloading_size=0.01)) as config:
        monkeypatch.setattr("ekiden_engine.tiers.memory.available_memory_bytes", lambda: 1 << 20)
        os.close(join_memory_tier(config))
        with pytest.raises(StartupError, match=r"0\.01 is more than the 0\.00 GiB of free memory"):
            join_memory_tier(EngineConfig(model="m", kv_offloading_size=0.01, kv_offloading_id="test-too-large"))
