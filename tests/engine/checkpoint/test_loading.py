import json
import os
import shutil

import pytest

from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.files import locate_model
from ekiden_engine.config import EngineConfig
from ekiden_engine.host import available_cores
from ekiden_transport.errors import StartupError
from ekiden_transport.protocol.messages import SamplingParams
from tests.support.engines import make_engine
from tests.support.models import edit_json


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_parameters": {"rope_type": "longrope", "factor": 2}}, "longrope"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "72"}, "hidden_size"),
    ],
)
def test_an_unsupported_config_is_named_before_any_weights_are_read(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=named) as raised:
        locate_model(str(folder))
    assert "\n" not in str(raised.value)


def test_weights_that_are_missing_cut_short_or_misshapen_are_named(folder):
    edit_json(folder / "config.json", intermediate_size=64)
    with pytest.raises(StartupError, match=r"gate_proj.weight has shape \(106, 72\)"):
        make_engine(folder)
    os.truncate(folder / "model.safetensors", 5000)
    with pytest.raises(StartupError, match="download it again"):
        make_engine(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"no model\.safetensors"):
        locate_model(str(folder))


def test_the_old_and_new_spellings_of_rope_scaling_agree(folder):
    scaling = {"factor": 4.0, "original_max_position_embeddings": 4096}
    edit_json(folder / "config.json", rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **scaling})
    new = read_model_config(folder)
    edit_json(folder / "config.json", rope_parameters=None, rope_theta=500, rope_scaling={"type": "yarn", **scaling})
    assert read_model_config(folder) == new
    assert new.max_positions == 16384


def test_a_config_saved_on_windows_reads_the_same(folder):
    expected, path = read_model_config(folder), folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_model_config(folder) == expected


def test_the_engine_reports_the_models_generation_defaults_and_stop_tokens(folder):
    (folder / "generation_config.json").write_text(
        json.dumps({"temperature": 0.6, "top_k": 20, "eos_token_id": [5, 9]})
    )
    info = make_engine(folder, kv_tokens=100).info
    assert info.generation_defaults == SamplingParams(temperature=0.6, top_k=20)
    assert (info.eos_token_ids, info.max_model_len, info.kv_tokens) == ((2, 5, 9), 4096, 96)


@pytest.mark.parametrize("option", [{"threads": 0}, {"kv_tokens": 3}, {"max_num_seqs": -1}, {"device": "tpu"}])
def test_a_bad_option_is_named_as_its_flag(option):
    with pytest.raises(StartupError, match="--" + next(iter(option)).replace("_", "-")):
        EngineConfig(model="m", **option)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {}, 64),
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/hidden", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_cgroup_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cores(tmp_path) == cores
