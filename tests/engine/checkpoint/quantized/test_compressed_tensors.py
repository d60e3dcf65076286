"""Matrices that the compressed-tensors library wrote, against its own expansion of them."""

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file

from ekiden_engine.weight import DOUBLED_FP4, WHOLE_ROW
from ekiden_transport.errors import StartupError
from tests.support.compressed_files import compress
from tests.support.quantized_files import open_folder, save_tensors

N, K = 44, 192  # Neither is a whole number of blocks of 128, and N is not one of words.


def custom(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": weights}


def preset(name, targets=("Linear",), **changes):
    scheme = preset_name_to_scheme(name, list(targets)).model_dump()
    return scheme | {"weights": scheme["weights"] | changes}


def write(folder, groups, names=("proj",), ignore=(), storage=None, dtype=torch.float32):
    """Save modules with these names, and return the library's expansion of each."""
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(K, N, bias=False, dtype=dtype) for name in names})
    compressor = compress(model, {f"group_{index}": each for index, each in enumerate(groups)}, ignore, storage)
    save_tensors(folder, model.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model[name].weight.data for name in names}


def read(folder, name="proj"):
    return open_folder(folder).matrix(f"{name}.weight", N, K)


E4M3 = torch.float8_e4m3fn
# A config group, the format if it is not the library's choice, and the codes' type, bits, constant zero and group size.
CASES = {
    "W4A16": (preset("W4A16", group_size=64), None, (torch.uint8, 4, 8, 64)),
    "W4A16-asymmetric": (preset("W4A16_ASYM", group_size=32), None, (torch.uint8, 4, None, 32)),
    "W4A16-groups-of-96": (preset("W4A16_ASYM", group_size=96), None, (torch.uint8, 4, None, 32)),
    "W4-by-row": (custom(num_bits=4, strategy="channel", symmetric=False), None, (torch.uint8, 4, None, WHOLE_ROW)),
    "W8A16": (custom(num_bits=8, group_size=64), None, (torch.uint8, 8, 128, 64)),
    "W8A16-asymmetric": (custom(num_bits=8, group_size=16, symmetric=False), None, (torch.uint8, 8, None, 16)),
    **{
        f"W{bits}A16": (custom(num_bits=bits, group_size=16, symmetric=False), None, (torch.uint8, bits, None, 16))
        for bits in (3, 5, 6)
    },
    "W2A16": (custom(num_bits=2, group_size=32), None, (torch.uint8, 2, 2, 32)),
    "W8A8": (preset("W8A8"), None, (torch.int8, 8, 0, WHOLE_ROW)),
    "W8A8-by-tensor": (preset("W8A8", strategy="tensor"), None, (torch.int8, 8, 0, WHOLE_ROW)),
    "W8A8-asymmetric": (preset("W8A8", symmetric=False), None, (torch.uint8, 8, None, WHOLE_ROW)),
    "W4A8-in-bytes": (preset("W4A8", group_size=64), "int-quantized", (torch.uint8, 4, 8, 64)),
    "FP8": (preset("FP8"), None, (E4M3, 8, 0, WHOLE_ROW)),
    "FP8-by-row": (preset("FP8_DYNAMIC"), None, (E4M3, 8, 0, WHOLE_ROW)),
    "FP8-by-block": (preset("FP8_BLOCK", block_structure=[32, 128]), None, (E4M3, 8, 0, 128)),
    "FP8-weights-only": (custom(type="float", strategy="channel"), None, (E4M3, 8, 0, WHOLE_ROW)),
    "MXFP4": (preset("MXFP4A16"), None, (torch.uint8, 4, 0, 32)),
}


@pytest.mark.parametrize(("group", "storage", "form"), CASES.values(), ids=CASES)
def test_a_matrix_has_the_librarys_values_in_a_compact_form(tmp_path, group, storage, form):
    expected = write(tmp_path, [group], storage=storage)["proj"]
    weight = read(tmp_path)
    assert torch.equal(weight.expand(), expected.float())
    zero = weight.zero if isinstance(weight.zero, int) else None
    assert (weight.codes.dtype, weight.bits, zero, *(each.size for each in weight.scales)) == form


def test_scales_keep_their_type(tmp_path):
    expected = write(tmp_path, [preset("W4A16", group_size=64)], dtype=torch.bfloat16)["proj"]
    assert read(tmp_path).scales[0].values.dtype == torch.bfloat16
    assert torch.equal(read(tmp_path).expand().bfloat16(), expected)  # The library rounds to that type.
    write(tmp_path, [preset("MXFP4A16")])
    assert read(tmp_path).scales[0].values.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["NVFP4", "NVFP4A16"])
def test_nvfp4_has_the_librarys_values_which_are_bfloat16(tmp_path, name):
    expected = write(tmp_path, [preset(name)])["proj"]
    weight = read(tmp_path)
    assert torch.equal(weight.expand().bfloat16(), expected)
    assert weight.table == DOUBLED_FP4
    assert [(each.values.dtype, each.size) for each in weight.scales] == [(E4M3, 16), (torch.float32, WHOLE_ROW)]


def test_each_matrix_of_a_mixed_checkpoint_has_its_own_scheme(tmp_path):
    groups = [
        preset("W4A16", group_size=64),
        preset("W4A16_ASYM", ["re:.*shifted"], group_size=64),
        preset("W4A16", ["finer"], group_size=32),
        custom(["wider"], num_bits=8, group_size=64),
        preset("W8A8", ["bytes"]),
        preset("FP8_DYNAMIC", ["rows"]),
        preset("FP8_BLOCK", ["blocks"]),
        preset("MXFP4A16", ["mx"]),
    ]
    names = ["plain", "shifted", "finer", "wider", "bytes", "rows", "blocks", "mx", "ignored"]
    for name, expected in write(tmp_path, groups, names, ignore=["ignored"]).items():
        assert torch.equal(read(tmp_path, name).expand(), expected.float())
        assert read(tmp_path, name).is_dense == (name == "ignored")


def edit(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | {f"proj.{part}": each for part, each in changes.items()}
    save_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})


def test_the_idle_zeros_and_group_indices_of_old_versions_change_nothing(tmp_path):
    expected = write(tmp_path, [preset("W4A16", group_size=64)])["proj"]
    edit(tmp_path, weight_zero_point=torch.zeros(N, 3, dtype=torch.int8), weight_g_idx=torch.full((K,), -1).int())
    assert torch.equal(read(tmp_path).expand(), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_zero_point": None}, "no tensor proj.weight_zero_point"),
        ({"weight_packed": None}, "no tensor proj.weight_packed"),
        ({"weight_shape": torch.tensor([N, K - 1])}, r"weight_shape holds \[44, 191\]"),
        ({"weight_zero_point": torch.full((N, 3), 8, dtype=torch.int8)}, "more than the 4 bits"),
        ({"weight_g_idx": torch.arange(K).int() % 3}, "weight_g_idx scatters"),
    ],
)
def test_an_inconsistent_matrix_is_named(tmp_path, changes, message):
    write(tmp_path, [preset("W4A16_ASYM", group_size=64)])
    edit(tmp_path, **changes)
    with pytest.raises(StartupError, match=message):
        read(tmp_path)
