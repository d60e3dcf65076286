"""Which formats and options are taken, and which are refused, from the config alone."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ekiden_engine.checkpoint.quantized.settings import read_quantization
from ekiden_transport.errors import StartupError

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = GPTQ | {"quant_method": "awq"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed(storage="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}


def modelopt(algorithm, *layers, **others):
    by_layer = {f"layer{index}": {"quant_algo": each} for index, each in enumerate(layers)}
    return {"quant_method": "modelopt", "quant_algo": algorithm, "quantized_layers": by_layer, **others}


ACCEPTED = [
    (GPTQ, "GPTQ, 4 bits"),
    (GPTQ | {"desc_act": True, "static_groups": True}, "GPTQ, 4 bits"),
    (GPTQ | {"desc_act": True, "group_size": -1}, "GPTQ, 4 bits"),
    (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}, "-:.*attn": {"bits": 7}}}, "GPTQ, 4 bits and 8 bits"),
    (AWQ | {"version": "GEMM"}, "AWQ, 4 bits"),
    (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 16, "data_type": "fp"}}}, "AutoRound, 4 bits"),
    (FP8, "FP8"),
    (compressed(actorder="weight") | {"transform_config": {}, "sparsity_config": {}}, "compressed-tensors, 4 bits"),
    (compressed() | {"sparsity_config": {"format": "dense", "global_sparsity": 0.1}}, "compressed-tensors, 4 bits"),
    (modelopt("MIXED_PRECISION", "FP8", "W4A16_NVFP4"), "ModelOpt, NVFP4 and FP8"),
    ({"quant_algo": "FP8"}, "ModelOpt, FP8"),
]


@pytest.mark.parametrize(("settings", "name"), ACCEPTED)
def test_a_format_is_named_wherever_the_config_declares_it(tmp_path, settings, name):
    assert read_quantization(tmp_path, {"quantization_config": settings}).name == name
    assert read_quantization(tmp_path, {"text_config": {"quantization_config": settings}}).name == name


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, "ModelOpt, NVFP4"),
        ("quantize_config.json", {"bits": 8, "group_size": -1}, "GPTQ, 8 bits"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "AWQ, 4 bits"),
    ],
)
def test_an_old_side_file_counts_if_the_config_says_nothing(tmp_path, file, settings, name):
    (tmp_path / file).write_text(json.dumps(settings))
    assert read_quantization(tmp_path, {}).name == name
    assert read_quantization(tmp_path, {"quantization_config": FP8}).name == "FP8"


@pytest.mark.parametrize(
    "settings",
    [
        None,
        modelopt(None, kv_cache_quant_algo="FP8"),
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}},
    ],
)
def test_weights_are_dense_if_nothing_or_only_the_kv_is_quantized(tmp_path, settings):
    assert read_quantization(tmp_path, {"quantization_config": settings}) is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "exl3"}, "exl3"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"dynamic": {".*": {"desc_act": True}}}, "desc_act"),
        (GPTQ | {"bits": 5}, "bits = 5"),
        (GPTQ | {"bits": "4"}, "config.json.*bits"),
        (GPTQ | {"group_size": 8}, "groups of 8"),
        (GPTQ | {"dynamic": {".*": {"group_size": 96}}}, "both 96 and 128"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"bits": 8}, "bits = 8"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "mx_fp"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"expert_dtype": "fp4"}, "expert_dtype"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), "dense"),
        (compressed(actorder="group"), "actorder"),
        (compressed(num_bits=7), "num_bits = 7"),
        (compressed(strategy="attn_head"), "attn_head"),
        (compressed("nvfp4-pack-quantized", type="float", group_size=32), "group_size = 32"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (modelopt("NVFP4", group_size=32), "group_size = 32"),
        (modelopt("MIXED_PRECISION", "FP8", "W4A8_AWQ"), "W4A8_AWQ"),
        (modelopt("MIXED_PRECISION"), "quantized_layers"),
    ],
)
def test_any_other_format_or_option_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(StartupError, match=named) as raised:
        read_quantization(tmp_path, {"quantization_config": settings})
    assert "\n" not in str(raised.value)


@given(
    settings=st.sampled_from([settings for settings, _ in ACCEPTED]),
    value=st.sampled_from([None, False, 0, -3, 1.5, "", "x", [], [0, 0], {}, {"x": 1}, {"x": {"bits": []}}]),
)
def test_a_malformed_option_is_never_a_crash(tmp_path, settings, value):
    for option in [*settings, "checkpoint_format", "packing_format", "dynamic", "quantization"]:
        with contextlib.suppress(StartupError):
            read_quantization(tmp_path, {"quantization_config": settings | {option: value}})
