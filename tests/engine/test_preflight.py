"""The choice of a device, against a stand-in for the driver and with torch's and Triton's versions set by hand."""

import ctypes
import logging

import pytest
import triton
from packaging.version import Version

from ekiden_engine import preflight
from ekiden_engine.config import EngineConfig
from ekiden_engine.devices import assign_devices, choose_device
from ekiden_transport.errors import StartupError
from ekiden_transport.support import cuda_driver
from tests.support.gpu import only_without_gpu


@pytest.fixture
def host(monkeypatch, fake_driver):
    def describe(driver, torch_cuda=(13, 0), triton="3.7.1", cupys=("cupy-cuda13x",)):
        monkeypatch.setattr(preflight, "_installed_cupys", lambda: list(cupys))
        monkeypatch.setenv("FAKE_DRIVER", driver)
        monkeypatch.setattr(preflight, "_torch_cuda_version", lambda: torch_cuda)
        monkeypatch.setattr(preflight, "_triton_version", lambda: triton and Version(triton))

    monkeypatch.setattr(cuda_driver, "_library", lambda: ctypes.CDLL(fake_driver))
    yield describe
    preflight.find_problem.cache_clear()


def placed(count, **options):
    return assign_devices(choose_device(EngineConfig(model="m", **options)), count)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_refuses_float32(host, device):
    host("13000 0 90")
    with pytest.raises(StartupError, match=r"^--dtype float32 needs --device cpu"):
        choose_device(EngineConfig(model="m", device=device, dtype="float32"))
    assert placed(1, device=device, dtype="float16")[0].device == "cuda"
    assert placed(1, device="cpu", dtype="float32")[0].device == "cpu"


def test_the_driver_is_called_as_its_header_says(host):
    host("12040 0 75 120")
    cards = [(0, "Fake sm_75", (7, 5), 24 << 30), (1, "Fake sm_120", (12, 0), 24 << 30)]
    assert (cuda_driver.list_cards(), cuda_driver.cuda_version()) == (cards, (12, 4))
    assert cuda_driver.open_ipc_handle(bytes(range(64))) == 0x7F0012345678
    cuda_driver.close_ipc_handle(0x7F0012345678)
    with pytest.raises(cuda_driver.DriverError, match="error 400: the fake's reason"):
        cuda_driver.open_ipc_handle(bytes(64))


@pytest.mark.parametrize(
    ("description", "advice"),
    [
        (["13000 100"], "no NVIDIA GPU is visible"),
        (["13000 803 90"], "driver does not start .*error 803"),
        (["13000 0 75"], r"GPU 0 \(Fake sm_75\) has compute capability 7.5"),
        (["11080 0 80"], "runs only CUDA 11.8; install NVIDIA driver 580"),
        (
            ["12040 0 80"],
            "for CUDA 13.0.* NVIDIA driver 580 or later, or else a CUDA 12 .*uninstall.*cuda13x && .*cuda12x",
        ),
        (["13000 0 80", None], "torch has no CUDA; install a CUDA 13 build.*cupy-cuda13x"),
        (["13000 0 120", (12, 6)], "needs a build for 12.8"),
        (["13000 0 80", (12, 8), None], "Triton, from the cuda12 extra, is missing.*cupy-cuda12x"),
        (["13000 0 90", (13, 0), "3.5.1"], "needs Triton 3.6 or later"),
        (["13000 0 120", (13, 0), "3.6.0"], "needs Triton 3.7.1 or later, not 3.6.0"),
        (["13000 0 100", (13, 0), "3.7.0"], "needs Triton 3.7.1 or later"),
        pytest.param(
            ["12080 0 120", (12, 8)],
            "assembles for GPU 0 .* with CUDA 13.*install NVIDIA driver 580",
            marks=pytest.mark.skipif(triton.__version__ < "3.7", reason="its assemblers are all for CUDA 12"),
        ),
    ],
)
def test_auto_falls_back_and_says_why_and_cuda_says_what_to_install(host, caplog, description, advice):
    host(*description)
    with pytest.raises(StartupError, match=f"^--device cuda: .*{advice}") as raised:
        placed(1, device="cuda")
    with caplog.at_level(logging.INFO, "ekiden_engine"):
        assert placed(1)[0].device == "cpu"
    (reason,) = caplog.messages
    assert reason.removeprefix("Using the CPU, because ") in str(raised.value)


@pytest.mark.parametrize(
    ("description", "warning"),
    [
        (["12040 0 80", (12, 6), "3.7.1", ["cupy-cuda12x"]], ""),
        (["13010 0 89", (12, 8), "3.6.0"], "need cupy-cuda12x and no other CuPy"),
        (["13000 0 89", (13, 0), "3.6.0", []], "need cupy-cuda13x"),
        (["13000 0 120"], ""),
        (["13000 0 90", (13, 0), "3.6.0"], "omits a memory fence"),
    ],
)
def test_a_host_that_can_serve_does(host, caplog, description, warning):
    host(*description)
    assert placed(1)[0].device == "cuda"
    assert warning in caplog.text if warning else not caplog.text


def test_an_old_card_beside_new_ones_is_passed_over_unless_it_is_named(host):
    host("13000 0 61 89 89")
    assert [each.device_ids for each in placed(2)] == ["1", "2"]
    with pytest.raises(StartupError, match=r"--device-ids needs GPUs, but GPU 0 .* 6\.1"):
        placed(2, device_ids="0,1")


def test_the_versions_are_read_without_importing_anything():
    import torch

    assert preflight._torch_cuda_version() == (Version(torch.version.cuda).release if torch.version.cuda else None)
    assert preflight._installed_cupys() == ["cupy-cuda13x"]
    assert preflight._triton_version() == Version(triton.__version__)


@pytest.mark.parametrize(
    ("ids", "expected"), [(None, [("0", 0.9), ("1", 0.9)]), ("1, 0,1", [("1", 0.45), ("0", 0.9), ("1", 0.45)])]
)
def test_each_engine_gets_a_gpu_or_a_share_of_one(host, ids, expected):
    host("13000 0 90 90")
    configs = placed(len(expected), device_ids=ids)
    assert [(each.device_ids, each.gpu_memory_utilization) for each in configs] == expected
    assert {each.device for each in configs} == {"cuda"}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "3 engines need as many GPUs, and there are 2; --device-ids 0,1,0"),
        ({"device_ids": "0,1"}, "each of the 3 engines"),
        ({"device_ids": "0,1,2"}, "from 0 to 1"),
        ({"kv_link": "shm"}, "for CPU engines"),
        ({"device": "cpu", "kv_link": "nccl"}, "needs GPUs"),
        ({"gpu_fallbacks": "no-graph"}, "takes any of .*no-graphs.*; not 'no-graph'"),
        ({"gpu_fallbacks": "no-tile-128x256 no-tile-128x128,no-tile-64x128, no-tile-64x64,no-tile-64x32"}, "one tile"),
    ],
)
def test_a_gpu_topology_that_cannot_work_is_named(host, options, reason):
    host("13000 0 90 90")
    with pytest.raises(StartupError, match=reason):
        placed(3, **options)


@only_without_gpu
def test_without_a_driver_auto_is_the_cpu_and_cuda_is_an_error():
    assert placed(1)[0].device == "cpu"
    with pytest.raises(StartupError, match="no NVIDIA GPU"):
        placed(1, device="cuda")
