"""A fingerprint has three parts, and travels flat."""

import pytest

from ekiden_transport.protocol.fingerprint import describe_difference
from tests.support.engines import make_engine

PARTS = {
    "weights": ["weights", "model_config", "quantization"],
    "cache layout": ["kv_dtype", "block_size"],
    "numerics": ["backend", "gpu_fallbacks", "tensor_parallel_size", "rope_factors", "kernel_version"],
}


@pytest.fixture(scope="module")
def ours(tiny_folder):
    return make_engine(tiny_folder).info.fingerprint


def test_it_has_the_fields_that_released_versions_compare(ours):
    assert set(ours) == {name for names in PARTS.values() for name in names}
    assert all(isinstance(value, str) for value in ours.values())


def test_a_difference_is_named_with_its_field_and_its_part(ours):
    assert describe_difference(ours, ours.copy()) == ""
    for part, names in PARTS.items():
        for name in names:
            difference = describe_difference(ours, ours | {name: "other"})
            assert difference == f"they differ in {name} ({part}: {ours[name]} and other)"


def test_processed_logprobs_are_a_difference_and_the_other_options_for_trainers_are_none(ours, tiny_folder):
    options = {"enable_weight_updates": True, "max_logprobs": 100, "logprobs_mode": "processed_logprobs"}
    assert make_engine(tiny_folder, **options).info.fingerprint == ours | {"logprobs_mode": "processed_logprobs"}


def test_a_field_that_only_another_version_has_is_a_difference(ours):
    assert describe_difference(ours, ours | {"adapter": "a"}) == "they differ in adapter (unknown part: None and a)"
