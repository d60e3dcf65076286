"""The cores, memory and cache folder that this process may really use."""

import ctypes
import math
import os
import tempfile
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
    """The memory that this process could still take, within the host's and its cgroups' limits, if it were alone."""
    own_bytes = psutil.Process().memory_info().rss
    return _least_room([limit - own_bytes for _, limit in _memory_limits(root)])


def memory_for_pools_bytes(num_processes: int, root: Path = Path("/")) -> int:
    """The memory that is left for the KV pools of that many processes, each of which loads what this one has.

    The others may still be loading. A cgroup's own figure of usage would also count file caches, which give way, and
    the pools themselves, which would leave a replacement less than its share.
    """
    loaded_bytes = num_processes * psutil.Process().memory_info().rss
    return _least_room([limit - max(loaded_bytes, _private_bytes(folder)) for folder, limit in _memory_limits(root)])


def return_freed_memory() -> None:
    """Give the heap's free pages back to the system. glibc keeps those that lie below a live allocation."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def cache_folder(*names: str) -> Path | None:
    """Create a folder in the user's cache, for files that can be made again. None if it is full or read-only."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    folder = home.joinpath("ekiden", *names)
    return folder if can_write_in(folder) else None


def can_write_in(folder: Path) -> bool:
    """Create the folder if need be, and try whether a file can be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(4096))
    except OSError:
        return False
    return True


def _least_room(room_in_cgroups: list[int]) -> int:
    on_host: int = psutil.virtual_memory().available
    return max(0, min([on_host, *room_in_cgroups]))


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    """Each of this process's cgroups that has a limit, with that limit."""
    for folder in _cgroup_folders(root, "memory"):
        if limit := _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            yield folder, limit[0]


def _private_bytes(cgroup: Path) -> int:
    """What a cgroup's processes hold that is neither a file nor shared. Loaded weights are in it, and pools are not."""
    try:
        figures = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return int(figures.get("anon") or figures.get("total_rss") or 0)
    except (OSError, ValueError):
        return 0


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
