import errno
import json
import os
import random
import tempfile
from pathlib import Path

import pytest

from ekiden_transport import snapshots
from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError
from ekiden_transport.snapshots import SnapshotStore
from ekiden_transport.support.weight_files import SHARD_INDEX, SINGLE_FILE


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = SnapshotStore()
    yield store
    store.close()


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def contents(snapshot):
    folder = Path(snapshot.folder)
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def index_of(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))}).encode()


def left_in_stores(tmp_path):
    return [each.name for each in tmp_path.glob("ekiden-snapshots-*/*") if each.name != "lock"]


def test_a_snapshot_is_named_by_its_contents_and_outlives_its_source_until_the_last_release(tmp_path, store):
    files = {SINGLE_FILE: os.urandom(3 << 20), "config.json": b"{}"}
    source = write(tmp_path / "model", files | {"optimizer.pt": b"pickled"})
    first, again = store.take_weights(source), store.take_weights(write(tmp_path / "copy", files))
    write(source, {SINGLE_FILE: files[SINGLE_FILE][:-1]})
    other = store.take_weights(str(source))
    assert first == again == store.retain(first) != other
    for _ in range(3):
        assert contents(first) == files
        store.release(first)
    assert set(left_in_stores(tmp_path)) == {other.digest, "spare"}


def test_weights_are_copied_over_the_last_released_files_and_keep_nothing_of_them(tmp_path, store):
    shuffler, held, descriptors = random.Random(0), [], set()
    for step in range(30):
        shards = shuffler.sample(["a.safetensors", "b.safetensors"], shuffler.randint(1, 2))
        files = {name: shuffler.randbytes(shuffler.choice([0, 9, 5000])) for name in [*shards, "config.json"]}
        files[SHARD_INDEX] = index_of(*shards)
        files["config.json"] = b"{}" + b" " * len(files["config.json"])
        held.append((store.take_weights(write(tmp_path / str(step), files)), files))
        descriptors.add(os.open(f"{held[-1][0].folder}/{SHARD_INDEX}", os.O_RDONLY))  # So no inode comes twice.
        assert all(contents(snapshot) == expected for snapshot, expected in held)
        if len(held) == 2:
            store.release(held.pop(0)[0])
    assert len({os.fstat(each).st_ino for each in descriptors}) == 2
    for each in descriptors:
        os.close(each)
    assert set(left_in_stores(tmp_path)) == {held[0][0].digest, "spare"}
    written = store.new_folder()  # A trainer's tensors take the spare files' room.
    assert set(left_in_stores(tmp_path)) == {held[0][0].digest, written.name}


def test_shards_adapters_and_settings_take_only_their_own_files(tmp_path, store):
    weights = {"a.safetensors": b"a", SHARD_INDEX: b"\xef\xbb\xbf" + index_of("a.safetensors") + b"\r\n"}
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"b"}
    settings = {"tokenizer.json": b"t", "chat_template.jinja": b"c", "1_Pooling/config.json": b"p"}
    source = write(tmp_path / "model", weights | adapter | settings | {"checkpoint-1/config.json": b""})
    assert contents(store.take_weights(source)) == weights
    assert contents(store.take_adapter(source)) == adapter
    assert contents(store.take_settings(source)).keys() == {*settings, SHARD_INDEX, "adapter_config.json"}


@pytest.mark.parametrize("name", ["a.safetensors", "./a.safetensors", "other.safetensors.index.json"])
def test_weights_are_where_the_config_says(tmp_path, store, name):
    config = json.dumps({"transformers_weights": name, "time_step_limit": [0, float("inf")]}).encode()
    files = {Path(name).name: index_of("a.safetensors"), "a.safetensors": b"a", "config.json": config}
    assert contents(store.take_weights(write(tmp_path / "model", files | {SINGLE_FILE: b"stale"}))) == files


def test_a_model_that_is_itself_a_trainers_checkpoint_keeps_its_settings(tmp_path, store):
    settings = {"config.json": b"{}", "tokenizer.json": b"t", "1_Pooling/config.json": b"p"}
    assert contents(store.take_settings(write(tmp_path / "checkpoint-500", settings))) == settings


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"pytorch_model.bin": b""}, "must be safetensors"),
        ({SHARD_INDEX: b"\xff"}, "cannot read"),
        ({SHARD_INDEX: b"[]"}, "cannot read"),
        ({SINGLE_FILE: b"", "config.json": b"{"}, "cannot read"),
        ({SINGLE_FILE: b"", "config.json": b'{"transformers_weights": 1}'}, "names '1'"),
        ({"../a.safetensors": b"", "config.json": b'{"transformers_weights": "../a.safetensors"}'}, "beside it"),
        ({SHARD_INDEX: index_of()}, "names no"),
        ({SHARD_INDEX: index_of("gone.safetensors")}, "gone.safetensors"),
        ({SHARD_INDEX: index_of("a.bin"), "a.bin": b""}, "a.bin"),
        ({SHARD_INDEX: index_of("../outside.safetensors"), "../outside.safetensors": b""}, "outside"),
        ({SHARD_INDEX: index_of("a\0.safetensors")}, "no safetensors file"),
    ],
)
def test_a_folder_with_no_usable_weights_is_refused(tmp_path, store, files, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        store.take_weights(write(tmp_path / "model", files))
    assert not left_in_stores(tmp_path)


def test_a_tilde_that_no_shell_has_expanded_is_the_home_folder(tmp_path, store, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"b"}
    write(tmp_path / "sql", files)
    assert contents(store.take_adapter("~/sql")) == files


def test_what_is_no_folder_or_no_plain_file_is_refused(tmp_path, store):
    os.mkfifo(tmp_path / SINGLE_FILE)
    for path in (
        tmp_path,
        tmp_path / "gone",
        "",
        "\0",
        "~\0",
        "~\ud800",
        "~nobody-here",
        "\ud800",
        "x" * 300,
        "x" * 5000,
    ):
        with pytest.raises(InvalidRequestError):
            store.take_weights(path)
    with pytest.raises(InvalidRequestError, match=r"no adapter_model\.safetensors"):
        store.take_adapter(write(tmp_path / "old", {"adapter_config.json": b"{}", "adapter_model.bin": b""}))


def test_a_folder_that_is_still_being_saved_and_a_full_disk_leave_nothing(tmp_path, store, monkeypatch):
    source = write(tmp_path / "model", {SINGLE_FILE: b"half"})
    monkeypatch.setattr(snapshots, "_copy", lambda path, _: path.write_bytes(b"and the rest"))
    with pytest.raises(InvalidRequestError, match="changed while it was being read"):
        store.take_weights(source)
    monkeypatch.setattr(snapshots, "_copy", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(EngineUnavailableError, match=r"No space left; \$TMPDIR"):
        store.take_weights(source)
    assert not left_in_stores(tmp_path)


def test_a_new_store_removes_those_of_dead_servers_only(tmp_path, store):
    source, killed = write(tmp_path / "model", {SINGLE_FILE: b"w"}), SnapshotStore()
    ours, theirs = store.take_weights(source), killed.take_weights(source)
    killed._in_use.close()  # As the end of its process would.
    SnapshotStore().close()
    assert (Path(ours.folder).exists(), Path(theirs.folder).exists()) == (True, False)
