"""GPTQ, AWQ, fp8 and ModelOpt against writers that follow their descriptions, and what all formats have in common."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_engine.checkpoint.quantized.unpacking import unpack
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_engine.weight import WHOLE_ROW
from ekiden_transport.errors import StartupError
from tests.support.quantized_files import awq, fp8, gptq, modelopt_fp8, modelopt_nvfp4, open_modules, pack_words

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
FP8 = {"quant_method": "fp8"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
N, K = 24, 128
GROUP_SIZES = st.sampled_from([-1, 16, 32, 48, 128, 512])


def random_matrix(num_outputs=N, num_inputs=K, seed=0):
    torch.manual_seed(seed)
    return torch.randn(num_outputs, num_inputs)


def check(folder, declared, written):
    tensors, values = written
    weight = open_modules(folder, declared, proj=tensors).matrix("proj.weight", *values.shape)
    assert torch.equal(weight.expand(), values)
    return weight


@given(bits=st.integers(2, 8), rows=st.integers(1, 5), count=st.integers(1, 100))
def test_unpacking_undoes_packing(bits, rows, count):
    codes = torch.randint(2**bits, (rows, count), dtype=torch.uint8, generator=torch.Generator().manual_seed(count))
    assert torch.equal(unpack(pack_words(codes, bits), bits, count), codes)


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 600)),
    bits=st.sampled_from([2, 3, 4, 8]),
    group_size=GROUP_SIZES,
    sym=st.booleans(),
    version=st.sampled_from([1, 2]),
)
def test_gptq(tmp_path, shape, bits, group_size, sym, version):
    declared = GPTQ | {"bits": bits, "group_size": group_size, "checkpoint_format": ["gptq", "gptq_v2"][version - 1]}
    weight = check(tmp_path, declared, gptq(random_matrix(*shape), bits, group_size, sym, version))
    assert (weight.bits, weight.scales[0].values.dtype) == (bits, torch.float16)
    if sym:
        assert weight.zero == 2 ** (bits - 1)


@settings(max_examples=30)
@given(num_words=st.integers(1, 9), num_inputs=st.integers(1, 600), group_size=GROUP_SIZES, sym=st.booleans())
def test_awq(tmp_path, num_words, num_inputs, group_size, sym):
    check(tmp_path, AWQ | {"group_size": group_size}, awq(random_matrix(8 * num_words, num_inputs), group_size, sym))


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    block=st.sampled_from([(128, 128), (1, 32), (7, 48), (64, 512)]),
    stored_as=st.sampled_from([None, torch.float32, torch.float8_e8m0fnu, torch.uint8]),
)
def test_fp8_by_block_with_partial_edges_and_powers_of_two(tmp_path, shape, block, stored_as):
    def store(scales):
        return (scales.log2() + 127).to(stored_as) if stored_as == torch.uint8 else scales.to(stored_as)

    declared = FP8 | {"weight_block_size": block, "scale_fmt": "ue8m0" if stored_as else None}
    check(tmp_path, declared, fp8(random_matrix(*shape), *block, store=store, powers_of_two=bool(stored_as)))


@pytest.mark.parametrize("part", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize("store", [torch.squeeze, torch.flatten, torch.clone])
@pytest.mark.parametrize("height", [None, 1])
def test_fp8_by_tensor_or_row(tmp_path, part, store, height):
    weight = check(tmp_path, FP8, fp8(random_matrix(), height, part=part, store=store))
    assert [each.size for each in weight.scales] == [WHOLE_ROW]


@pytest.mark.parametrize(
    ("algorithm", "writer"),
    [
        ("NVFP4", modelopt_nvfp4),
        ("W4A16_NVFP4", modelopt_nvfp4),
        ("FP8", modelopt_fp8),
        ("FP8_PER_CHANNEL_PER_TOKEN", lambda matrix: fp8(matrix, 1, None, "weight_scale", torch.flatten)),
        ("FP8_PB_WO", lambda matrix: fp8(matrix, 128, 128, "weight_scale", lambda each: each[:, None, :, None])),
    ],
)
def test_modelopt(tmp_path, algorithm, writer):
    check(tmp_path, NVFP4 | {"quant_algo": algorithm}, writer(random_matrix(256, 384)))


@pytest.mark.parametrize(
    ("packing", "writer"),
    [
        ("auto_round:auto_gptq", gptq),
        ("auto_round", lambda matrix: gptq(matrix, version=2)),
        ("auto_round:gptqmodel", lambda matrix: gptq(matrix, version=2)),
        ("auto_round:auto_awq", awq),
    ],
)
def test_auto_round(tmp_path, packing, writer):
    check(tmp_path, GPTQ | {"quant_method": "auto-round", "packing_format": packing}, writer(random_matrix()))


def test_gptq_modules_may_differ_from_the_default_only_as_declared(tmp_path):
    written = gptq(random_matrix(), bits=8, group_size=64)
    check(tmp_path, GPTQ | {"dynamic": {"+:.*proj": {"bits": 8, "group_size": 64}, "-:other": {}}}, written)
    with pytest.raises(StartupError, match=r"qweight has shape \(32, 24\), but config.json implies \(16, 24\)"):
        check(tmp_path, GPTQ, written)


def test_a_matrix_that_was_left_out_stays_dense(tmp_path):
    matrix = random_matrix().bfloat16()
    assert check(tmp_path, GPTQ, ({"weight": matrix}, matrix.float())).codes.dtype == torch.bfloat16


def test_a_table_that_is_read_as_plain_numbers_is_expanded(tmp_path):
    tensors, values = gptq(random_matrix())
    assert torch.equal(open_modules(tmp_path, GPTQ, table=tensors).read("table.weight", N, K), values)


def with_nan(tensor, sign=1):
    tensor = tensor.float().index_fill(-1, torch.tensor(0), torch.nan).to(tensor.dtype)
    return (tensor.view(torch.uint8) | 128).view(tensor.dtype) if sign < 0 else tensor


@pytest.mark.parametrize(
    ("declared", "writer", "part", "damage", "message"),
    [
        (GPTQ, gptq, "qzeros", None, "no tensor proj.qzeros"),
        (GPTQ, gptq, "qweight", None, "no tensor proj.qweight"),
        (GPTQ, gptq, "qweight", torch.Tensor.long, "qweight has the type torch.int64"),
        (GPTQ, gptq, "scales", lambda each: each[:2], r"scales has shape \(2, 24\), but config.json implies \(4, 24\)"),
        (GPTQ, gptq, "scales", with_nan, "scales holds a number that is not finite"),
        (GPTQ, gptq, "g_idx", lambda each: each.flip(0), "g_idx scatters each group"),
        (AWQ, gptq, "scales", torch.clone, "qweight has shape"),
        (FP8, fp8, "weight_scale_inv", None, "no tensor proj.weight_scale"),
        (FP8, fp8, "weight_scale_inv", torch.Tensor.byte, "weight_scale_inv has the type torch.uint8"),
        (FP8, fp8, "weight", torch.Tensor.bfloat16, "weight has the type torch.bfloat16"),
        (FP8, fp8, "weight", lambda each: each.to(torch.float8_e5m2), "weight has the type F8_E5M2"),
        (FP8, fp8, "weight", with_nan, "weight holds a number that is not finite"),
        (FP8, fp8, "weight", lambda each: with_nan(each, -1), "weight holds a number that is not finite"),
        (NVFP4, modelopt_nvfp4, "weight_scale_2", None, "no tensor proj.weight_scale_2"),
        (NVFP4, modelopt_nvfp4, "weight_scale", with_nan, "weight_scale holds a number that is not finite"),
        (None, fp8, "weight", torch.clone, "declares no quantization"),
    ],
)
def test_a_damaged_matrix_gets_one_line(tmp_path, declared, writer, part, damage, message):
    tensors, values = writer(random_matrix())
    original = tensors.pop(part)
    if damage:
        tensors[part] = damage(original)
    with pytest.raises(StartupError, match=message) as raised:
        check(tmp_path, declared, (tensors, values))
    assert "\n" not in str(raised.value)


def test_the_error_in_a_mixed_checkpoint_is_that_of_the_closest_scheme(tmp_path):
    layers = {"other": {"quant_algo": "FP8"}, "proj": {"quant_algo": "NVFP4"}}
    tensors, values = modelopt_nvfp4(random_matrix())
    del tensors["weight_scale_2"]
    with pytest.raises(StartupError, match=r"no tensor proj\.weight_scale_2"):
        check(tmp_path, NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}, (tensors, values))


def contents(folder, declared, tensors):
    checkpoint = open_modules(folder, declared, proj=tensors)
    checkpoint.matrix("proj.weight", N, K)
    return checkpoint.contents()


@pytest.mark.parametrize(("declared", "writer"), [(GPTQ, gptq), (AWQ, awq), (FP8, fp8), (NVFP4, modelopt_nvfp4)])
def test_every_tensor_that_gives_values_is_in_the_fingerprint(tmp_path, declared, writer):
    tensors, others = (writer(random_matrix(seed=seed))[0] for seed in (0, 1))
    original = contents(tmp_path, declared, tensors)
    assert contents(tmp_path, declared | {"damp_percent": 0.1}, tensors | {"input_scale": torch.ones(1)}) == original
    for part in tensors.keys() - {"g_idx"}:
        assert contents(tmp_path, declared, tensors | {part: others[part]}) != original


@pytest.mark.parametrize("change", [{"checkpoint_format": "gptq_v2"}, {"group_size": 112}])
def test_a_setting_that_changes_the_values_of_the_same_tensors_is_in_the_fingerprint(tmp_path, change):
    declared, (tensors, _) = GPTQ | {"group_size": 64}, gptq(random_matrix(), group_size=64)
    del tensors["g_idx"]
    assert contents(tmp_path, declared | change, tensors) != contents(tmp_path, declared, tensors)


def test_a_tied_head_is_its_own_only_if_it_differs(tmp_path):
    (table, _), (other, _) = gptq(random_matrix()), gptq(random_matrix(seed=1))
    dense = {"weight": random_matrix()}
    checkpoint = open_modules(tmp_path, GPTQ, table=table, copy=table, other=other, dense=dense, dense_copy=dense)

    def has_own(name, original):
        return checkpoint.has_own(f"{name}.weight", f"{original}.weight", N, K)

    assert not has_own("absent", "table")
    assert not has_own("copy", "table")
    assert [name for name, _ in checkpoint.contents()] == ["table.weight"]
    assert not has_own("dense_copy", "dense")
    assert has_own("other", "table")
    assert has_own("table", "dense")
    assert has_own("dense", "table")


def test_a_tensor_that_is_not_aligned_in_its_file_is_read(tmp_path):
    values = torch.arange(3.0)
    header = {
        "flag": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "norm": {"dtype": "F32", "shape": [3], "data_offsets": [1, 13]},
    }
    text = json.dumps(header).encode().ljust(200)
    (tmp_path / "old").write_bytes(len(text).to_bytes(8, "little") + text + b"\0" + values.numpy().tobytes())
    assert torch.equal(Checkpoint([tmp_path / "old"]).read("norm", 3), values)
