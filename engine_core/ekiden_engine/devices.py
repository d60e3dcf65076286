"""Which GPU each engine gets. It asks the driver, so that a launcher need not import torch."""

import ctypes
import importlib.metadata
import importlib.util
import itertools
import logging
import os
import shutil
import sysconfig
from pathlib import Path

from msgspec.structs import replace

from ekiden_engine.config import EngineConfig
from ekiden_transport.errors import StartupError
from ekiden_transport.extras import install_command

logger = logging.getLogger(__name__)


def count_gpus() -> int:
    """Those that CUDA_VISIBLE_DEVICES leaves. This creates no context, so it takes no GPU memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def assign_devices(config: EngineConfig, num_engines: int, sizes: list[int] | None = None) -> list[EngineConfig]:
    """Each result names the CPU, or a GPU for each of its ranks and its share of their memory."""
    sizes = sizes or [config.tensor_parallel_size] * num_engines
    if not _uses_gpus(config):
        if config.device_ids is not None or config.kv_link in ("cuda-ipc", "nccl"):
            flag = "--device-ids" if config.device_ids else f"--kv-link {config.kv_link}"
            raise StartupError(f"{flag} needs GPUs; leave it out to run on the CPU")
        return [replace(config, device="cpu", tensor_parallel_size=size) for size in sizes]
    if config.kv_link == "shm":
        raise StartupError("--kv-link shm is for CPU engines; between GPUs, use auto or cuda-ipc")
    count, ids = count_gpus(), list(range(sum(sizes)))
    if config.device_ids is not None:
        ids = _parse_ids(config.device_ids, len(ids), count)
    elif len(ids) > count:
        sharing = f"--device-ids {','.join(str(index % count) for index in ids)} lets them share"
        raise StartupError(
            f"{num_engines} engines need {'as many' if max(sizes) == 1 else len(ids)} GPUs, and there are {count}; "
            + (sharing if max(sizes) <= count else "lower --tensor-parallel-size")
        )
    configs = []
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        if len(set(own := ids[end - size : end])) < size:
            raise StartupError("--device-ids must give the ranks of one engine different GPUs")
        share = config.gpu_memory_utilization / max(map(ids.count, own))
        configs.append(
            replace(
                config,
                device="cuda",
                device_ids=",".join(map(str, own)),
                gpu_memory_utilization=share,
                tensor_parallel_size=size,
            )
        )
    return configs


def _uses_gpus(config: EngineConfig) -> bool:
    if config.device == "cpu":
        return False
    if not (has_gpu := count_gpus() > 0):
        problem = "no NVIDIA GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu"
    elif not (problem := _missing_software()):
        return True
    if config.device == "cuda":
        raise StartupError(f"--device cuda: {problem}")
    if has_gpu:
        logger.warning("Using the CPU, because %s", problem)
    return False


def _missing_software() -> str:
    if importlib.metadata.version("torch").endswith("+cpu"):
        return "this build of torch has no CUDA; install one that has"
    if not importlib.util.find_spec("triton"):
        return f"Triton, from the cuda extra, is missing; run `{install_command('cuda')}`"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not any(
        Path(sysconfig.get_path("include", each), "Python.h").is_file() for each in sysconfig.get_scheme_names()
    ):
        return "Triton needs Python's headers; install them, as python3-dev does"
    return ""


def _parse_ids(text: str, num_engines: int, count: int) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) < count for word in words):
        raise StartupError(f"--device-ids must be GPU numbers from 0 to {count - 1}, such as 0,0; not {text!r}")
    if len(words) != num_engines:
        raise StartupError(
            f"--device-ids must name one GPU for each of the {num_engines} engines or ranks, not {len(words)}"
        )
    return list(map(int, words))
