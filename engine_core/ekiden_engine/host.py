"""The cores, memory and cache folder that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_cores(root: Path = Path("/")) -> int:
    """How many cores this process can keep busy: those of its affinity mask, cut to the tightest cgroup quota.

    A quota is rounded down, because a throttled thread stalls the others.
    """
    cores: float = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders(root, "cpu"):
        limit = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if limit and limit[0] > 0:
            cores = min(cores, limit[0] / limit[1])
    return max(1, math.floor(cores))


def pinnable_cores() -> list[int] | None:
    """The cores that threads may be pinned to, with hyperthreads beside their siblings.

    None if the system has no affinity masks, or if a quota shows that the cores are shared with other tenants.
    """
    if not hasattr(os, "sched_getaffinity"):
        return None
    mask = os.sched_getaffinity(0)
    if len(mask) > available_cores():
        return None

    def place(core: int) -> tuple[list[int], int]:
        topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
        return _numbers(topology / "physical_package_id", topology / "core_id"), core

    return sorted(mask, key=place)


def available_memory_bytes(root: Path = Path("/")) -> int:
    """The memory that this process could still take, within both the host's and its cgroups' limits."""
    available: int = psutil.virtual_memory().available
    for folder in _cgroup_folders(root, "memory"):
        if limit := _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            # The cgroup's own usage would count file caches, which give way.
            available = min(available, limit[0] - psutil.Process().memory_info().rss)
    return max(0, available)


def cache_folder(*names: str) -> Path | None:
    """Create a folder in the user's cache, for files that can be made again. None if it cannot be written to."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    folder = home.joinpath("ekiden", *names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in version 1 or 2. A container may see only the topmost."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for each in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / each


def _numbers(*paths: Path) -> list[int]:
    """The files' numbers, or none if a file is missing or says `max`."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
