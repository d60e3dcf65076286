"""`tools/gpu_check.py` and the kit that carries it to an offline host."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
import torch
from packaging.utils import canonicalize_name, parse_wheel_filename

from ekiden_engine.config import EngineConfig
from ekiden_engine.loading import Source, load_model
from gpu_checks import checks, plan, tiles, timings
from gpu_checks import report as reporting
from gpu_checks.floors import Floors, TallyingOps
from gpu_checks.no_gpu import MetaCheckpoint, MetaGpu
from gpu_checks.report import Report
from gpu_checks.shapes import SHAPES, Variant, llama, read_shape
from gpu_kit.build import build, host_packages, project_requirements
from tests.support.gpu import only_without_gpu, open_gpu
from tests.support.manual import ROOT


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("kit"), {"3.12", "{}.{}".format(*sys.version_info)})
    return folder


def make_offline_host(venv):
    """A Python with nothing but the packages that the host is taken to have, borrowed from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    for each in importlib.metadata.distributions():
        name = canonicalize_name(each.name)
        if name in host_packages() or (torch.version.cuda and name.startswith(("nvidia", "cuda"))):
            for top in {path.parts[0] for path in each.files} - {"..", "__pycache__"}:
                if not (packages / top).exists():
                    (packages / top).symlink_to(each.locate_file(top))
    return venv / "bin/python"


@pytest.mark.slow
def test_the_kit_is_small_and_has_what_the_host_lacks_at_versions_that_meet_the_projects(kit):
    wheels = {path: parse_wheel_filename(path.name) for path in (kit / "wheels").iterdir()}
    assert sum(path.stat().st_size for path in wheels) < 40e6
    assert host_packages().isdisjoint(name for name, *_ in wheels.values())
    for needed in project_requirements():
        own = [(version, tags) for name, version, _, tags in wheels.values() if name == needed.name]
        assert all(version in needed.specifier for version, _ in own)
        fit = [tag for _, tags in own for tag in tags if tag.interpreter in ("py3", "cp312") or tag.abi == "abi3"]
        assert fit or needed.name in host_packages(), f"Python 3.12 gets no {needed.name}"


@pytest.mark.slow
def test_the_serve_group_passes_with_only_the_hosts_packages_and_the_kits(kit, tmp_path):
    python = make_offline_host(tmp_path / "venv")
    assert subprocess.run([python, "-c", "import msgspec"], capture_output=True).returncode
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHONPATH"))}
    env |= {"PYTHON": str(python), "HF_HUB_OFFLINE": "1", "PIP_CONFIG_FILE": os.devnull}
    command = ["sh", kit / "run.sh", "--device", "cpu", "--only", "serve", "--out", tmp_path / "out"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/serve.md").read_text() == result.stdout
    for row in ("MB by shm", "| an abort | ok", "in mid-pull | ok", "in mid-stream | ok", "| ok | version 0."):
        assert row in result.stdout
    assert (tmp_path / "out/serve.log").read_text().count("is being replaced") >= 2


@only_without_gpu
@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "no NVIDIA GPU"),
        (["--tiles", "--device", "cpu"], "tiles needs a GPU"),
        (["--only", "all"], "invalid choice"),
    ],
)
def test_what_cannot_run_is_refused_in_one_line(arguments, reason):
    result = subprocess.run([sys.executable, ROOT / "tools/gpu_check.py", *arguments], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert reason in result.stderr.splitlines()[-1]


def test_it_goes_on_past_faults_crashes_and_hangs_and_writes_each_row_as_it_comes(tmp_path, monkeypatch):
    report = Report(tmp_path)
    with report.group("first"):
        report.check("fault", lambda: 1 / 0)
        assert "| fault | FAILED | ZeroDivisionError" in (tmp_path / "first.md").read_text()
        report.isolate("crash", 60, sys.exit)
        report.isolate("hang", 0.001, print)
        report.check("next", lambda: "a | b\nc")
    assert (tmp_path / "first.md").read_text().splitlines()[-2] == r"| next | ok | a \| b c |"
    monkeypatch.setattr(reporting, "GROUP_LIMIT_S", 0)
    with report.group("second"):
        report.isolate("late", 60, print)
    assert [status for _, status, _ in report.rows] == ["FAILED"] * 3 + ["ok", "", "FAILED", ""]
    assert "no time left" in (tmp_path / "second.md").read_text()


@pytest.mark.parametrize(("gigabytes", "num_layers"), [(85, 32), (42, 27), (23.6, 12)])
def test_the_models_shrink_to_fit_the_card(gigabytes, num_layers):
    fitted = plan.fit_plan(plan.Plan(), int(gigabytes * 1e9))
    assert fitted.shape == plan.Plan().shape | {"num_hidden_layers": num_layers}
    for shape in (fitted.shape, fitted.expert_shape):
        assert plan.engine_bytes(shape, fitted.options["kv_tokens"]) < 0.9e9 * gigabytes - 5e9


@pytest.mark.parametrize(
    ("name", "decode_gigabytes", "prefill_teraflops"), [("8B", 15.08, 61.6), ("30B-A3B", 6.2, 29.0)]
)
def test_the_floors_count_the_weights_that_a_token_uses(name, decode_gigabytes, prefill_teraflops):
    ops, shape = TallyingOps(MetaGpu(90), reproducible=True), SHAPES[name]
    load_model(EngineConfig(model="", max_model_len=16), Source(read_shape(shape), MetaCheckpoint(torch.bfloat16)), ops)
    floors = Floors(shape, ops.layers)
    assert floors.decode_bytes(1, 544) / 1e9 == pytest.approx(decode_gigabytes, rel=0.01)
    assert floors.prefill_flops(4096) / 1e12 == pytest.approx(prefill_teraflops, rel=0.01)


def test_the_guard_refuses_host_tensors_and_syncs():
    x = torch.empty(2, 2, device="meta")
    for fault in (lambda: x @ torch.empty(2, 2), lambda: x.sum().item(), lambda: x[torch.tensor([0])]):
        with pytest.raises((AssertionError, RuntimeError)):
            MetaGpu(90).capture(fault)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("group", "rows"),
    [
        (
            checks,
            (
                "kernels and graphs: tiny | ok",
                "with no-pipelining,no-tuning | ok",
                "nccl between two processes | ok",
                "AWQ | ok",
            ),
        ),
        (
            timings,
            (
                "decode, 2 streams",
                "cost of repro",
                "handoff, nccl",
                "experts, pre",
                "verifies",
                "over 4 adapters",
                "transformers",
                "Q4_K_M, pre",
                "matmul, AWQ",
            ),
        ),
        (tiles, ("64x128x64/4*",)),
    ],
)
def test_the_gpu_groups_pass_at_a_tiny_size(group, rows, monkeypatch):
    shape = llama(64, 96, 1, 2, 1, vocab=256)
    experts = {"architectures": ["MixtralForCausalLM"], "num_local_experts": 3}
    lengths = {"context": 3, "long_context": 20, "decode_steps": 2, "prefill": 4, "short_prefill": 2}
    tiny = plan.Plan(
        open_gpu=open_gpu,
        num_processes=2,
        variants={"tiny": Variant(shape)},
        forms=("AWQ",),
        form_shape=(20, 144),
        num_runs=1,
        shape=shape,
        expert_shape=shape | experts,
        hybrid_shape=shape,
        small_shape=shape,
        options={"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64, "kv_tokens": 256},
        prompt_len=35,
        output_len=3,
        num_others=2,
        pool_shape=(2, 8, 64),
        pulls_in_flight=2,
        sizes=plan.Sizes(ceiling_bytes=4096, ceiling_width=32, streams=(2,), repeats=1, **lengths),
    )
    group.run(report := Report(), tiny)
    assert not report.has_failed, report.table()
    assert all(row in report.table() for row in rows), report.table()
