"""Each type's values, against the `gguf` package's expansion."""

import os

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_engine.checkpoint.gguf import checkpoint
from ekiden_engine.checkpoint.gguf.blocks import UNPACKERS
from ekiden_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from ekiden_engine.checkpoint.gguf.tensor_types import SUPPORTED_TYPES, tensor_type
from ekiden_transport.errors import StartupError
from tests.support.gguf_files import QUANTIZED_TYPES, Contents, Type, random_blocks

NAME = "model.embed_tokens.weight"
SIZES = ("embedding_length", "attention.head_count", "feed_forward_length", "block_count", "context_length")
METADATA = {f"llama.{key}": 2 for key in SIZES} | {"llama.attention.layer_norm_rms_epsilon": 1e-5}


def open_one(path, data, kind, **options):
    return GgufCheckpoint(Contents("llama", METADATA, {"token_embd.weight": (data, kind)}).write(path, **options))


def has_same_bits(weight, data, kind):
    with np.errstate(over="ignore"):
        expected = gguf.quants.dequantize(data, Type[kind])
    return np.array_equal(weight.expand().numpy().view(np.uint32), expected.view(np.uint32))


def test_the_types_have_the_packages_names_and_sizes():
    for each in Type:
        assert tensor_type(each.value) == (each.name, *gguf.GGML_QUANT_SIZES[each])
    assert {each.name for each in SUPPORTED_TYPES.values() if not each.is_dense} == {*UNPACKERS} == {*QUANTIZED_TYPES}


@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
@settings(max_examples=12)
@given(st.integers(1, 70), st.integers(1, 5), st.integers(0, 2**32), st.sampled_from([None, 1, 256]))
def test_any_blocks_expand_to_the_packages_bits(tmp_path_factory, kind, num_rows, num_blocks, seed, alignment):
    shape = num_rows, num_blocks * gguf.GGML_QUANT_SIZES[Type[kind]][0]
    data = random_blocks(kind, shape, seed)
    opened = open_one(tmp_path_factory.mktemp("blocks") / "a.gguf", data, kind, alignment=alignment)
    assert has_same_bits(opened.matrix(NAME, *shape), data, kind)


def test_every_exponent_of_mxfp4_is_kept(tmp_path):
    data = random_blocks("MXFP4", (256, 32), 0)
    data[:, 0] = range(256)
    assert has_same_bits(open_one(tmp_path / "a.gguf", data, "MXFP4").matrix(NAME, 256, 32), data, "MXFP4")


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_K", "Q6_K"])
def test_neither_values_nor_hashes_depend_on_the_size_of_a_piece(tmp_path, monkeypatch, kind):
    values = np.random.default_rng(0).normal(size=(37, 768)).astype(np.float32)
    data = random_blocks(kind, values.shape, 0) if "K" in kind else gguf.quants.quantize(values, Type[kind])
    hashes = []
    for num_values in (1024, 1 << 20):  # The first divides neither a row nor the matrix.
        monkeypatch.setattr(checkpoint, "_VALUES_AT_ONCE", num_values)
        opened = open_one(tmp_path / "a.gguf", data, kind)
        assert has_same_bits(opened.matrix(NAME, 37, 768), data, kind)
        hashes.append(opened.contents())
    data.view(np.uint8)[-1, -1] ^= 1
    changed = open_one(tmp_path / "b.gguf", data, kind)
    changed.matrix(NAME, 37, 768)
    assert hashes[0] == hashes[1] != changed.contents()


def test_weights_keep_their_compact_forms(tmp_path):
    def form(kind):
        return open_one(tmp_path / f"{kind}.gguf", random_blocks(kind, (2, 512), 0), kind).matrix(NAME, 2, 512).form

    byte, half = torch.uint8, torch.float16
    assert form("Q4_K") == (byte, 4, None, 0, 2, ((byte, 32), (half, 256)) * 2)
    assert form("Q6_K") == (byte, 6, None, 32, 2, ((torch.int8, 16), (half, 256)))
    assert form("Q5_0") == (byte, 5, None, 16, 1, ((half, 32),))
    assert form("Q8_0") == (torch.int8, 8, None, 0, 1, ((half, 32),))
    assert form("MXFP4")[-1] == ((torch.bfloat16, 32),)


def test_a_file_that_shrinks_while_it_loads_is_named(tmp_path):
    opened = open_one(tmp_path / "a.gguf", random_blocks("Q4_0", (64, 64), 0), "Q4_0")
    os.truncate(tmp_path / "a.gguf", 1000)
    with pytest.raises(StartupError, match=r"a\.gguf: it was cut short"):
        opened.matrix(NAME, 64, 64)
