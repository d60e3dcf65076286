"""Files that are unsupported, cut short, inconsistent or hostile each get one line, from their headers alone."""

import contextlib
import copy
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_engine.checkpoint.files import locate_model
from ekiden_engine.checkpoint.gguf.model import forget_headers, read_gguf
from ekiden_transport.errors import StartupError
from tests.support.gguf_converter import convert
from tests.support.gguf_files import random_blocks


@pytest.fixture(scope="module")
def original(tiny_folder):
    return convert(tiny_folder)


@pytest.fixture
def contents(original):
    return copy.deepcopy(original)


def refusal(path):
    forget_headers()
    with pytest.raises(StartupError) as raised:
        locate_model(str(path))
    assert "\n" not in str(raised.value)
    assert len(str(raised.value)) < 600
    return str(raised.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("final_logit_softcapping", 30.0),
        ("attention.causal", False),
        ("attention.value_length", 8),
        ("attention.head_count_kv", [2, 1]),
        ("attention.scale", 0.5),
        ("rope.scaling.type", "dynamic"),
        ("rope.scaling.attn_factor", 1.2),
        ("rope.dimension_count", 14),
        ("pooling_type", 4),
        ("block_count", 10**9),
        ("context_length", 2**31 - 1),
        ("attention.layer_norm_rms_epsilon", float("nan")),
        ("a_key_of_next_year", 1),
    ],
)
def test_a_key_that_would_change_the_result_is_named(contents, tmp_path, key, value):
    contents.metadata[f"llama.{key}"] = value
    assert f"unsupported GGUF key: llama.{key} = " in refusal(contents.write(tmp_path / "a.gguf"))


def test_keys_that_change_nothing_are_accepted(contents, tmp_path):
    keys = {"vocab_size": 301, "expert_count": 0, "rope.scaling.type": "none", "final_logit_softcapping": 0.0}
    contents.metadata |= {f"llama.{key}": value for key, value in keys.items()} | {"general.author": "someone"}
    assert locate_model(str(contents.write(tmp_path / "a.gguf"))) == tmp_path / "a.gguf"


def test_rotated_weights_are_named(contents, tmp_path):
    contents.metadata["prism.hadamard.version"] = 1
    assert "unsupported GGUF key: prism.hadamard.version" in refusal(contents.write(tmp_path / "a.gguf"))


def test_an_architecture_is_named(contents, tmp_path):
    contents.architecture = "mamba"
    assert "unsupported GGUF architecture 'mamba'" in refusal(contents.write(tmp_path / "a.gguf"))


@pytest.mark.parametrize(
    ("name", "tensor", "expected"),
    [
        ("blk.1.ffn_up.weight", None, "no tensor blk.1.ffn_up.weight"),
        ("blk.1.ffn_up.weight", np.ones((5, 72), np.float32), "has shape (5, 72), but its settings imply (106, 72)"),
        ("blk.0.attn_sinks.weight", np.ones(6, np.float32), "unsupported GGUF tensor blk.0.attn_sinks.weight"),
        ("v.patch.weight", (random_blocks("IQ2_XXS", (1, 256), 0), "IQ2_XXS"), "unsupported GGUF tensor type IQ2_XXS"),
        ("rope_freqs.weight", np.zeros(6, np.float32), "not a positive number"),
        ("rope_freqs.weight", np.ones(5, np.float32), "needs 6"),
        ("rope_factors_long.weight", np.ones(6, np.float32), "incomplete"),
    ],
)
def test_a_wrong_tensor_is_named(contents, tmp_path, name, tensor, expected):
    contents.tensors[name] = tensor
    if tensor is None:
        del contents.tensors[name]
    assert expected in refusal(contents.write(tmp_path / "a.gguf"))


def test_a_part_that_is_missing_misplaced_or_renamed_is_named(contents, tmp_path):
    first = contents.write(tmp_path / "a.gguf", max_tensors=8)
    second, third = (tmp_path / f"a-0000{number}-of-00003.gguf" for number in (2, 3))
    third.replace(second)
    assert third.name in refusal(first)
    third.symlink_to(second)
    assert f"{second.name} is not part 2 of 3" in refusal(first)
    assert "is part of a split model" in refusal(first.rename(tmp_path / "alone.gguf"))


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(num_tensors, num_keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, num_tensors, num_keys)


def tensor(name, length, offset, type_id=0):
    return string(name) + struct.pack("<IQIQ", 1, length, type_id, offset)


HOSTILE = {
    "is not a GGUF file": b"",
    "GGUF version 1": header(0, 0, 1),
    "big-endian": header(0, 0, 3 << 24),
    "tensors, and the limit": header(2**60, 0),
    "keys, and the limit": header(0, 2**60),
    "bytes in a name": header(0, 1) + struct.pack("<Q", 2**63),
    "is not text": header(0, 1) + string(b"a\nb"),
    "more than 64 MiB": header(0, 1) + string(b"a") + struct.pack("<IQ", 8, 2**64 - 1),
    "items in an array": header(0, 1) + string(b"a") + struct.pack("<IIQ", 9, 0, 2**40),
    "unsupported type 9": header(0, 1) + string(b"a") + struct.pack("<IIQ", 9, 9, 1),
    "key a twice": header(0, 2) + (string(b"a") + struct.pack("<II", 4, 0)) * 2,
    "power of two": header(0, 1) + string(b"general.alignment") + struct.pack("<II", 4, 0),
    "dimensions": header(1, 0) + string(b"t") + struct.pack("<I", 2**31),
    "cut short, at": header(1, 0) + tensor(b"t", 2**62, 0),
    "not aligned": header(1, 0) + tensor(b"t", 1, 3),
    "Q4_K cannot hold": header(1, 0) + tensor(b"t", 32, 0, type_id=12),
    "overlaps": header(2, 0) + tensor(b"t", 16, 0) + tensor(b"u", 16, 32),
    "tensor t twice": header(2, 0) + tensor(b"t", 1, 0) + tensor(b"t", 1, 32),
}


@pytest.mark.parametrize("expected", HOSTILE)
def test_a_hostile_header_is_refused_before_anything_is_allocated(tmp_path, expected):
    (tmp_path / "a.gguf").write_bytes(HOSTILE[expected])
    assert expected in refusal(tmp_path / "a.gguf")


@pytest.fixture(scope="module")
def whole(original, tmp_path_factory):
    """A valid file's bytes, the length of its header, and a path for changed copies."""
    path = original.write(tmp_path_factory.mktemp("whole") / "a.gguf")
    return path.read_bytes(), min(each.start for each in read_gguf(path).tensors.values()), path


@settings(max_examples=60)
@given(st.data())
def test_a_file_that_is_cut_anywhere_says_so(whole, data):
    raw, header_len, path = whole
    path.write_bytes(raw[: data.draw(st.integers(4, header_len) | st.integers(4, len(raw) - 32))])
    assert "cut short" in refusal(path)


@settings(max_examples=300)
@given(st.data())
def test_no_change_to_a_header_gives_any_other_error(whole, data):
    raw, header_len, path = whole
    changed = bytearray(raw)
    for at, byte in data.draw(st.lists(st.tuples(st.integers(0, header_len), st.integers(0, 255)), max_size=3)):
        changed[at] = byte
    path.write_bytes(changed)
    forget_headers()
    with contextlib.suppress(StartupError):
        locate_model(str(path))
